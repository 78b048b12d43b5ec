"""The compile lock: the one lock for everything that traces or compiles.

It is Dynamo's own lock underneath. A second lock for tracing would deadlock with that one, since traces
compile (`torch.cond`) and compiles trace.
"""

import importlib._bootstrap
import logging
import os
import threading
import time
import traceback
from types import ModuleType
from typing import Any

import torch

from .._stats import count_wait
from . import scope
from .forks import ForkSafeLock
from .threads import current_frames, outwards_from

log = logging.getLogger("torch_threadsafe")

PATIENCE_VARIABLE = "TORCH_THREADSAFE_LOG_WAIT_SECONDS"
_DEFAULT_PATIENCE = 30.0
_POLL_SECONDS = 0.1
_FRAMES_SHOWN = 10


class _Loan:
    """What a turn offers to the work that it hands out: the use of the lock, while it waits for that work."""

    def __init__(self) -> None:
        self.lender, self.lock = threading.get_ident(), ForkSafeLock()
        self.block = scope.Block(owner=self)

    def withdraw(self) -> None:
        self.block.end()
        self.lock.acquire()  # waits for a borrower, and is never released


class _Turn(threading.local):
    depth = 0
    borrowed = False
    taken: _Loan | None = None
    offered: _Loan | None = None
    multithreading = True


class CompileLock(ForkSafeLock):
    """Its holder never waits for a thread that may be waiting for it.

    There are three such waits:

    - A trace can run a backward pass, which waits for autograd's device thread. That thread may be waiting
      for this lock, to compile another thread's backward graph. So the holder runs its passes itself.
    - The holder can wait for a module that another thread is importing, and that compiles something as it is
      imported. The importer then borrows the lock. That is safe because the holder cannot move meanwhile.
    - A traced `forward`, or a backend, can hand work to a thread or a pool and wait for it. That work borrows
      the lock too, one thread at a time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._turn = _Turn()
        self._holder: int | None = None
        self._holder_reported = False

    def share_with(self, convert_frame: ModuleType) -> None:
        """Use the same RLock as Dynamo: Dynamo's, unless ours is held or Dynamo is just loading."""
        if self._holder is None and not getattr(convert_frame.__spec__, "_initializing", False):
            self.inner = convert_frame.compile_lock
        else:
            vars(convert_frame)["compile_lock"] = self.inner

    def held(self) -> bool:
        return self._turn.borrowed or super().held()

    _is_owned = held  # RLock's name for it

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        turn = self._turn
        if turn.depth:
            turn.depth += 1
            return True
        try:
            if not (self.inner.acquire(False) or (blocking and self._wait(timeout))):
                return False
            turn.multithreading = torch.autograd.is_multithreading_enabled()
            if not turn.borrowed:
                self._holder, self._holder_reported = threading.get_ident(), False
            turn.depth = 1
            turn.offered = _Loan()
            torch.autograd.set_multithreading_enabled(False)
        except BaseException:  # Ctrl-C
            if self.held():
                self._end_turn()
            raise
        return True

    def release(self) -> None:
        if self._turn.depth > 1:
            self._turn.depth -= 1
        elif self._turn.depth:
            self._end_turn()
        else:
            raise RuntimeError("cannot release un-acquired lock")

    def _end_turn(self) -> None:
        turn = self._turn
        borrowed, entered, taken, offered = turn.borrowed, turn.depth, turn.taken, turn.offered
        turn.depth, turn.borrowed, turn.taken, turn.offered = 0, False, None, None
        try:
            if entered:
                torch.autograd.set_multithreading_enabled(turn.multithreading)
            if offered is not None:
                offered.withdraw()
        finally:
            if taken is not None:
                taken.lock.release()
            if not borrowed:
                self._holder = None
                self.inner.release()

    def _wait(self, timeout: float) -> bool:
        start = time.monotonic()
        patience = _patience()
        try:
            while not self.inner.acquire(timeout=_POLL_SECONDS):
                waited = time.monotonic() - start
                self._turn.taken = _take_loan()
                if self._turn.taken is not None or _waits_for_my_import(self._holder):
                    self._turn.borrowed = True
                    break
                if 0 <= timeout <= waited:
                    return False
                if waited >= patience and not self._holder_reported:
                    self._holder_reported = True
                    self._report_holder(waited)
            return True
        finally:
            count_wait(time.monotonic() - start)

    def _report_holder(self, waited: float) -> None:
        holder = self._holder
        frame = current_frames().get(holder) if holder is not None else None
        places = [(each, each.f_lineno) for each in outwards_from(frame)]
        stack = traceback.StackSummary.extract(reversed(places)).format() or ["(unknown)"]
        if len(stack) > 2 * _FRAMES_SHOWN:  # the middle of a compile's stack is Dynamo calling itself
            stack[_FRAMES_SHOWN:-_FRAMES_SHOWN] = ["  ...\n"]
        log.warning(
            "Thread %r has waited %.0f s for the compile lock. It is held by thread %r, which is at:\n%s",
            threading.current_thread().name,
            waited,
            next((thread.name for thread in threading.enumerate() if thread.ident == holder), holder),
            "".join(stack),
        )


def _patience() -> float:
    text = os.environ.get(PATIENCE_VARIABLE)
    try:
        return float(text) if text else _DEFAULT_PATIENCE
    except ValueError:
        log.warning("%s must be a number of seconds, not %r", PATIENCE_VARIABLE, text)
        return _DEFAULT_PATIENCE


def _take_loan() -> _Loan | None:
    """The loan of the innermost turn that handed out the caller's work, if its thread is waiting."""
    loan = next((owner for block in scope.in_force() if isinstance(owner := block.owner, _Loan)), None)
    return loan if loan and _is_parked(loan.lender) and loan.lock.acquire(False) else None


def _is_parked(thread: int) -> bool:
    """Whether `thread` waits in the threading module, as it does for a future, a queue or another thread."""
    frame = current_frames().get(thread)
    return frame is not None and frame.f_globals is vars(threading)


def _waits_for_my_import(thread: int | None) -> bool:
    """Whether `thread` is blocked, directly or through others, by an import that this thread is in."""
    blocking_on = getattr(importlib._bootstrap, "_blocking_on", {})
    seen = set()
    while thread is not None and thread not in seen:
        seen.add(thread)
        lock = blocking_on.get(thread)
        if isinstance(lock, list):  # Python 3.12 and later
            lock = next(reversed(lock), None)
        thread = getattr(lock, "owner", None)
        if thread == threading.get_ident():
            return True
    return False


compile_lock = CompileLock()


def under_compile_lock(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A wrapper for `Edits.wrap`."""
    with compile_lock:
        return wrapped(*args, **kwargs)
