"""Who handed out the work that a thread is doing.

A piece of work is the run of one thread, or one task of a pool. It can hold values, such as a random stream,
which the work that it hands out inherits. Unlike a `Block`, it has no `with` statement in the program: it is
what a plain call such as `manual_seed` belongs to.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .per_thread import PerThread, this_thread

next_number = itertools.count().__next__
"""Puts pieces of work, and whatever is compared with them, in the order of their beginning."""


class Work:
    def __init__(self, starter: "Work | None") -> None:
        self.number = next_number()
        self.starter = starter
        self.host: Work | None = None
        """For a task: the work of the thread that runs it, which a pool's initialiser may have set up."""
        self.values: dict[object, Any] = {}
        self.on_end: list[Callable[[], object]] = []
        self.ended = False
        # Work that keeps starting its own successor must not keep all its ancestors alive.
        while starter and starter.starter and starter.starter.ended:
            starter.starter = starter.starter.starter

    def lineage(self) -> Iterator["Work"]:
        """This work and all that it inherits from, nearest first."""
        work: Work | None = self
        while work is not None:
            yield work
            if work.host is not None:
                yield work.host
            work = work.starter

    def end(self) -> None:
        while self.on_end:
            self.on_end.pop()()
        self.values.clear()
        self.ended = True


MAIN = Work(None)


def begin_with(thread: threading.Thread) -> None:
    """Note that the caller is starting `thread`."""
    thread._threadsafe_work = Work(this_work())  # type: ignore[attr-defined]


def _work_of_thread() -> Work:
    state = this_thread()  # on one of autograd's threads, that is another thread's
    if state.ident == threading.main_thread().ident:
        return MAIN
    threads = [thread for thread in threading.enumerate() if thread.ident == state.ident]
    work: Work = (threads and vars(threads[0]).get("_threadsafe_work")) or Work(MAIN)
    state.on_exit.append(work.end)
    return work


_current: PerThread[Work] = PerThread(factory=_work_of_thread)
this_work = _current.get


@contextmanager
def as_task(task: Work) -> Iterator[None]:
    task.host = this_work()
    with _current.holding(task):
        try:
            yield
        finally:
            task.end()


def become_main() -> None:
    """In a forked child, the thread that forked is the main one."""
    _current.set(MAIN)
