"""Which other threads the program has."""

import gc
import itertools
import operator
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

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


def outwards_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Another thread's `frame` and its callers. Never follow such a frame's `f_back` by hand."""
    while frame is not None:
        yield frame
        frame = _without_collection(partial(getattr, frame, "f_back"))


def locals_of(frame: FrameType) -> dict[str, Any]:
    """The `f_locals` of another thread's `frame`."""
    found: dict[str, Any] = _without_collection(partial(getattr, frame, "f_locals"))
    return found


def _without_collection(look: Callable[[], _T]) -> _T:
    """Python 3.11 may collect garbage half-way through a look at another thread, and so hand over the GIL.

    In `sys._current_frames()`, which holds the lock on the threads, a thread that wants that lock then keeps
    the GIL for ever. In `f_back` or `f_locals`, the call can return, and its memory is used once it is gone.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return look()
    # map() makes the three calls without running bytecode, so no other thread finds the collector off.
    # The result is not given a name: it includes this frame, which would then refer to itself.
    return list(map(operator.call, (gc.disable, look, gc.enable)))[1]  # type: ignore[return-value]


def other_threads() -> set[int]:
    """The ids of the other threads that are in Python code now and may run the program's own."""
    housekeepers = {thread.ident for thread in threading.enumerate() if _keeps_house(thread)}
    return _running() - housekeepers - {threading.get_ident()}


def _running() -> set[int]:
    if FREE_THREADED:
        # Here a frame object, and so its locals, would live on until this thread next runs. That can fail
        # another thread's export. Only for a foreign thread does it take frames to tell if it is in Python.
        known = set(sys._current_exceptions())
        if known <= {thread.ident for thread in threading.enumerate() if not is_foreign(thread)}:
            return known
    # This is `set(sys._current_frames())` without bytecode in between, so that no thread runs while we hold
    # its frame. That would keep its tensors alive too long, which makes a CUDA graph recording fail.
    return _without_collection(map(set, iter(sys._current_frames, None)).__next__)


def _keeps_house(thread: threading.Thread) -> bool:
    entry = getattr(thread, "_target", None) or type(thread)
    if str(getattr(entry, "__module__", "")).startswith(_HOUSEKEEPERS):
        return True
    compiler = getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None)
    pool: Any = getattr(compiler, "pool", None)  # a cached function, so calling it must not be the first call
    return bool(hasattr(pool, "cache_info") and pool.cache_info().currsize and thread in pool()._threads)


def is_only_thread() -> bool:
    """Whether the process has no other Python thread at all, not even a library's."""
    return len(_running()) == 1


# Functions that block in a call that cannot lead into torch, by their module.
_WAITS = {
    "threading": ("wait", "join", "_wait_for_tstate_lock"),
    "concurrent.futures.thread": ("_worker",),
    "multiprocessing.connection": ("_recv",),
    "selectors": ("select",),
    "socket": ("accept", "readinto"),
    "torch._inductor.compile_worker.subproc_pool": ("_recv_msg",),
}


def while_others_wait(action: Callable[[], object]) -> bool:
    """Call the C function `action` if no other thread can be in torch until it returns. Say whether it did.

    That is so if each is in one of `_WAITS`, since it needs the GIL to get any further.
    """
    if not getattr(sys, "_is_gil_enabled", lambda: True)() and not is_only_thread():
        return False
    harmless = {sys._getframe().f_code, _without_collection.__code__} | {
        frame.f_code
        for frame in current_frames().values()
        if frame.f_code.co_name in _WAITS.get(frame.f_globals.get("__name__", ""), ())
    }
    # The GIL can change hands between any two bytecodes. So the test and the call are put together from lazy
    # iterators, and run in one `list()`: "if the code that each thread is in now is harmless, call action".
    frames = map(operator.methodcaller("values"), iter(sys._current_frames, None))
    all_harmless = map(harmless.issuperset, map(partial(map, operator.attrgetter("f_code")), frames))
    calls = map(operator.call, itertools.compress([action], all_harmless))
    return bool(_without_collection(partial(list, calls)))
