"""Other threads' stacks: for reports, and to tell whether one of them is in a compiled call."""

import gc
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import TypeVar

_T = TypeVar("_T")
_FRAMES_SHOWN = 10


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`. Drop the frames soon: each keeps its locals alive after it has returned."""
    return _without_collection(sys._current_frames)


def outwards_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Another thread's `frame` and its callers. Never follow such a frame's `f_back` by hand."""
    while frame is not None:
        yield frame
        frame = _without_collection(partial(getattr, frame, "f_back"))


def format_stack(thread: int) -> str:
    places = [(frame, frame.f_lineno) for frame in outwards_from(current_frames().get(thread))]
    stack = traceback.StackSummary.extract(reversed(places)).format() or ["(unknown)"]
    if len(stack) > 2 * _FRAMES_SHOWN:  # the middle of a compile's stack is Dynamo calling itself
        stack[_FRAMES_SHOWN:-_FRAMES_SHOWN] = ["  ...\n"]
    return "".join(stack)


def _without_collection(look: Callable[[], _T]) -> _T:
    """Python 3.11 may collect garbage half-way through a look at another thread, and so hand over the GIL.

    In `sys._current_frames()`, which holds the lock on the threads, a thread that wants that lock then keeps
    the GIL for ever. In `f_back`, the call can return, and its memory is used once it is gone.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return look()
    # map() makes the three calls without running bytecode, so no other thread finds the collector off.
    # The result is not given a name: it includes this frame, which would then refer to itself.
    return list(map(operator.call, (gc.disable, look, gc.enable)))[1]  # type: ignore[return-value]
