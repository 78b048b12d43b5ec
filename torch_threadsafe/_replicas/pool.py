"""`replica` and `Replicas`."""

import contextvars
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Generic, TypeVar

from .._core.context import Block, here
from .._core.locks import after_fork, new_lock
from .._registry import install, installed_as
from .copying import copy_sharing_weights

_T = TypeVar("_T")


def replica(obj: _T, *, share: Iterable[object] = ()) -> _T:
    """Copy a model, a pipeline or any object that holds them, but not the weights.

    The copy has its own attributes, hooks and gradients. Compiled forwards and hooks follow it, and nothing
    is compiled again. Tokenizers, locks, threads, queues and files are shared. Nobody may be using `obj`
    meanwhile. This calls `install()` if nobody has, which is what makes a tokenizer safe to share.

    Args:
        share: Further objects within `obj` that the copy is to refer to, such as a database's client.

    Raises:
        TypeError: There is nothing to copy, as in a function that reaches its model through a global.
        ValueError: A lazy module has not had its first call.
    """
    if not installed_as()[0]:
        install()
    new: _T = copy_sharing_weights(obj, share)
    if new is obj:
        raise TypeError(f"cannot make a replica of a {type(obj).__name__}: give a model, or what holds one")
    return new


class _Loan(Block):
    """A place in a pool's queue. As a block, it also covers the work that its holder hands over."""

    def __init__(self, is_exclusive: bool) -> None:
        super().__init__()
        self.is_exclusive, self.job = is_exclusive, self.context.job


# Unlike a block, this tells apart a thread's asyncio tasks, and the requests that a server's worker serves.
_entered = contextvars.ContextVar[tuple[_Loan, ...]]("loans", default=())


class Replicas(Generic[_T]):
    """A pool that lends each caller a `replica` of `obj`. Callers are served in the order in which they come.

        with pool.borrow() as model:
            answer = model(request)

        with pool.exclusive() as model:
            model.load_state_dict(weights)

    From now on, use `obj` itself only through `exclusive()`.

    Args:
        size: The most replicas that are lent at once. Default: as many as are asked for.
        share: As for `replica`.
    """

    def __init__(self, obj: _T, size: int | None = None, *, share: Iterable[object] = ()) -> None:
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"size must be a positive integer or None, not {size!r}")
        self._original, self._size, self._share = obj, size, tuple(share)
        self._idle = [replica(obj, share=self._share)]
        self._queue: list[_Loan] = []  # those that are being served, and then those that wait
        self._lock = new_lock()
        self._changed = threading.Condition(self._lock)
        _pools.add(self)

    def borrow(self, timeout: float | None = None) -> AbstractContextManager[_T]:
        """A block with a replica that nobody else has. Any thread may end it.

        The next borrower gets the replica as this one leaves it, unless the block ends with an exception.

        Raises:
            TimeoutError: None was free within `timeout` seconds.
            RuntimeError: The caller would wait for a block that it is in.
        """
        return self._lend(False, timeout)

    def exclusive(self, timeout: float | None = None) -> AbstractContextManager[_T]:
        """A block with the original, once all borrowers are done. Later ones get replicas of what it leaves.

        It raises as `borrow` does.
        """
        return self._lend(True, timeout)

    @contextmanager
    def _lend(self, is_exclusive: bool, timeout: float | None) -> Iterator[_T]:
        """A generator, so that its `finally` runs even if an interrupt skips `__exit__`."""
        loan = _Loan(is_exclusive)
        try:
            with self._lock:
                self._wait(loan, timeout)
                if is_exclusive:
                    self._idle.clear()
                taken = [self._idle.pop()] if self._idle else []
            _entered.set((*[each for each in _entered.get() if each.is_open], loan))
            if is_exclusive:
                yield self._original
            else:
                yield (obj := taken[0] if taken else copy_sharing_weights(self._original, self._share))
                self._idle.append(obj)
        finally:
            with self._lock:
                loan.end()
                if loan in self._queue:
                    self._queue.remove(loan)
                self._changed.notify_all()

    def _wait(self, loan: _Loan, timeout: float | None) -> None:
        queue = self._queue
        queue.append(loan)
        if self._admits(loan, queue):
            return
        own = [each for each in queue if each in _entered.get() and each.job is loan.job]
        if not self._admits(loan, [*own, loan]):
            raise RuntimeError("this would wait for ever, for a block of the same pool that the caller is in")
        first = next(each for each in queue if each.is_exclusive or each is loan)
        if not loan.is_exclusive and any(each in here().blocks for each in queue[: queue.index(first)]):
            queue.remove(loan)  # A borrower may be waiting for this one, and `exclusive()` waits for that.
            queue.insert(len(queue) if first is loan else queue.index(first), loan)
        if not self._changed.wait_for(lambda: self._admits(loan, queue), timeout):
            raise TimeoutError(f"the pool was not free within {timeout:g} s")

    def _admits(self, loan: _Loan, queue: list[_Loan]) -> bool:
        if not (ahead := queue[: queue.index(loan)]):
            return True
        is_full = self._size is not None and len(ahead) >= self._size
        return not (loan.is_exclusive or is_full or any(each.is_exclusive for each in ahead))


_pools: weakref.WeakSet[Replicas[Any]] = weakref.WeakSet()


def _forget_lost_threads() -> None:
    for pool in _pools:
        pool._queue[:] = [loan for loan in pool._queue if loan.is_open]


after_fork(_forget_lost_threads)
