"""The compile lock: the one lock for everything that traces or compiles.

It is Dynamo's own RLock underneath. A second lock for tracing would deadlock with that one, since traces
compile (`torch.cond`) and compiles trace.

Its holder may wait for a thread that needs it: for work that it has handed over, for a module that compiles
as it is imported, or for a turn. During such a wait it lends the lock to those threads alone, one at a time,
and it takes the lock back before it goes on.
"""

import dataclasses
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from .._long_waits import patience_seconds, report_wait
from .context import here, tick
from .locks import after_fork, free_if_lost, new_lock

_T = TypeVar("_T")

_LOOK_SECONDS = 0.5  # how often a waiting thread looks at the clock
_RETRY_SECONDS = 0.01  # how soon it asks again for a lock that is lent to others


class _Turn(NamedTuple):
    thread: int
    began: int


@dataclasses.dataclass(eq=False)
class _Loan:
    turn: _Turn
    admits: Callable[[], bool]
    """Whether the calling thread may borrow. Nobody may once the lender's wait is over."""


def _nobody() -> bool:
    return False


class CompileLock:
    """Take it with `with`. Its `__exit__` is the RLock's own, so that no interrupt can skip it."""

    __exit__: Any
    release: Callable[[], None]
    held: Callable[[], bool]
    """Whether the calling thread holds it."""

    def __init__(self) -> None:
        self._use(new_lock())
        self.waits, self.seconds_waited = 0, 0.0
        self._turn, self._reported = _Turn(0, 0), _Turn(0, 0)
        self._loans: list[_Loan] = []

    def _use(self, inner: Any) -> None:
        self.inner, self.release, self.held, self._is_owned = inner, inner.release, *[inner._is_owned] * 2
        CompileLock.__exit__ = inner.__exit__

    def share_with(self, convert_frame: ModuleType) -> None:
        """Use the same RLock as Dynamo. If that is just loading, nobody can have held its own yet."""
        if getattr(convert_frame.__spec__, "_initializing", False):
            vars(convert_frame)["compile_lock"] = self.inner
        else:
            self._use(convert_frame.compile_lock)

    def __enter__(self, wait: bool = True) -> None:
        """Without `wait`, this takes it only if it is free, and `held()` tells whether it did."""
        nested = self.held()
        try:
            if nested:
                self.inner.acquire()
            elif self._take(0) or (wait and self._wait()):
                context = here()
                self._turn = turn = _Turn(threading.get_ident(), tick())
                context.known[self] = turn.began  # Hand-overs tell the work that this turn sends out.
        except BaseException:  # An interrupt arrives after a call has had its effect.
            if self.held():
                self.release()
            raise

    def _take(self, timeout: float) -> bool:
        if not self.inner.acquire(timeout=timeout):
            return False
        if all(loan.admits() for loan in self._loans[-1:]):
            return True
        self.release()
        time.sleep(min(timeout, _RETRY_SECONDS))
        return False

    def _wait(self) -> bool:
        start, patience = time.monotonic(), patience_seconds()
        while not self._take(min(_LOOK_SECONDS, max(patience, _RETRY_SECONDS))):
            if (waited := time.monotonic() - start) >= patience and self._reported is not self._turn:
                self._reported = self._turn
                report_wait(self._turn.thread, waited)
        self.waits, self.seconds_waited = self.waits + 1, self.seconds_waited + time.monotonic() - start
        return True

    def lend(self, wait: Callable[[], _T], to: Callable[[], bool]) -> _T:
        """Call `wait`. If the caller holds the lock, the threads on which `to()` is true may have it."""
        if not self.held():
            return wait()
        loan, depth = _Loan(self._turn, to), None
        try:
            self._loans.append(loan)
            depth = self.inner._release_save()
            return wait()
        finally:
            loan.admits = _nobody
            try:
                if depth is not None:
                    self.inner._acquire_restore(depth)
                while self._loans[-1] is not loan:  # A borrower is waiting too, and has lent it on.
                    self._step_aside()
                self._turn = loan.turn
            finally:
                self._loans.remove(loan)

    def outlast_lender(self) -> None:
        """Call this after a turn. If the lender's wait is over, wait until it has finished or waits again.

        Its trace covers the work that it has handed over, which would otherwise run its new graph in there.
        """
        if any(loan.admits is _nobody for loan in self._loans[-1:]):
            with self:
                pass

    def _step_aside(self) -> None:
        depth = self.inner._release_save()
        try:
            time.sleep(_RETRY_SECONDS)
        finally:
            self.inner._acquire_restore(depth)

    def lending_to_own_work(self, wait: Callable[..., _T]) -> Callable[..., _T]:
        """`wait`, made to lend the lock to the work that the caller has handed over since it took it."""
        if not self.held() or here().sent_at < (began := self._turn.began):
            return wait
        return lambda *args, **kwargs: self.lend(
            lambda: wait(*args, **kwargs), to=lambda: here().known.get(self, 0) >= began
        )

    def _forget_lost_threads(self) -> None:
        free_if_lost(self.inner)
        self._loans = [loan for loan in self._loans if loan.turn.thread == threading.get_ident()]


compile_lock = CompileLock()
after_fork(compile_lock._forget_lost_threads)
