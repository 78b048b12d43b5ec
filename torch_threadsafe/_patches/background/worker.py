"""The one thread that compiles in the background, and its queue."""

import atexit
import contextvars
import ctypes
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

from ..._core.context import here
from ..._core.locks import after_fork
from ..._stats import set_pending

MOST_PENDING = 32
# An eager operator gives the GIL up, and would wait Python's usual 5 ms for the compiler to give it back.
_SWITCH_SECONDS = 1e-4
_SECONDS_TO_STOP = 1.0


class _Exiting(BaseException):
    """Raised in the worker when the program ends."""


class Worker:
    def __init__(self) -> None:
        self._changed = threading.Condition()  # protects the rest; nothing is taken under it
        self._jobs: dict[Hashable, Callable[[], None]] = {}  # oldest first, with the one that is running
        self._thread: threading.Thread | None = None
        self._exiting = False

    def submit(self, key: Hashable, make_job: Callable[[], Callable[[], None]]) -> None:
        """Queue a job, unless one with this key is pending or the queue is full. A later miss asks again."""
        if key in self._jobs or len(self._jobs) >= MOST_PENDING:
            return
        job = make_job()
        with self._changed:
            if self._exiting or len(self._jobs) >= MOST_PENDING:
                return
            self._jobs.setdefault(key, job)
            set_pending(len(self._jobs))
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="torch_threadsafe compiler", daemon=True)
                try:
                    contextvars.Context().run(thread.start)
                    self._thread = thread
                except RuntimeError:  # Python 3.12 starts no thread once the main one has ended
                    self._jobs.clear()
                    set_pending(0)

    def is_caller(self) -> bool:
        return threading.current_thread() is self._thread

    def wait(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._jobs, timeout)

    def _run(self) -> None:
        """Ends with the last job, so that a program that has warmed up has no thread of ours."""
        here().leave_all_blocks()  # It serves every caller.
        with suppress(_Exiting):
            while True:
                with self._changed:
                    key, job = next(iter(self._jobs.items()))
                with _quick_switches():
                    job()
                del job
                with self._changed:
                    del self._jobs[key]
                    set_pending(len(self._jobs))
                    if not self._jobs:
                        self._thread = None
                        self._changed.notify_all()
                        return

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


@contextmanager
def _quick_switches() -> Iterator[None]:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
    ours = sys.getswitchinterval()
    try:
        yield
    finally:
        if sys.getswitchinterval() == ours:
            sys.setswitchinterval(usual)


worker = Worker()
atexit.register(worker.stop)


def _forget_the_parents_jobs() -> None:
    Worker.__init__(worker)
    set_pending(0)


after_fork(_forget_the_parents_jobs)
