"""Dynamo's frame callback, which its C++ calls whenever a frame misses the cache."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from .edits import Edits, expect_parameters

Callback = Callable[[Any, Any, Any], Any]
"""`callback(frame, cache_entry, frame_state)`, which returns a `ConvertFrameReturn`."""


def wrap_frame_callback(edits: Edits, wrapper: Callable[[Callback, Any, Any, Any], Any]) -> None:
    """Call `wrapper(callback, frame, cache_entry, frame_state)` before the compile lock is taken."""
    convert_frame = sys.modules["torch._dynamo.convert_frame"]
    expect_parameters(
        convert_frame.CatchErrorsWrapper.__call__, "self", "frame", "cache_entry", "frame_state"
    )
    disabled_caller = sys.modules["torch._dynamo.decorators"]._nonrecursive_disable_wrapper_code

    def on_frame(wrapped: Any, instance: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Dynamo recognises disable(recursive=False) by the frame that called its own, and ours is now in
        # between. Answering here also spares every warm call of such a function the compile lock.
        if sys._getframe(1).f_code is disabled_caller:
            result = convert_frame.ConvertFrameReturn(apply_to_code=False)
            if not hasattr(instance, "_handle_skip"):
                return result
            result.skip_reason = "tracing is non-recursively disabled for this frame"
            return instance._handle_skip(result, args[0])
        return wrapper(wrapped, *args, **kwargs)

    edits.wrap(convert_frame.CatchErrorsWrapper, "__call__", on_frame)


def in_skipped_file(frame: Any) -> bool:
    """Whether Dynamo never compiles this frame. It then answers without taking the compile lock."""
    check = torch._dynamo.trace_rules.check
    return bool(check(frame.f_code, **({"frame": frame} if _takes_frame(check) else {})))


@functools.cache
def _takes_frame(check: Callable[..., bool]) -> bool:
    return "frame" in inspect.signature(check).parameters
