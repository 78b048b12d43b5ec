"""What the user sees of a run: notes, and a progress bar (or, in a log file, a line now and then)."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dflash_train.errors import printable
from dflash_train.output.metrics import Record

_SECONDS_BETWEEN_LINES = 10


class _Stderr:
    """Standard error, but deaf to failures: a closed terminal or pipe is no reason to lose a run."""

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            # Python would try again at exit, and fail the process.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            file=cast(TextIO, _Stderr()), quiet=quiet, markup=False, emoji=False, highlight=False
        )
        self._last_line = time.monotonic()

    def tell(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)
        self._last_line = time.monotonic()

    def tell_now_and_then(self, text: str) -> None:
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.tell(text)

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[Callable[[Record], None]]:
        """Yield a function that shows each step's record."""
        bar = Progress(
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
            speed_estimate_period=300,
            disable=not self._console.is_terminal,
        )
        task = bar.add_task("compiling", total=steps, completed=done)

        def show(record: Record) -> None:
            step = record["step"]
            status = f"loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s"
            bar.update(task, completed=step, description=status)
            if bar.disable:
                (self.tell if step in (done + 1, steps) else self.tell_now_and_then)(
                    f"step {step}/{steps}  {status}"
                )
            if record["skipped"]:
                self.tell(
                    f"step {step}: the loss or gradient is not finite, so the weights were left as they were"
                )
            if "held_out_loss" in record:
                self.tell(
                    f"step {step}: held-out loss {record['held_out_loss']:.4f}, "
                    f"acceptance at random anchors {record['held_out_acceptance']:.2f}"
                )

        with bar:
            yield show
