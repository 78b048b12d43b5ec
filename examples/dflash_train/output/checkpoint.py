"""Checkpoints: ``checkpoints/step-N/`` holds ``state.json`` and one safetensors file for each kind of state.

Tensors are whole, float32 and under their published names, so a checkpoint does not depend on the threads
or devices that wrote it. The position in the data follows from the step.
"""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import from_published, to_published
from dflash_train.errors import UserError
from dflash_train.files import file_checksum, new_folder, write_json
from dflash_train.optimiser import STATE_KINDS, ShardedAdamW
from dflash_train.output.folder import RunFolder
from dflash_train.output.metrics import Record, read_records

FORMAT_VERSION = 2
_FILES = {"state.json", *(f"{kind}.safetensors" for kind in STATE_KINDS)}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    updates: int
    drafter: DrafterConfig
    data_fingerprint: str
    #: The target's `Identity` and the settings that are `kept_on_resume`. Format 1 has none.
    origin: dict[str, Any] | None

    def states(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        for kind in STATE_KINDS:
            yield kind, self._state(kind)

    def weights(self) -> dict[str, Tensor]:
        return self._state("weights")

    def _state(self, kind: str) -> dict[str, Tensor]:
        return from_published(self.drafter, load_file(self.folder / f"{kind}.safetensors"))


def _json_checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def newest_first(root: Path) -> list[Path]:
    folders = [path for path in root.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(folders, key=_step_of, reverse=True)


def save(
    root: Path,
    step: int,
    optimiser: ShardedAdamW,
    drafter: DrafterConfig,
    data_fingerprint: str,
    origin: dict[str, Any],
) -> None:
    for leftover in root.glob(".step-*"):  # From a process that was killed while it wrote or removed one.
        shutil.rmtree(leftover, ignore_errors=True)
    with new_folder(root / f"step-{step:08d}") as staging:
        for kind in STATE_KINDS:
            tensors = to_published(optimiser.state(kind))
            save_file(
                {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()},
                staging / f"{kind}.safetensors",
            )
        state = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "updates": optimiser.updates,
            "drafter": drafter.to_published("float32"),
            "data_fingerprint": data_fingerprint,
            "origin": origin,
            "checksums": {kind: file_checksum(staging / f"{kind}.safetensors") for kind in STATE_KINDS},
        }
        write_json(staging / "state.json", {**state, "checksum": _json_checksum(state)})


def best(run: RunFolder) -> Record | None:
    """The record of the checkpoint with the highest held-out acceptance. Of equals, the lowest loss wins."""
    kept = set(map(_step_of, newest_first(run.checkpoints)))
    scored = (
        record
        for record in read_records(run)
        if record["step"] in kept
        and None not in (record.get("held_out_acceptance"), record.get("held_out_loss"))
    )
    return max(
        scored, key=lambda record: (record["held_out_acceptance"], -record["held_out_loss"]), default=None
    )


def prune(run: RunFolder, keep: int, keep_best: bool) -> None:
    """Remove all but the newest `keep`. One that the user has linked, or put files into, stays."""
    older = newest_first(run.checkpoints)[keep:]
    if older and keep_best and (record := best(run)):
        older = [folder for folder in older if _step_of(folder) != record["step"]]
    for folder in older:
        if not folder.is_symlink() and {path.name for path in folder.iterdir()} <= _FILES:
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old")))


class Damaged(UserError):
    """A checkpoint fails its checksums, or lacks a file."""


def read(folder: Path, kinds: Iterable[str] = STATE_KINDS) -> Checkpoint:
    """A checkpoint whose `kinds` of state have been checked."""
    try:
        return _read(folder, kinds)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Damaged(f"checkpoint {folder} is damaged ({error})") from error


def _read(folder: Path, kinds: Iterable[str]) -> Checkpoint:
    state = json.loads((folder / "state.json").read_bytes())
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer dflash-train; upgrade to resume from it")
    if state.pop("checksum") != _json_checksum(state):
        raise ValueError("state.json fails its checksum")
    for kind in kinds:
        if file_checksum(folder / f"{kind}.safetensors") != state["checksums"][kind]:
            raise ValueError(f"{kind}.safetensors fails its checksum")
    drafter = DrafterConfig.from_published(state["drafter"])
    return Checkpoint(
        folder, state["step"], state["updates"], drafter, state["data_fingerprint"], state.get("origin")
    )


def find_latest(
    root: Path, tell: Callable[[str], None], kinds: Iterable[str] = STATE_KINDS
) -> Checkpoint | None:
    """The newest checkpoint that is whole, or None if there has never been one."""
    folders = newest_first(root)
    for folder in folders:
        try:
            return read(folder, kinds)
        except Damaged as error:
            tell(f"The {error}; falling back to the one before.")
    if folders:
        raise UserError(f"every checkpoint in {root} is damaged; move them away to start again from step 0")
    return None


def choose(run: RunFolder, choice: str, tell: Callable[[str], None]) -> Checkpoint:
    """For its weights alone: the checkpoint that `choice` names: "latest", "best", a step or a folder."""
    root = run.checkpoints
    if choice == "best":
        if not (record := best(run)):
            raise UserError(
                f"no checkpoint in {root} is of a step with a held-out pass, so none is known to be the best"
            )
        choice = str(record["step"])
    if choice == "latest":
        if found := find_latest(root, tell, ["weights"]):
            return found
        raise UserError(f"{root.parent} has no checkpoint yet; go on with `train --resume`")
    step = re.fullmatch(r"(?:step-)?([0-9]+)", choice)
    folder = root / f"step-{int(step[1]):08d}" if step else Path(choice)
    if not folder.is_dir():
        kept = ", ".join(path.name.removeprefix("step-").lstrip("0") for path in newest_first(root)[::-1])
        raise UserError(f"there is no checkpoint {choice}; the steps kept in {root} are: {kept or 'none'}")
    return read(folder, ["weights"])


def set_aside_newer(root: Path, checkpoint: Checkpoint) -> None:
    """Rename the damaged checkpoints that `find_latest` passed over, so that they do not count as kept."""
    folders = newest_first(root)
    for folder in folders[: folders.index(checkpoint.folder)]:
        names = (folder.with_name("damaged-" * times + folder.name) for times in count(1))
        folder.rename(next(name for name in names if not name.exists()))
