"""What the user sees of a command: notes, and a progress bar (or, in a log file, a line now and then)."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from dflash_train.errors import UserError, printable

_SECONDS_BETWEEN_LINES = 10


class _Stderr:
    """Standard error, but deaf to failures: a closed terminal or pipe is no reason to lose a run."""

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            _give_up(sys.stderr)

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


class Pace:
    """The time left, by the later half of the work so far: start-up drops out, and regular pauses count."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._first: int | None = None
        self._readings: deque[tuple[int, float]] = deque()

    def seconds_left(self, done: int) -> float | None:
        """Call it as work gets `done`. None until there are two counts to go by."""
        if done >= self._total:
            return 0.0
        readings = self._readings
        self._first = done if self._first is None else self._first
        if not readings or done > readings[-1][0]:
            readings.append((done, time.monotonic()))
        while len(readings) > 2 and 2 * readings[1][0] <= self._first + done:
            readings.popleft()
        (before, then), (latest, now) = readings[0], readings[-1]
        return (now - then) * (self._total - latest) / (latest - before) if latest > before else None


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            file=cast(TextIO, _Stderr()), quiet=quiet, markup=False, emoji=False, highlight=False
        )
        self._last_line = time.monotonic()

    def tell(self, *lines: str) -> None:
        """Writes to standard error, which leaves standard output to the result."""
        for line in lines:
            self._console.print(printable(line), soft_wrap=True)
            self._last_line = time.monotonic()

    @contextmanager
    def progress(self, status: str, total: int | None = None, done: int = 0) -> Iterator[Callable[..., None]]:
        """Yield a function that takes a new status and, if there is a `total`, how much is done.

        A terminal gets a bar. A log file gets a line now and then, and those that are marked `important`.
        """
        text = TextColumn("{task.description}", markup=False)
        counted = [BarColumn(bar_width=24), MofNCompleteColumn(), text]
        bar = Progress(
            *(counted if total else [SpinnerColumn(), text]),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        task, pace = bar.add_task(status, total=total, completed=done), Pace(total or 0)

        def update(status: str, now: int = done, important: bool = False) -> None:
            if total and now > done and (left := pace.seconds_left(now)) is not None:
                status += f", about {timedelta(seconds=round(left))} left"
            bar.update(task, completed=now, description=status)
            if bar.disable and (important or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
                self.tell(f"{now:,} of {total:,} {status}" if total else status)

        with bar:
            yield update


def tell(*lines: str) -> None:
    Display().tell(*lines)


def show_result(text: str) -> None:
    """Writes to standard output, where a failure is the command's."""
    if sys.stdout is None:
        raise UserError("cannot write the result: standard output is closed")
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        _give_up(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise
        raise UserError(f"cannot write the result to standard output ({error.strerror})") from None


def _give_up(stream: TextIO) -> None:
    """Python would try to write what is left at exit, and fail the process."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
