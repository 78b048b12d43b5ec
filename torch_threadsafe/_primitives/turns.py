"""For state that cannot be divided: callers that need it set the same way run together, others wait."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .forks import after_fork


class Turns:
    """Admits callers with equal keys at the same time. Once one waits, later callers queue behind it.

    A thread that has a turn is admitted again at once, whatever its key.

    Args:
        on_first: Called with the key before the first of a group of callers goes on.
        on_last: Called when the last of them has left.
    """

    def __init__(
        self,
        on_first: Callable[[object], object] = lambda key: None,
        on_last: Callable[[], object] = lambda: None,
    ) -> None:
        self._on_first, self._on_last = on_first, on_last
        self._key: object = None
        self.inside: list[int] = []
        """The thread of each caller that has a turn."""
        self._reset()
        _all.add(self)

    def _reset(self) -> None:
        self.lock = threading.Condition()
        """Held during `on_first` and `on_last`, and whenever `inside` changes."""
        self._queue: list[object] = []
        self.inside[:] = [thread for thread in self.inside if thread == threading.get_ident()]

    def enter(self, key: object, timeout: float | None = None) -> int:
        """Wait for a turn, and return the ticket with which to `leave`. Raises TimeoutError."""
        thread = threading.get_ident()
        with self.lock:
            if thread not in self.inside:
                if self._queue or not self._admits(key):
                    self._wait(key, timeout)
                if not self.inside:
                    self._key = key
                    self._on_first(key)
            self.inside.append(thread)
        return thread

    def leave(self, ticket: int) -> None:
        """Any thread may call this."""
        with self.lock:
            self.inside.remove(ticket)
            if not self.inside:
                self._on_last()
                self.lock.notify_all()

    @contextmanager
    def take(self, key: object) -> Iterator[None]:
        ticket = self.enter(key)
        try:
            yield
        finally:
            self.leave(ticket)

    def _admits(self, key: object) -> bool:
        return not self.inside or key == self._key

    def _wait(self, key: object, timeout: float | None) -> None:
        self._queue.append(place := object())
        try:
            if not self.lock.wait_for(lambda: self._queue[0] is place and self._admits(key), timeout):
                raise TimeoutError
        finally:
            self._queue.remove(place)
            self.lock.notify_all()


_all: weakref.WeakSet[Turns] = weakref.WeakSet()


def _forget_lost_threads() -> None:
    for turns in _all:
        turns._reset()


after_fork(_forget_lost_threads)
