"""Turn-taking round CUDA graph capture."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..._core.locks import new_lock
from ..._core.turns import Turns
from ..groundwork.draws import is_capturing

PATIENCE_SECONDS = 120.0

recording = new_lock()
"""Held while a thread allocates to a private pool: warm-up, capture and the allocator's checkpoints.

Calls that replay a graph or run eagerly never take it. It is taken before the gate.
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


gate = Turns(is_exempt=is_capturing)  # Autograd's thread, or a helper, may issue work that is being captured.
"""A capture has it alone. The calls that would spoil one, or be spoilt by it, share the key None."""
