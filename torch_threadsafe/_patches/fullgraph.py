"""A `fullgraph=True` call sets C globals that apply to every thread's frames.

They tell Dynamo not to compile what the compiled code itself calls, so other threads run everything after
a graph break eagerly; and they count compiled frames, so overlapping calls raise "torch.compile with
fullgraph=True found no compiled frames". Here the globals stay off and both rules are applied per thread.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
from torch._C._dynamo import eval_frame as c_eval_frame

from .._patch import NotNeeded, Patch
from .._primitives.edits import Edits
from .._primitives.frames import Callback, in_skipped_file, wrap_frame_callback
from .._primitives.lock import compile_lock

patch = Patch("fullgraph", "a fullgraph=True call constrains only its own thread")

_OFF = -1
_STRICT = "error_on_dynamo_callback_in_fullgraph_compiled_code"


class _Call(threading.local):
    """Like Dynamo's callback, this belongs to the system thread and does not pass to autograd's."""

    frames = _OFF  # compiled frames run by the fullgraph call that this thread is in


_call = _Call()


@patch.step("torch._dynamo", "torch._dynamo.eval_frame")
def _apply_per_thread(edits: Edits, dynamo: ModuleType, eval_frame: ModuleType) -> None:
    if hasattr(eval_frame, "set_eval_frame_override"):
        _replace_override(edits, eval_frame)
    elif _count_is_shared(eval_frame.set_fullgraph_compiled_frame_count):
        _replace_count(edits, eval_frame, dynamo.config)
    else:
        raise NotNeeded("this torch keeps the fullgraph state per thread")
    wrap_frame_callback(edits, _on_miss)


def _count_is_shared(set_count: Callable[[int], int]) -> bool:
    also_off, seen = -2, []
    before = set_count(also_off)
    probe = threading.Thread(target=lambda: seen.append(set_count(_OFF)))
    probe.start()
    probe.join()
    set_count(before)
    return seen != [_OFF]


def _replace_override(edits: Edits, eval_frame: ModuleType) -> None:
    none, skip = eval_frame._EvalFrameOverride.NONE, eval_frame._EvalFrameOverride.SKIP

    def set_override(mode: Any) -> Any:
        previous = none if _call.frames == _OFF else skip
        _call.frames = _OFF if mode is none else 0
        return previous

    edits.replace(eval_frame, "set_eval_frame_override", set_override)


def _replace_count(edits: Edits, eval_frame: ModuleType, config: Any) -> None:
    """Hits are counted through the one hook that follows a lookup, which guard collectives use too."""
    call, set_hook = _call, c_eval_frame.set_guard_complete_hook
    other_hook, hooked, precompiled = set_hook(None), False, bool(config.caching_precompile)
    set_hook(other_hook)

    def count_hit(cache_hit: bool) -> bool:
        if cache_hit and not call.frames:
            call.frames = 1
        return cache_hit

    def share_hook(hook: Any) -> Any:
        nonlocal other_hook, hooked
        set_hook(count_hit if hook is None else lambda cache_hit: count_hit(hook(cache_hit)))
        previous, other_hook, hooked = other_hook, hook, True
        return previous

    def set_count(value: int) -> int:
        previous = call.frames
        if value < 0 or previous < 0:  # a nested call does not restart the count
            call.frames = value
            if not hooked:
                share_hook(other_hook)
        return previous or precompiled

    def load_precompiled(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal precompiled
        precompiled = True  # hits on such entries bypass the hook, so a count of zero proves nothing
        return wrapped(*args, **kwargs)

    edits.on_undo(lambda: set_hook(other_hook))
    edits.replace(c_eval_frame, "set_guard_complete_hook", share_hook)
    edits.wrap(c_eval_frame, "_load_precompile_entry", load_precompiled)
    edits.replace(eval_frame, "set_fullgraph_compiled_frame_count", set_count)
    # Each fullgraph call reads this option, by way of a failed attribute look-up. Skipping that pays for
    # counting in Python.
    edits.add(type(config), _STRICT, property(lambda config: config.__getattr__(_STRICT)))


def _on_miss(callback: Callback, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
    if _call.frames == _OFF or in_skipped_file(frame):
        return callback(frame, cache_entry, frame_state)
    convert_frame: Any = torch._dynamo.convert_frame
    if not _called_by_compiled_code():
        result = callback(frame, cache_entry, frame_state)
        _call.frames += result.guarded_code is not None
        return result
    if getattr(torch._dynamo.config, _STRICT):
        with compile_lock:  # the failing callback patches a global
            return convert_frame.get_fail_callback(lambda *args: callback(*args))(
                frame, cache_entry, frame_state
            )
    skip = c_eval_frame._FrameAction.SKIP
    return convert_frame.ConvertFrameReturn(c_eval_frame._FrameExecStrategy(skip, skip), apply_to_code=False)


def _called_by_compiled_code() -> bool:
    """Whether bytecode that Dynamo wrote lies between here and the innermost compiled call."""
    compiled = torch._dynamo.convert_frame.output_codes
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "compile_wrapper":
        if frame.f_code in compiled:
            return True
        frame = frame.f_back
    return False
