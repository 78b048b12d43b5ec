"""Measuring what each role's threads did, on their devices and on the host."""

import time
from collections import deque
from dataclasses import dataclass, field, fields
from typing import NamedTuple

import torch

from dflash_train.devices import Mark


class Span(NamedTuple):
    """When a device worked on a row, in seconds since the threads began, and that row's real tokens."""

    device: torch.device
    start: float
    stop: float
    tokens: int


@dataclass
class Usage:
    """What one role did, summed over its threads."""

    rows: int = 0
    #: Time that the device spent on the role's rows.
    busy_seconds: float = 0.0
    #: CPU time of the role's threads. Beside a GPU, it bounds how long they held the GIL.
    host_seconds: float = 0.0
    #: Tokens and blocks computed, padding included.
    tokens: int = 0
    blocks: int = 0
    #: For drafters: rows found ready in the queue, summed over the times that they came for one.
    rows_found: int = 0
    spans: list[Span] = field(default_factory=list)

    def add(self, other: "Usage") -> None:
        for entry in fields(self):
            setattr(self, entry.name, getattr(self, entry.name) + getattr(other, entry.name))


class Meter:
    """Keeps one thread a single row ahead of its device, and times both."""

    def __init__(self, device: torch.device, origin: Mark, timeout: float) -> None:
        self._device, self._origin, self._timeout = device, origin, timeout
        self._running: deque[tuple[Mark, Mark, int]] = deque()
        self._host_time = time.thread_time()

    def row_queued(self, start: Mark, stop: Mark, tokens: int) -> Usage:
        """Wait for the row before this one. Return the device and CPU time used since the last call."""
        self._running.append((start, stop, tokens))
        usage = Usage(rows=1)
        while len(self._running) > 1 or (self._running and stop.reached()):
            first, last, tokens = self._running.popleft()
            last.hold_host(self._timeout)
            began, seconds = first.seconds_since(self._origin), last.seconds_since(first)
            usage.busy_seconds += seconds
            usage.spans.append(Span(self._device, began, began + seconds, tokens))
        before, self._host_time = self._host_time, time.thread_time()
        usage.host_seconds = self._host_time - before
        return usage
