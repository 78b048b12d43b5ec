"""Makes two threads collide, every time: one is held inside the window while the other runs."""

import threading
import time
from collections.abc import Callable
from typing import Any

from .._core.compile_lock import CompileLock
from .._stacks import current_frames

TIMEOUT = 60.0
_POLL = 0.01
_STALLED_POLLS = 40


class Worker(threading.Thread):
    """A started thread whose `result()` gives its function's value or raises its error."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self._function = function
        self._value: Any = None
        self._error: BaseException | None = None
        self.start()

    def run(self) -> None:
        try:
            self._value = self._function()
        except BaseException as error:
            self._error = error

    def result(self, timeout: float = TIMEOUT) -> Any:
        self.join(timeout)
        if self.is_alive():
            raise TimeoutError(f"a thread hung for {timeout} s")
        if self._error is not None:
            raise self._error
        return self._value

    def settle(self, gate: "Gate | None" = None, *, or_stalls: bool = False) -> bool:
        """Wait until the thread ends or reaches `gate`. False if it does not, or stands still first."""
        deadline, position, polls = time.monotonic() + TIMEOUT, None, 0
        while self.is_alive() and not (gate and gate.reached.is_set()):
            # Only if needed: on free-threaded Python a look at a thread prolongs the life of its locals.
            frame = current_frames().get(self.ident or 0) if or_stalls else None
            if frame and frame.f_code is CompileLock._take.__code__:  # It asks for a lent lock over and over.
                frame = frame.f_back
            now = frame and (frame.f_code, frame.f_lasti, id(frame))
            del frame  # or its locals would outlive the call
            position, polls = now, polls + 1 if now == position else 0
            if time.monotonic() > deadline or (or_stalls and polls >= _STALLED_POLLS):
                return False
            time.sleep(_POLL)
        return True


class Gate:
    """Calling it holds the first Worker that does so until it is opened. Other calls do nothing."""

    def __init__(self) -> None:
        self.reached, self._opened = threading.Event(), threading.Event()

    def __call__(self) -> None:
        if isinstance(threading.current_thread(), Worker) and not self.reached.is_set():
            self.reached.set()
            self._opened.wait(2 * TIMEOUT)

    def open(self) -> None:
        self._opened.set()

    def hold(self, function: Callable[[], Any]) -> Worker:
        """Run `function` on a new thread as far as this gate."""
        worker = Worker(function)
        worker.settle(self)
        if not self.reached.is_set():
            worker.result(0)
            raise RuntimeError("the thread ended without reaching the gate")
        return worker


def race(
    first: Callable[[], Any],
    gate: Gate,
    second: Callable[[], Any],
    second_gate: Gate | None = None,
    *,
    may_wait: bool = False,
) -> tuple[Any, Any]:
    """Run `first` to its gate, `second` to its own or to its end, then the rest of each in that order.

    Unless `may_wait`, it is an error for `second` to need `first` to move on.
    """
    held = gate.hold(first)
    other = Worker(second)
    overtook = other.settle(second_gate, or_stalls=may_wait)
    gate.open()
    try:
        first_result = held.result()
    finally:
        if second_gate:
            second_gate.open()
    results = first_result, other.result()
    if not (overtook or may_wait):
        raise AssertionError("the second thread had to wait for the first")
    return results
