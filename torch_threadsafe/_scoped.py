"""What a program can do with blocks: begin one of its own, and carry those in force to another thread."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch

from ._core.context import here
from ._patches.state import hand_swaps
from ._registry import require

_T = TypeVar("_T")
_P = ParamSpec("_P")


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


def carry_scope(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Return a function that calls `function` as a job of the code here, on any thread.

    Threads, pools and `queue.Queue` pass blocks and the random stream on by themselves. Use this where work
    reaches another thread in some other way:

        with torch.compiler.set_stance("force_eager"):
            loop.call_soon_threadsafe(torch_threadsafe.carry_scope(job))
            done.wait()

    A block that has ended by the time of the call no longer applies.
    """
    if not callable(function):
        raise TypeError(f"carry_scope() takes a function, not {type(function).__name__}")
    message = here().send()

    @functools.wraps(function, updated=())
    def carried(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return here().run_job(message, function, *args, **kwargs)

    return carried
