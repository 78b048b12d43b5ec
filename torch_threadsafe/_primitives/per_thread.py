"""Values that belong to a thread: those that mirror torch's own per-thread state, and a thread's CUDA graphs.

Unlike a scoped value, such a value does not pass to the threads and tasks that a thread starts. It does pass
to autograd's device threads, which run parts of a backward pass while its caller waits: they act as that
caller. `threading.local` alone could not do that.
"""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from .threads import is_foreign, other_threads

_T = TypeVar("_T")


class ThreadState:
    """What one thread of the program owns."""

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self.values: dict[object, Any] = {}
        self.on_exit: list[Callable[[], object]] = []
        """Run last first when the thread ends, unless the interpreter ends with it."""
        self.lent: tuple[Any, ...] = ()
        """The blocks that cover the backward pass that this thread is in."""
        self.ticket: int | None = None
        """The number by which autograd's threads find this object."""


class _Lifetime:
    """Lives in a `threading.local`, so it is freed as its thread ends, before `join()` returns."""

    def __init__(self) -> None:
        self.state, self._pid = ThreadState(), os.getpid()

    def __del__(self) -> None:
        # A forked child drops the state of the threads that it lacks, but their resources are the parent's.
        if not _exiting and os.getpid() == self._pid:
            while self.state.on_exit:
                self.state.on_exit.pop()()
            self.state.values.clear()


class _Here(threading.local):
    lifetime: _Lifetime | None = None
    # Short cuts, for threads that Python started. Any other may work for a different caller each time.
    state: ThreadState | None = None
    values: dict[object, Any] | None = None


_here = _Here()
_exiting: list[bool] = []
atexit.register(_exiting.append, True)


def find_caller() -> ThreadState | None:
    """On one of autograd's threads: the thread whose backward pass it runs. A step replaces this."""
    return None


def this_thread() -> ThreadState:
    """The state of the calling thread, or of the one that it is working for."""
    if (state := _here.state) is not None:
        return state
    foreign = is_foreign(threading.current_thread())
    if foreign and (caller := find_caller()) is not None:
        return caller
    lifetime = _here.lifetime = _here.lifetime or _Lifetime()
    if not foreign:
        _here.state, _here.values = lifetime.state, lifetime.state.values
    return lifetime.state


def has_company() -> bool:
    """Whether the program has another thread. To autograd's threads, the one they work for is not another."""
    return bool(other_threads() - {this_thread().ident})


class PerThread(Generic[_T]):
    """A value that each thread has to itself. It starts as `default`, or as what `factory` makes."""

    def __init__(self, default: Any = None, *, factory: Callable[[], _T] | None = None) -> None:
        self._default: _T = default
        self._factory = factory

    def get(self, _owner: object = None) -> _T:  # `_owner` lets it serve as the getter of a property
        values = _here.values
        if values is None:
            values = this_thread().values
        if self in values:
            return values[self]  # type: ignore[no-any-return]
        if self._factory is None:
            return self._default
        value = self._factory()
        self.set(value)
        return value

    def set(self, value: _T) -> None:
        this_thread().values[self] = value

    @contextmanager
    def holding(self, value: _T) -> Iterator[None]:
        previous = self.get()
        try:
            self.set(value)
            yield
        finally:
            self.set(previous)


class _FirstRead:
    """Has no `__set__`, so what it stores on the instance hides it. A `__getattr__` would slow every read."""

    def __get__(self, own: "OwnObject[_T]", owner: type | None = None) -> _T:
        if own is None:
            return self
        value = own.source.get()
        if _here.state is not None:
            vars(own)["value"] = value
        return value


class OwnObject(threading.local, Generic[_T]):
    """For warm calls: `value` is this thread's value of `source`, which must never be set to another.

    On the program's own threads, only the first read runs Python code.
    """

    value = _FirstRead()

    def __init__(self, source: PerThread[_T]) -> None:
        self.source = source
