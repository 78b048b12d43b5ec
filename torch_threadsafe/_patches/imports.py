"""The modules of torch's compiler import one another in cycles, and so do those of transformers.

Python locks each module separately. Two threads that enter a cycle at different points would wait for
each other, so Python lets one go on with a half-imported module: "cannot import name ... from partially
initialized module". Here one thread at a time imports modules of these packages. A second goes ahead only
if the first is waiting for a module that the second is importing, so no new cycle can arise.
"""

import importlib._bootstrap
import time
import weakref
from _thread import get_ident
from collections.abc import Callable
from typing import Any

from .._core.compile_lock import compile_lock
from .._core.locks import after_fork, new_lock
from .._editing.edits import Edits, expect_parameters
from .._editing.rewrite import wrap_in_place
from .._patch import Patch, step
from .groundwork import OUR_FRAMES

_PACKAGES = ("torch", "functorch", "triton", "transformers")
_RETRY_SECONDS = 0.005
_MODULE_LOCK = (
    "importlib: _bootstrap._ModuleLock.acquire _bootstrap._ModuleLock.release _bootstrap._blocking_on"
)
_bootstrap: Any = importlib._bootstrap

_lock = new_lock()  # a leaf
# The module locks that importers have or are about to take. Weak, in case an interrupt skips a release.
_taken: dict[int, list[weakref.ref[Any]]] = {}  # by thread
_waiting_for: dict[int, int] = {}  # a thread that is kept out, and the importer that keeps it out
after_fork(_taken.clear)
after_fork(_waiting_for.clear)


def _waits_for_me(thread: int | None) -> bool:
    """Whether `thread` is blocked, directly or through others, by an import that this thread is in."""
    seen = set()
    while thread is not None and thread not in seen:
        seen.add(thread)
        lock = _bootstrap._blocking_on.get(thread)
        if isinstance(lock, list):  # Python 3.12 and later
            lock = next(reversed(lock), None)
        thread = _waiting_for.get(thread) or getattr(lock, "owner", None)
        if thread == get_ident():
            return True
    return False


@step("imports", _MODULE_LOCK)
def lend_to_importers(edits: Edits) -> None:
    """A compile can need a module that another thread is importing, and that compiles as it is imported."""

    def acquire(original: Callable[..., Any], /, self: Any) -> Any:
        if not compile_lock.held():
            return original(self)
        holder = get_ident()
        return compile_lock.lend(lambda: original(self), to=lambda: _waits_for_me(holder))

    expect_parameters(_bootstrap._ModuleLock.acquire, "self")
    wrap_in_place(edits, _bootstrap._ModuleLock.acquire, acquire)


patch = Patch(
    "imports", "one thread at a time imports modules of torch, Triton and transformers", uses=OUR_FRAMES
)


@patch.step(_MODULE_LOCK, needs=[lend_to_importers])
def _one_at_a_time(edits: Edits) -> None:
    def acquire(original: Callable[..., Any], /, self: Any) -> Any:
        if self.name.partition(".")[0] not in _PACKAGES:
            return original(self)
        try:
            _take_turn(self)
            return original(self)
        except BaseException:
            _leave(self)
            raise

    def release(original: Callable[..., Any], /, self: Any) -> Any:
        try:
            return original(self)
        finally:
            _leave(self)

    wrap_in_place(edits, _bootstrap._ModuleLock.acquire, acquire)
    wrap_in_place(edits, _bootstrap._ModuleLock.release, release)


def _take_turn(module_lock: Any) -> None:
    me = get_ident()
    try:
        while True:
            with _lock:
                others = [
                    thread for thread, locks in _taken.items() if thread != me and any(r() for r in locks)
                ]
                if me in _taken or not (ahead := [thread for thread in others if not _waits_for_me(thread)]):
                    _taken.setdefault(me, []).append(weakref.ref(module_lock))
                    return
                _waiting_for[me] = ahead[0]
            time.sleep(_RETRY_SECONDS)
    finally:
        _waiting_for.pop(me, None)


def _leave(module_lock: Any) -> None:
    if (me := get_ident()) in _taken:
        with _lock:
            locks = _taken[me]
            if (own := weakref.ref(module_lock)) in locks:
                locks.remove(own)
            if not any(ref() for ref in locks):
                del _taken[me]
