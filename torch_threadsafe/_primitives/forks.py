"""A forked child has only the thread that forked, so it must not inherit what the others held."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any


def after_fork(callback: Callable[[], object]) -> None:
    """Run `callback` in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


class ForkSafeLock:
    """A re-entrant lock that is free in a forked child, unless the forking thread held it."""

    def __init__(self) -> None:
        self.inner: Any = threading.RLock()
        _locks.add(self)

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        return bool(self.inner.acquire(blocking, timeout))

    def release(self) -> None:
        self.inner.release()

    def held(self) -> bool:
        """Whether the calling thread holds it."""
        return bool(self.inner._is_owned())

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()


_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _free_locks() -> None:
    for lock in _locks:
        if not lock.inner._is_owned():
            lock.inner._at_fork_reinit()


after_fork(_free_locks)


_object_locks: weakref.WeakKeyDictionary[Any, ForkSafeLock] = weakref.WeakKeyDictionary()


def lock_of(owner: object) -> ForkSafeLock:
    """A lock for `owner` alone. It is not stored on it, where it would be pickled and copied."""
    return _object_locks.get(owner) or _object_locks.setdefault(owner, ForkSafeLock())
