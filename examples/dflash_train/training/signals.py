"""Turning the first signal into a request to stop after the step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Yield a list that gets the first SIGINT, SIGTERM or SIGHUP. A second has its usual effect."""
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main}
    if in_main and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup it stays ignored.
        usual[signal.SIGHUP] = signal.SIG_DFL

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def catch(number: int, frame: object) -> None:
        caught.append(number)
        if number != signal.SIGHUP:  # A closing terminal sends several.
            restore()
        with suppress(OSError):
            os.write(2, b"\nStopping after this step, with a checkpoint. Signal again to stop without one.\n")

    for number in usual:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        restore()
