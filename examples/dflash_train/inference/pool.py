"""Keeps engines busy with tasks that each make some requests, and hands the results over in order."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

from dflash_train.errors import BadRecord, UserError
from dflash_train.inference.line import Engine, Line, Request

Result = TypeVar("Result")
#: Yields a request, is sent its new tokens or thrown a refusal, and in the end returns its result.
Task = Generator[Request, list[int], Result]

# As multiples of the engines' capacity: tasks under way, and tasks begun since the oldest unfinished one.
# The second bounds what waits in memory behind a long answer, and so what a stop can lose.
_UNDER_WAY, _AHEAD = 2, 16
_SILENCE_SECONDS = 3600
_SILENT = f"no token came for {_SILENCE_SECONDS} s; run the command again to continue"
_PARTING_SECONDS = 10


class Pool:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines
        self._line = Line()
        self._threads: list[threading.Thread] = []

    @property
    def tokens(self) -> int:
        """New tokens in the present or last `run`."""
        return self._line.tokens

    def run(self, tasks: Iterable[Task[Result]]) -> Generator[list[Result], None, None]:
        """Yields the next results in the order of `tasks`; none, about twice a second, while it waits."""
        capacity = sum(engine.capacity for engine in self._engines)
        remaining = iter(tasks)
        asking: dict[Request, tuple[int, Task[Result]]] = {}
        results: dict[int, Result] = {}
        begun = delivered = 0

        def advance(number: int, task: Task[Result], tokens: list[int] | BadRecord | None) -> list[Request]:
            try:
                if isinstance(tokens, BadRecord):
                    request = task.throw(tokens)
                else:
                    request = next(task) if tokens is None else task.send(tokens)
            except StopIteration as finished:
                results[number] = finished.value
                return []
            asking[request] = number, task
            return [request]

        with self._serving() as line:
            while True:
                # A task's next request goes first, since later results are waiting for its end.
                urgent: list[Request] = []
                for request, tokens in line.collect() if asking else ():
                    urgent += advance(*asking.pop(request), tokens)
                ready = []
                while delivered in results:
                    ready.append(results.pop(delivered))
                    delivered += 1
                fresh: list[Request] = []
                room = min(_UNDER_WAY * capacity - len(asking), _AHEAD * capacity - (begun - delivered))
                for task in islice(remaining, room):
                    fresh += advance(begun, task, None)
                    begun += 1
                line.ask(urgent, fresh)
                yield ready
                if delivered == begun:
                    return
                if time.monotonic() - line.last_heard > _SILENCE_SECONDS:
                    raise UserError(_SILENT)

    @contextmanager
    def _serving(self) -> Iterator[Line]:
        if not self._idle_within(_SILENCE_SECONDS):  # An engine may still be in the last run's last pass.
            raise UserError(_SILENT)
        line = self._line = Line()

        def serve(engine: Engine) -> None:
            try:
                engine.serve(line)
            except BaseException as error:
                line.fail(error)

        # Daemons, so that a hung device or server cannot keep the process alive.
        self._threads = [
            threading.Thread(target=serve, args=[engine], daemon=True) for engine in self._engines
        ]
        for thread in self._threads:
            thread.start()
        try:
            yield line
        finally:
            line.close()
            self._idle_within(_PARTING_SECONDS)

    def _idle_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)
