"""Turn-taking round CUDA graph capture."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import get_ident

import torch

from ..._primitives.forks import ForkSafeLock, after_fork

PATIENCE_SECONDS = 120.0

recording = ForkSafeLock()
"""Held while a thread allocates to a private pool: warm-up, capture and the allocator's checkpoints.

Calls that replay a graph or run eagerly never take it. It is taken before the gate is closed.
"""


@contextmanager
def recording_if_free() -> Iterator[bool]:
    """Hold `recording` for the block if it comes free within the patience, and say whether it did."""
    held = recording.acquire(timeout=PATIENCE_SECONDS)
    try:
        yield held
    finally:
        if held:
            recording.release()


def header_mentions(header: str, text: str) -> bool | None:
    """Whether one of torch's C++ headers has `text`, or None if it is not installed.

    That is the only sign of what its CUDA code does, short of starting CUDA.
    """
    path = Path(torch.__file__).parent / "include" / header
    return text.encode() in path.read_bytes() if path.exists() else None


class Gate:
    """Any number of threads can be inside, unless one has closed it in order to capture.

    `with gate:` goes round the calls that would spoil another thread's capture, or be spoilt by it.
    """

    def __init__(self) -> None:
        self._inside: list[int] = []  # one entry for each `with`; list operations are atomic
        self._closed = ForkSafeLock()
        self._closer: int | None = None
        self._depth = 0

    def __enter__(self) -> None:
        me = get_ident()
        self._inside.append(me)
        while self._closer is not None and not self._is_exempt(me):
            self._inside.remove(me)
            with self._closed:
                self._inside.append(me)

    def __exit__(self, *exception: object) -> None:
        self._inside.remove(get_ident())

    def _is_exempt(self, me: int) -> bool:
        if self._closer == me or self._inside.count(me) > 1:
            return True
        # Autograd's thread, or a helper, issuing work that is part of the capture.
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def close(self) -> None:
        """Keep other threads out, and wait for those inside to leave."""
        self._closed.acquire()
        self._closer = me = get_ident()
        self._depth += 1
        try:
            while set(self._inside) - {me}:
                time.sleep(1e-4)
        except BaseException:
            self.open()
            raise

    def open(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._closer = None
        self._closed.release()

    def forget_other_threads(self) -> None:
        self._inside[:] = [thread for thread in self._inside if thread == get_ident()]
        if self._closer != get_ident():
            self._closer, self._depth = None, 0


gate = Gate()
after_fork(gate.forget_other_threads)
