"""The one thread that compiles in the background, its queue, and what a fork leaves of them."""

import atexit
import contextvars
import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from .._core.compile_lock import compile_lock
from .._core.context import here
from .._core.locks import after_fork, is_held, new_lock
from .._editing.edits import Edits
from .._editing.rewrite import wrap_in_place
from .._patch import Patch
from .._patches.groundwork import LOCK, SCOPES
from .._stats import set_pending

patch = Patch("background", "lets compile_in_background() put a backend off", uses=(*LOCK, *SCOPES))

# An eager operator gives the GIL up, and would wait Python's usual 5 ms for the compiler to give it back.
_SWITCH_SECONDS = 1e-4
_SECONDS_TO_STOP = 1.0
_LONGEST_PAUSE = 10.0


class Job(Protocol):
    def build(self) -> None:
        """Do the work. This raises no `Exception`."""

    def drop(self) -> None:
        """The work will not be done."""


class _Exiting(BaseException):
    """Raised in the worker when the program ends."""


class Worker:
    def __init__(self) -> None:
        self._changed = threading.Condition()  # protects the rest; only leaf locks are taken under it
        self._jobs: deque[Job] = deque()  # oldest first, with the one that is running
        self._thread: threading.Thread | None = None
        self._exiting = False
        self._pauses: set[object] = set()
        self._intervals: tuple[float, float] | None = None  # the program's switch interval, and ours

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._thread is None and not self._exiting:
                thread = threading.Thread(target=self._run, name="torch_threadsafe compiler", daemon=True)
                with suppress(RuntimeError):  # Python 3.12 starts no thread once the main one has ended
                    contextvars.Context().run(thread.start)
                    self._thread = thread
            if self._thread is not None:  # else the program is ending, and the job's calls stay eager
                self._jobs.append(job)
                set_pending(len(self._jobs))

    def wait(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._jobs, timeout)

    def is_busy(self) -> bool:
        return bool(self._jobs)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No job begins during this block, unless it lasts so long that it may be waiting for one."""
        pause = object()
        try:
            self._pauses.add(pause)
            yield
        finally:
            self._pauses.discard(pause)
            with self._changed:
                self._changed.notify_all()

    def _run(self) -> None:
        """Ends with the last job, so that a program that has warmed up has no thread of ours."""
        here().leave_all_blocks()  # It serves every caller.
        with suppress(_Exiting), imports_before_forks(_WORKER):
            while True:
                with self._changed:
                    if self._thread is not threading.current_thread():  # `submit` was interrupted
                        return
                    if not self._jobs:
                        self._thread = None
                        return
                    self._changed.wait_for(lambda: not self._pauses, _LONGEST_PAUSE)
                    job = self._jobs[0]
                    self._switch_quickly()
                job.build()
                with self._changed:
                    self._switch_as_usual()
                    self._jobs.popleft()
                    set_pending(len(self._jobs))
                    self._changed.notify_all()

    def _switch_quickly(self) -> None:
        usual = sys.getswitchinterval()
        self._intervals = usual, min(usual, _SWITCH_SECONDS)
        sys.setswitchinterval(self._intervals[1])

    def _switch_as_usual(self) -> None:
        """Unless the program has set another since. Python keeps whole microseconds."""
        if self._intervals and abs(sys.getswitchinterval() - self._intervals[1]) < 2e-6:
            sys.setswitchinterval(self._intervals[0])
        self._intervals = None

    def stop(self) -> None:
        """Unwind the compile. Python kills a daemon thread where it stands, which aborts inside C++."""
        with self._changed:
            self._exiting, thread = True, self._thread
            if thread is None:
                return
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Exiting)
            )
        thread.join(_SECONDS_TO_STOP)

    def start_afresh(self) -> None:
        """In a forked child, which traces again whatever it needs of the parent's jobs."""
        if self._thread is not threading.current_thread():
            self._switch_as_usual()
            for job in self._jobs:
                job.drop()
            Worker.__init__(self)
            set_pending(0)


worker = Worker()
atexit.register(worker.stop)
after_fork(worker.start_afresh)


class _Importer(threading.local):
    lock: Any = None


# Each is held during its thread's imports, outside Python's import locks, and during a fork.
_WORKER, TRACER = new_lock(), new_lock()
_importer = _Importer()


@contextmanager
def imports_before_forks(lock: Any) -> Iterator[None]:
    """A fork waits for an import in this block. Its child could never finish a half-imported module."""
    try:
        _importer.lock = lock
        yield
    finally:
        _importer.lock = None


@patch.step("importlib: _bootstrap._ModuleLock.acquire _bootstrap._ModuleLock.release")
def _whole_imports(edits: Edits, importlib: Any) -> None:
    def acquire(original: Callable[..., Any], /, self: Any) -> Any:
        if (lock := _importer.lock) is None:
            return original(self)
        with lock:
            result = original(self)
            lock.acquire()
            return result

    def release(original: Callable[..., Any], /, self: Any) -> Any:
        try:
            return original(self)
        finally:
            if (lock := _importer.lock) is not None and is_held(lock):
                lock.release()

    wrap_in_place(edits, importlib._bootstrap._ModuleLock.acquire, acquire)
    wrap_in_place(edits, importlib._bootstrap._ModuleLock.release, release)


@patch.step("torch._dynamo.callback: callback_handler")
def _lost_compiles(edits: Edits, callback: Any) -> None:
    """Dynamo counts the compiles under way, and `reset()` fails in a child that has inherited one."""
    _handlers.append(callback.callback_handler)
    edits.on_undo(_handlers.clear)


def _forget_lost_compiles() -> None:
    for handler in () if compile_lock.held() else _handlers:
        handler._CompilationCallbackHandler__pending_callbacks_counter = 0


_handlers: list[Any] = []
after_fork(_forget_lost_compiles)

if hasattr(os, "register_at_fork"):
    for _lock in (_WORKER, TRACER):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
