"""Turning the first signal into a request to stop after the step."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_ECHO_SECONDS = 1.0


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Yield a list that gets the first SIGINT, SIGTERM or SIGHUP. A later one has its usual effect.

    One stop often comes as several signals: a scheduler or `timeout` sends one to each process and to the
    group, and torchrun passes its own on. So none counts that comes at once, nor any under torchrun, which
    ends its workers by itself.
    """
    caught: list[int] = []
    patience, first = math.inf if "TORCHELASTIC_RUN_ID" in os.environ else _ECHO_SECONDS, 0.0
    in_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if in_main}
    if in_main and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under nohup it stays ignored.
        usual[signal.SIGHUP] = signal.SIG_DFL

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def catch(number: int, frame: object) -> None:
        nonlocal first
        if not caught:
            caught.append(number)
            first = time.monotonic()
            again = b"" if patience == math.inf else b" Signal again to stop without one."
            with suppress(OSError):
                os.write(2, b"\nStopping after this step, with a checkpoint.%b\n" % again)
        elif number != signal.SIGHUP and time.monotonic() - first > patience:  # A terminal sends several.
            restore()
            signal.raise_signal(number)

    for number in usual:
        signal.signal(number, catch)
    try:
        yield caught
    finally:
        restore()
