"""Which other threads the program has, and whether they have run."""

import gc
import operator
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")

# Libraries start these on behalf of programs that think of themselves as single-threaded. They never
# run the program's code.
_HOUSEKEEPERS = (
    "IPython.",
    "concurrent.futures.process",
    "ipykernel.",
    "multiprocessing.queues",
    "rich.",
    "tensorboard.",
    "torch._inductor.compile_worker.",
    "torch.utils.data._utils.",
    "torch_threadsafe._patches.",
    "tqdm.",
)


def is_foreign(thread: threading.Thread) -> bool:
    """Whether `thread` was started without the threading module, as autograd's device threads are."""
    return isinstance(thread, threading._DummyThread)


def is_process_wide(exchange: Callable[[_T], _T], unusual: _T, usual: _T) -> bool:
    """Whether a value in torch's C code, which `exchange` sets and returns, is seen by other threads."""
    before, seen = exchange(unusual), []
    probe = threading.Thread(target=lambda: seen.append(exchange(usual)))
    probe.start()
    probe.join()
    exchange(before)
    return seen == [unusual]


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`. Drop the frames soon: each keeps its locals alive after it has returned."""
    return _without_collection(sys._current_frames)


def _without_collection(look: Callable[[], _T]) -> _T:
    """On Python 3.11, `sys._current_frames()` may collect garbage while it holds the lock on the threads.

    A finaliser then hands the GIL to a thread that wants that lock, and that keeps the GIL while it waits.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return look()
    # map() makes the three calls without running bytecode, so no other thread finds the collector off.
    # The result is not given a name: it includes this frame, which would then refer to itself.
    return list(map(operator.call, (gc.disable, look, gc.enable)))[1]  # type: ignore[return-value]


def other_threads() -> set[int]:
    """The ids of the other threads that are in Python code now and may run the program's own."""
    housekeepers = {thread.ident for thread in threading.enumerate() if _keeps_house(thread)}
    # This is `set(sys._current_frames())` without bytecode in between, so that no thread runs while we hold
    # its frame. That would keep its tensors alive too long, which makes a CUDA graph recording fail.
    running = _without_collection(map(set, iter(sys._current_frames, None)).__next__)
    return running - housekeepers - {threading.get_ident()}


def _keeps_house(thread: threading.Thread) -> bool:
    entry = getattr(thread, "_target", None) or type(thread)
    if str(getattr(entry, "__module__", "")).startswith(_HOUSEKEEPERS):
        return True
    compiler = getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None)
    pool: Any = getattr(compiler, "pool", None)  # a cached function, so calling it must not be the first call
    return bool(hasattr(pool, "cache_info") and pool.cache_info().currsize and thread in pool()._threads)


def _processor_time(thread: threading.Thread) -> int | None:
    """Nanoseconds that `thread` has run, or None if it has ended or the system cannot tell."""
    if sys.platform != "linux" or thread.native_id is None:
        return None
    try:
        # The clock that pthread_getcpuclockid() names. That call itself may crash on an ended thread.
        return time.clock_gettime_ns(~thread.native_id << 3 | 6)
    except OSError:
        return None


class Activity:
    """Tells whether another thread of the program may have run since this object was made.

    It compares each thread's processor time, and says yes where that cannot be read. A thread that starts
    later is not watched, because the thread that starts it will itself be seen to have run.
    """

    def __init__(self) -> None:
        me = threading.current_thread()
        others = other_threads()
        self._times = {
            thread: _processor_time(thread)
            for thread in threading.enumerate()
            if thread.ident in others or (thread is not me and is_foreign(thread))
        }
        timed = {thread.ident for thread, spent in self._times.items() if spent is not None}
        # Some sandboxes count in ticks, which a short run slips through.
        coarse = bool(others) and _processor_time(me) == _processor_time(me)
        self._unknown = coarse or not others <= timed

    def others_ran(self) -> bool:
        return self._unknown or any(_processor_time(t) != spent for t, spent in self._times.items())
