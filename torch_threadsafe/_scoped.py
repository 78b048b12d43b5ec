"""What a program can do with blocks: begin one of its own, and carry those in force to another thread."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

import torch

from ._core.context import here
from ._patches.state import backend_flags, divided_flags, hand_swaps
from ._registry import require

_T = TypeVar("_T")
_P = ParamSpec("_P")
_PRECISIONS = ("highest", "high", "medium")


@contextmanager
def scoped(
    *,
    default_dtype: torch.dtype | None = None,
    matmul_precision: str | None = None,
    cudnn: Mapping[str, Any] | None = None,
    mkldnn: Mapping[str, Any] | None = None,
) -> Iterator[None]:
    """A block, or a decorator, with settings that other threads do not get.

        with torch_threadsafe.scoped(default_dtype=torch.bfloat16):
            model = Model()

    Like torch's own blocks, it covers its thread and follows hand-overs until it ends. This calls `install()`
    if nobody has.

    Args:
        default_dtype: As for `torch.set_default_dtype`.
        matmul_precision: As for `torch.set_float32_matmul_precision`.
        cudnn: Arguments of `torch.backends.cudnn.flags`. Unlike there, the other flags keep their values.
        mkldnn: The same for `torch.backends.mkldnn.flags`.

    Raises:
        TypeError: torch does not take that dtype as its default, or has no such flag.
        ValueError: torch has no such precision.
        UnsupportedError: The patch that a setting needs was skipped, or does not recognise this torch.
    """
    with ExitStack() as blocks:
        if default_dtype is not None:
            if not any(default_dtype is dtype for dtype in hand_swaps.DTYPES):
                known = ", ".join(map(str, hand_swaps.DTYPES))
                raise TypeError(f"scoped() takes one of {known} as default_dtype, not {default_dtype!r}")
            require(hand_swaps.default_dtype, by="scoped()")
            blocks.enter_context(hand_swaps.dtype_block(default_dtype))
        if matmul_precision is not None:
            if matmul_precision not in _PRECISIONS:
                raise ValueError(f"matmul_precision is one of {_PRECISIONS}, not {matmul_precision!r}")
            require(backend_flags.flags, by="scoped()")
            blocks.enter_context(divided_flags.precision_block(matmul_precision))
        for flags, wanted in ((torch.backends.cudnn.flags, cudnn), (torch.backends.mkldnn.flags, mkldnn)):
            if wanted:
                require(backend_flags.flags, by="scoped()")
                unchanged = dict.fromkeys(inspect.signature(flags).parameters)
                blocks.enter_context(flags(**{**unchanged, **wanted}))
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
