"""Locks that survive an interrupt, a signal handler and a fork.

Python raises a signal's exception as a function is entered, so an `__exit__` that is written in Python can
be skipped, and its lock stays held. Every lock here is therefore a plain RLock, taken by `with`. Being
re-entrant, it also admits a signal handler that interrupts its holder. Python 3.14 alone can raise between
the taking of a lock and the start of its `with` block, which no library can prevent.
"""

import os
import weakref
from _thread import RLock  # type: ignore[attr-defined]
from collections.abc import Callable
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_object_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def new_lock() -> Any:
    """An RLock that is free in a forked child, unless the forking thread held it."""
    _locks.add(lock := RLock())
    return lock


def lock_of(owner: object) -> Any:
    """A lock for `owner` alone. It is not stored on it, where it would be pickled and copied."""
    return _object_locks.get(owner) or _object_locks.setdefault(owner, new_lock())


def is_held(lock: Any) -> bool:
    """Whether the calling thread holds `lock`."""
    return bool(lock._is_owned())


def after_fork(callback: Callable[[], object]) -> None:
    """Run `callback` in every forked child, which has only the thread that forked."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


def free_if_lost(lock: Any) -> None:
    """In a forked child: free `lock`, unless this thread holds it."""
    if not is_held(lock):
        lock._at_fork_reinit()


def _free_locks() -> None:
    for lock in _locks:
        free_if_lost(lock)


after_fork(_free_locks)
