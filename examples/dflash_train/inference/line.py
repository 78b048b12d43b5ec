"""Requests for the target, and the line in which they wait for an engine."""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import numpy.typing as npt

from dflash_train.errors import BadRecord

_POLL_SECONDS = 0.5


@dataclass(frozen=True, eq=False)
class Request:
    """Continue `prompt` until a token in `stops`, which is kept, or for `limit` tokens."""

    prompt: list[int]
    limit: int
    stops: Collection[int]
    temperature: float = 0.0
    seed: int = 0
    top_p: float = 1.0

    def draws(self) -> npt.NDArray[np.float32]:
        """A uniform number for each new token. Its own, so that the company it keeps changes nothing."""
        return np.random.default_rng(self.seed).random(self.limit, dtype=np.float32)


#: A request with its new tokens, or with the reason why a server will not answer it.
Continuation = tuple[Request, list[int] | BadRecord]


class Line:
    """Between one thread that asks and any number of engines. No call waits longer than a moment.

    Attributes:
        closed: Engines return once this is set.
        tokens: New tokens so far, those of unfinished requests included.
        last_heard: When an engine last showed that it is alive, by `time.monotonic`.
    """

    def __init__(self) -> None:
        self.closed = threading.Event()
        self.tokens = 0
        self.last_heard = time.monotonic()
        self._changed = threading.Condition()  # Guards everything here, and is never held with another lock.
        self._waiting: deque[Request] = deque()
        self._finished: list[Continuation] = []
        self._error: BaseException | None = None

    def ask(self, urgent: Iterable[Request], others: Iterable[Request]) -> None:
        with self._changed:
            self._waiting.extendleft(urgent)
            self._waiting.extend(others)
            self._changed.notify_all()

    def collect(self) -> list[Continuation]:
        """What has been finished. Once nothing is left, an engine's error is raised here."""
        with self._changed:
            self._changed.wait_for(lambda: self._finished or self._error, _POLL_SECONDS)
            if self._error and not self._finished:
                raise self._error
            finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._changed.notify_all()

    def take(self, most: int, wait: bool = True) -> list[Request]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self.closed.is_set(), _POLL_SECONDS * wait)
            count = 0 if self.closed.is_set() else min(most, len(self._waiting))
            return [self._waiting.popleft() for _ in range(count)]

    def report(self, tokens: int, finished: Collection[Continuation] = ()) -> None:
        with self._changed:
            self.tokens += tokens
            self.last_heard = time.monotonic()
            if finished:
                self._finished += finished
                self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
        self.close()


class Engine(Protocol):
    #: How many requests it works on at once.
    capacity: int

    def serve(self, line: Line) -> None:
        """Take requests and report their continuations, until the line is closed."""
