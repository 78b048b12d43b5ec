"""The folder of a run: what it holds, and who may write to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dflash_train.config import RunConfig
from dflash_train.errors import UserError
from dflash_train.files import write_json
from dflash_train.migrations import upgrade_run

FORMAT_VERSION = 3


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def settings(self) -> Path:
        return self.path / "run.json"

    @property
    def drafter(self) -> Path:
        return self.path / "drafter"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def plot(self) -> Path:
        return self.path / "training.png"

    def holds_results(self) -> bool:
        """Whether a new run would overwrite something. A run that never made a step has nothing."""
        logged = self.metrics.exists() and self.metrics.stat().st_size > 0
        return logged or self.drafter.exists() or any(self.checkpoints.glob("step-*"))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Create the folder, and keep other runs out of it for the length of the block."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"another run is writing to {self.path}") from None
        except OSError as error:
            raise UserError(f"cannot write to the output folder {self.path}: {error}") from error
        try:
            yield
        finally:
            lock.release()

    def write_config(
        self, config: RunConfig, target: tuple[str | None, dict[str, Any] | None] = (None, None)
    ) -> None:
        stored = {"format_version": FORMAT_VERSION, "target_digest": target[0], "target_config": target[1]}
        write_json(self.settings, stored | {"settings": config.to_settings()})

    def read_config(self) -> RunConfig:
        """The settings that the run was last started with."""
        with self._stored() as stored:
            return RunConfig.from_settings(stored["settings"])

    def read_target(self) -> tuple[str | None, dict[str, Any] | None]:
        """The `Identity` of the target that the run trains against, as far as it was recorded."""
        with self._stored() as stored:
            return stored["target_digest"], stored["target_config"]

    def check_own(self) -> None:
        """Refuse a folder where a file that a run replaces is someone else's."""
        if self.settings.exists():
            self.read_target()
        elif not any(self.checkpoints.glob("step-*")):
            for path in filter(Path.exists, (self.metrics, self.plot)):
                raise UserError(f"{path} is no part of a run, and would be lost; choose another --output")

    @contextmanager
    def _stored(self) -> Iterator[Any]:
        try:
            stored = json.loads(self.settings.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{self.settings} was written by a newer dflash-train; upgrade to read it")
            yield upgrade_run(stored)
        except FileNotFoundError:
            raise UserError(f"{self.path} holds no run: it has no {self.settings.name}") from None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"cannot read {self.settings}: {error!r}") from error
