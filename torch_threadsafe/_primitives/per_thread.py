"""Per-thread values.

"Thread" means a thread of the program. When it calls `backward()`, autograd runs part of the work on
device threads, and these must see the caller's values, as they saw the globals. `threading.local` cannot
do that, so a thread's values are also stashed in torch's own thread-local state, which autograd hands on.
"""

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

from .threads import in_backward, is_foreign, other_threads

_T = TypeVar("_T")
_KEY = "torch_threadsafe"


class _Scope:
    """One thread's values."""

    def __init__(self) -> None:
        self.values: dict[object, Any] = {}
        self.on_exit: list[Callable[[], object]] = []
        self.stashed = False
        self.thread = threading.get_ident()
        self._pid = os.getpid()

    def close(self) -> None:
        # A forked child drops the scopes of the threads it lacks, but their resources are the parent's.
        while self.on_exit and not _exiting and os.getpid() == self._pid:
            self.on_exit.pop()()
        self.values.clear()

    __del__ = close


class _Lifetime:
    """Closes a scope as its thread ends, before `join()` returns. The stash is released only later."""

    def __init__(self, scope: _Scope) -> None:
        self.scope = scope

    def __del__(self) -> None:
        if _exiting:
            return
        self.scope.close()
        if self.scope.stashed and self.scope.thread == threading.get_ident():
            if hasattr(torch._C, "_remove_obj_from_tls"):
                torch._C._remove_obj_from_tls(_KEY)
            else:
                _ending.add(self.scope)


class _Here(threading.local):
    """Set only on threads that Python started. Others may work for a different caller each time."""

    scope: _Scope | None = None
    values: dict[object, Any] | None = None
    lifetime: _Lifetime


_here = _Here()
_ending: weakref.WeakSet[_Scope] = weakref.WeakSet()
_exiting = False


@atexit.register
def _let_threads_end() -> None:
    # An ended thread takes the GIL once more to release its stash. If the interpreter has begun to shut
    # down by then, the process aborts.
    global _exiting
    deadline = time.monotonic() + 0.5
    while _ending and time.monotonic() < deadline:
        time.sleep(0.01)
    _exiting = True


def _scope(writing: bool) -> _Scope:
    scope = _here.scope
    if scope is None:
        if torch._C._is_key_in_tls(_KEY):
            borrowed: _Scope = torch._C._get_obj_in_tls(_KEY)
            return borrowed
        scope = _Scope()
        if not is_foreign(threading.current_thread()):
            _here.scope, _here.values, _here.lifetime = scope, scope.values, _Lifetime(scope)
    if writing and not scope.stashed:
        _stash(scope)
        scope.stashed = not in_backward()  # autograd drops what is stashed while it runs a node
    return scope


def _stash(scope: _Scope) -> None:
    before = sys.getrefcount(scope)
    torch._C._stash_obj_in_tls(_KEY, scope)
    if sys.getrefcount(scope) == before:
        add_reference(scope)


def add_reference(stashed: object) -> None:
    """Make up for torch 2.11's stash, which takes no reference but drops one when its thread ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(stashed))


def own_values() -> dict[object, Any]:
    """This thread's values, by their `PerThread`, for writing."""
    scope = _here.scope
    return (scope if scope is not None and scope.stashed else _scope(writing=True)).values


def at_thread_exit(callback: Callable[[], object]) -> None:
    """Run `callback` when this thread ends, unless the interpreter ends with it."""
    _scope(writing=True).on_exit.append(callback)


def has_company() -> bool:
    """Whether the program has another thread. To autograd's threads, the one they work for is not another."""
    return bool(other_threads() - {_scope(writing=False).thread})


class PerThread(Generic[_T]):
    """A value that each thread has to itself. It starts as `default`, or as what `factory` makes."""

    def __init__(self, default: Any = None, *, factory: Callable[[], _T] | None = None) -> None:
        self._default: _T = default
        self._factory = factory

    # `_owner` lets the two methods serve as a property of something else.
    def get(self, _owner: object = None) -> _T:
        values = _here.values
        if values is None:
            values = _scope(writing=False).values
        if self in values:
            return values[self]  # type: ignore[no-any-return]
        if self._factory is None:
            return self._default
        value = self._factory()
        self.set(value)
        return value

    def set(self, value: _T) -> None:
        own_values()[self] = value

    def as_property(self) -> property:
        return property(self.get, lambda _owner, value: self.set(value))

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
        scope, value = _scope(writing=True), own.source.get()
        if scope is _here.scope and scope.stashed:
            vars(own)["value"] = value
        return value


class OwnObject(threading.local, Generic[_T]):
    """For warm calls: `value` is this thread's value of `source`, which must never be set to another.

    On the program's own threads, only the first read runs Python code.
    """

    value = _FirstRead()

    def __init__(self, source: PerThread[_T]) -> None:
        self.source = source
