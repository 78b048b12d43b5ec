"""For state that cannot be divided: callers that need it set the same way run together, others wait."""

import weakref
from _thread import allocate_lock, get_ident
from collections.abc import Callable
from typing import Any, TypeVar

from .compile_lock import compile_lock
from .locks import after_fork, new_lock

_T = TypeVar("_T")


class Ticket:
    """A caller's place. Its lock is held until the turn is over, so later callers wait on that."""

    __slots__ = ("is_over", "key", "lock", "thread")

    def __init__(self, key: object) -> None:
        self.key, self.thread, self.lock, self.is_over = key, get_ident(), allocate_lock(), False

    def leave(self) -> None:
        """Any thread may call this."""
        self.is_over = True
        self.lock.release()

    def wait(self) -> None:
        with self.lock:
            self.is_over = True


class Turns:
    """Admits callers with equal keys at the same time. Once one waits, later callers queue behind it.

    A thread that has a turn is admitted again at once, whatever its key.

    Args:
        is_exempt: Asked of a caller that would have to wait.
    """

    def __init__(self, is_exempt: Callable[[], bool] = lambda: False) -> None:
        self._is_exempt, self._lock = is_exempt, new_lock()
        self._tickets: list[Ticket] = []
        _all.add(self)

    def run(self, key: object, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Call `function` in turn. Unlike a `with` statement of ours, this survives any interrupt."""
        ticket = Ticket(key)
        with ticket.lock:
            try:
                self._queue(ticket)
                return function(*args, **kwargs)
            finally:
                ticket.is_over = True

    def enter(self, key: object) -> Ticket:
        """For a turn that outlasts the call."""
        ticket = Ticket(key)
        ticket.lock.acquire()
        try:
            self._queue(ticket)
        except BaseException:
            ticket.leave()
            raise
        return ticket

    def is_idle(self) -> bool:
        return all(ticket.is_over for ticket in self._tickets)

    def _queue(self, ticket: Ticket) -> None:
        with self._lock:
            ahead = [other for other in self._tickets if not other.is_over]
            self._tickets = [*ahead, ticket]
        if not ahead or all(other.key == ticket.key for other in ahead):
            return
        threads = {other.thread for other in ahead}
        if ticket.thread not in threads and not self._is_exempt():
            for other in ahead:
                if other.key != ticket.key:  # Those ahead may have to compile before they can leave.
                    compile_lock.lend(other.wait, to=lambda: get_ident() in threads)


_all: weakref.WeakSet[Turns] = weakref.WeakSet()


def _forget_lost_threads() -> None:
    for turns in _all:
        turns._tickets = [ticket for ticket in turns._tickets if ticket.thread == get_ident()]


after_fork(_forget_lost_threads)
