"""Counters of what the patches have done."""

from typing import Literal, TypedDict

from ._core.compile_lock import compile_lock
from ._core.locks import new_lock


class Stats(TypedDict):
    """Totals for this process."""

    compiles: int
    """Frames that Dynamo compiled, plus backward graphs compiled on their first use."""
    duplicates_avoided: int
    """Times a thread won the compile lock and found that its compile had been done meanwhile."""
    lock_waits: int
    """Times a thread found the compile lock taken."""
    seconds_waited: float
    """Time spent waiting for the compile lock, summed over threads."""
    cudagraph_fallbacks: int
    """Calls that ran their compiled kernels without a CUDA graph because none could be recorded safely."""
    eager_calls: int
    """Under `compile_in_background`: calls, or parts of one after a graph break, that ran eagerly."""
    pending_compiles: int
    """Background compiles that are queued or under way now."""
    failed_compiles: int
    """Background compiles that failed."""


_lock = new_lock()  # protects _totals; nothing else is taken while it is held
_totals = Stats(
    compiles=0,
    duplicates_avoided=0,
    lock_waits=0,
    seconds_waited=0.0,
    cudagraph_fallbacks=0,
    eager_calls=0,
    pending_compiles=0,
    failed_compiles=0,
)


def stats() -> Stats:
    """Return a copy of the counters."""
    with _lock:
        return _totals | {"lock_waits": compile_lock.waits, "seconds_waited": compile_lock.seconds_waited}


def count(
    name: Literal["compiles", "duplicates_avoided", "cudagraph_fallbacks", "eager_calls", "failed_compiles"],
    by: int = 1,
) -> None:
    with _lock:
        _totals[name] += by


def set_pending(compiles: int) -> None:
    with _lock:
        _totals["pending_compiles"] = compiles
