"""`scoped()`: a program's own block for what torch keeps for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ._patches.state import hand_swaps
from ._registry import require


@contextmanager
def scoped(*, default_dtype: torch.dtype) -> Iterator[None]:
    """A block, or a decorator, with a default dtype that other threads do not get.

        with torch_threadsafe.scoped(default_dtype=torch.bfloat16):
            model = Model()

    Like torch's own blocks, it covers its thread and follows hand-overs until it ends. This calls `install()`
    if nobody has.

    Raises:
        TypeError: torch does not take that dtype as its default.
        UnsupportedError: The patch `hand_swaps` was skipped, or does not recognise this torch.
    """
    if not any(default_dtype is dtype for dtype in hand_swaps.DTYPES):
        known = ", ".join(map(str, hand_swaps.DTYPES))
        raise TypeError(f"scoped() takes one of {known} as default_dtype, not {default_dtype!r}")
    require(hand_swaps.default_dtype, by="scoped()")
    with hand_swaps.dtype_block(default_dtype):
        yield
