"""What ``eval`` is asked to score: a run's drafter, one of its checkpoints, or any drafter folder."""

import argparse
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from dflash_train import config
from dflash_train.commands import options
from dflash_train.config import RunConfig, TargetConfig
from dflash_train.display import tell
from dflash_train.drafter import export
from dflash_train.drafter.config import DrafterConfig
from dflash_train.errors import UserError
from dflash_train.output import card, checkpoint
from dflash_train.output.folder import RunFolder
from dflash_train.output.publishing import staleness
from dflash_train.target.identity import weights_digest

_UNSERVABLE_TAPS = (
    "The servers would misread this drafter, whose taps {} do not rise. "
    "`dflash-train export` writes the same drafter from its run, in a form that they read."
)


@dataclass(frozen=True)
class Subject:
    shape: DrafterConfig
    weights: Callable[[], dict[str, Tensor]]
    target: TargetConfig
    #: Those that it was trained with, as far as they are known.
    template_args: dict[str, Any]
    date: str | None
    #: The drafter folder; None for a checkpoint.
    folder: Path | None
    run: RunConfig | None = None
    stale: bool = False


def find_subject(args: argparse.Namespace) -> Subject:
    """Tells the user whatever makes the score mean less than it seems to."""
    target = None
    if args.target is not None:
        target = TargetConfig(**config.merge({}, {"target": {"model": args.target}})["target"])
    subject = _of_folder(args, target) if args.drafter else _of_run(*options.run_and_checkpoint(args), target)
    if subject.folder and subject.shape.target_layer_ids != subject.shape.served_taps:
        tell(_UNSERVABLE_TAPS.format(list(subject.shape.target_layer_ids)))
    return subject


def _of_folder(args: argparse.Namespace, target: TargetConfig | None) -> Subject:
    if args.folder or args.checkpoint:
        raise UserError("give either --drafter, or --run and --checkpoint")
    folder = Path(args.drafter).expanduser()
    if RunFolder(folder).settings.is_file():
        return _of_run(RunFolder(folder), None, target)
    if RunFolder(folder.parent.parent).checkpoints == folder.parent and (folder / "state.json").is_file():
        return _of_run(RunFolder(folder.parent.parent), str(folder), target)
    if (run := RunFolder(folder.resolve().parent)).drafter == folder.resolve() and run.settings.is_file():
        return _of_run(run, None, target)
    if not folder.is_dir():
        raise UserError(
            f"--drafter {folder}: no such folder. `hf download NAME --local-dir DIR` fetches a published one"
        )
    shape, facts = export.load_config(folder), card.stored_facts(folder)
    if target is None and not facts.get("target"):
        raise UserError(f"{folder} does not name its target; give --target")
    return Subject(
        shape,
        lambda: export.load_weights(folder, shape),
        target or TargetConfig(model=facts["target"]),
        facts.get("template_args", {}),
        facts.get("date"),
        folder,
    )


def _of_run(folder: RunFolder, choice: str | None, target: TargetConfig | None) -> Subject:
    run = folder.read_config()
    run = dataclasses.replace(run, target=target or run.target)
    known = run.target, run.data.template_args or {}, run.data.date
    if (trained_on := folder.read_target_digest()) and weights_digest(run.target) not in (trained_on, None):
        tell(f"Warning: the weights of {run.target.model} are not those that this run trained against.")
    if choice is None and folder.drafter.is_dir():
        shape = export.load_config(folder.drafter)
        if stale := staleness(folder):
            tell(f"Warning: {stale}")
        return Subject(
            shape,
            lambda: export.load_weights(folder.drafter, shape),
            *known,
            folder.drafter,
            run,
            bool(stale),
        )
    saved = checkpoint.choose(folder.checkpoints, choice or "latest", tell)
    tell(f"Scoring the checkpoint of step {saved.step}.")
    return Subject(saved.drafter, saved.weights, *known, None, run)
