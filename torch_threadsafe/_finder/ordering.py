"""Which accesses a thread is sure to come after: vector clocks, kept in the contexts that hand-overs carry.

The program's locks pass a clock on too, and so do the conditions, semaphores and barriers that are made of
them, and `Queue.join` and `futures.wait`. An `Event` does not. It is how tests force a race, and it keeps
no third thread out.
"""

import _thread
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from .._core.context import here, tick
from .._editing.edits import Edits
from .._editing.rewrite import wrap_in_place
from .._patches.groundwork.handover import _RESULT
from .._replicas.pool import Replicas

# Their locks protect their own state, and would hide the races of calls that happen not to overlap.
_BYSTANDERS = (sys.stdlib_module_names - {"dataclasses"}) | {"torch", "torch_threadsafe", "tqdm", "_pytest"}


class Thread:
    def __init__(self) -> None:
        self.name = threading.current_thread().name


def now() -> tuple[Thread, int]:
    """The caller, and a new time on its clock."""
    context = here()
    thread = context.own.get(Thread) or context.own.setdefault(Thread, Thread())
    time = context.known[thread] = tick()
    return thread, time


def is_past(thread: Thread, time: int) -> bool:
    return here().known.get(thread, 0) >= time


class _Clock(dict[Any, int]):
    def send(self) -> None:
        _merge(here().known, self)

    def receive(self) -> None:
        _merge(self, here().known)


def _clock_of(owner: object) -> _Clock:
    clock: _Clock = vars(owner).setdefault("_threadsafe_clock", _Clock())
    return clock


def _merge(source: dict[Any, int], target: dict[Any, int]) -> None:
    for thread, time in source.copy().items():
        if type(thread) is Thread and time > target.get(thread, 0):
            target[thread] = time


def _is_made_by_the_program() -> bool:
    frame = sys._getframe(2)
    while (
        frame.f_globals is vars(threading) and frame.f_back and frame.f_code.co_qualname != "Event.__init__"
    ):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _BYSTANDERS


class _Lock:
    _make: Callable[[], Any] = staticmethod(_thread.allocate_lock)

    def __new__(cls) -> Any:
        return super().__new__(cls) if _is_made_by_the_program() else cls._make()

    def __init__(self) -> None:
        self._inner, self._clock = self._make(), _Clock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if acquired := bool(self._inner.acquire(blocking, timeout)):
            self._clock.receive()
        return acquired

    def release(self) -> None:
        self._clock.send()
        self._inner.release()

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)


class _RLock(_Lock):
    _make = _thread.RLock  # type: ignore[attr-defined]

    def _release_save(self) -> Any:
        self._clock.send()
        return self._inner._release_save()

    def _acquire_restore(self, state: Any) -> None:
        self._inner._acquire_restore(state)
        self._clock.receive()


class _SimpleQueue(queue.SimpleQueue[Any]):
    def __new__(cls) -> Any:
        return super().__new__(cls) if _is_made_by_the_program() else cls.__mro__[1]()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        _clock_of(self).send()
        super().put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        item = super().get(block, timeout)
        _clock_of(self).receive()
        return item

    put_nowait = put

    def get_nowait(self) -> Any:
        return self.get(False)


def follow_locks(edits: Edits) -> None:
    """Locks that exist already cannot be followed."""
    lend = Replicas._lend

    @contextmanager
    def lend_with_clock(pool: Any, *args: Any) -> Iterator[Any]:
        clock = _clock_of(pool)
        with lend(pool, *args) as obj:
            clock.receive()
            try:
                yield obj
            finally:
                with pool._lock:
                    clock.send()

    def task_done(original: Callable[..., None], /, self: Any) -> None:
        with self.mutex:
            _clock_of(self).send()
        original(self)

    def join(original: Callable[..., None], /, self: Any) -> None:
        original(self)
        _clock_of(self).receive()

    def wait(original: Callable[..., Any], /, **arguments: Any) -> Any:
        for future in (outcome := original(**arguments)).done:
            if message := vars(future).get(_RESULT):
                _merge(message.known, here().known)
        return outcome

    wrap_in_place(edits, queue.Queue.task_done, task_done)
    wrap_in_place(edits, queue.Queue.join, join)
    wrap_in_place(edits, futures.wait, wait)
    edits.replace(Replicas, "_lend", lend_with_clock)
    edits.replace(threading, "Lock", _Lock)
    edits.replace(threading, "RLock", _RLock)
    edits.replace(queue, "SimpleQueue", _SimpleQueue)
