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


class _Call(threading.local):
    """Like Dynamo's callback, this belongs to the system thread and does not pass to autograd's."""

    frames = _OFF  # compiled frames run by the fullgraph call that this thread is in
    strict = False  # whether compiling a nested frame is an error, rather than skipped


_call = _Call()


@patch.step("torch._dynamo", "torch._dynamo.eval_frame")
def _apply_per_thread(edits: Edits, dynamo: ModuleType, eval_frame: ModuleType) -> None:
    if hasattr(eval_frame, "set_eval_frame_override"):
        _replace_override(edits, eval_frame)
    elif _count_is_shared(eval_frame.set_fullgraph_compiled_frame_count):
        _replace_count(edits, eval_frame)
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
    modes = eval_frame._EvalFrameOverride
    none, skip, error = modes.NONE, modes.SKIP, modes.ERROR

    def set_override(mode: Any) -> Any:
        previous = none if _call.frames == _OFF else error if _call.strict else skip
        _call.frames, _call.strict = _OFF if mode is none else 0, mode is error
        return previous

    edits.replace(eval_frame, "set_eval_frame_override", set_override)


def _replace_count(edits: Edits, eval_frame: ModuleType) -> None:
    hits = _HitCounter(edits)

    def set_count(value: int) -> int:
        previous = _call.frames
        if value < 0 or previous < 0:  # a nested call does not restart the count
            _call.frames = value
            if not hits.hooked:
                hits.hook()
        return previous or int(hits.incomplete)

    def set_strict(value: bool) -> bool:
        previous, _call.strict = _call.strict, value
        return previous

    edits.replace(eval_frame, "set_fullgraph_compiled_frame_count", set_count)
    edits.replace(eval_frame, "set_fullgraph_error_on_nested_compile", set_strict)


class _HitCounter:
    """Counts cache hits through the one hook that follows a lookup, shared with guard collectives."""

    def __init__(self, edits: Edits) -> None:
        self.hooked = False
        self.incomplete = bool(torch._dynamo.config.caching_precompile)
        self._set_hook = c_eval_frame.set_guard_complete_hook
        self._next = self._set_hook(None)
        self._set_hook(self._next)
        edits.replace(c_eval_frame, "set_guard_complete_hook", self._set_next)
        edits.wrap(c_eval_frame, "_load_precompile_entry", self._on_precompile)
        edits.on_undo(lambda: self._set_hook(self._next))

    def hook(self) -> None:
        self._set_hook(self._on_lookup)
        self.hooked = True

    def _set_next(self, hook: Any) -> Any:
        previous, self._next = self._next, hook
        self.hook()
        return previous

    def _on_lookup(self, cache_hit: bool) -> bool:
        if self._next is not None:
            cache_hit = self._next(cache_hit)
        if cache_hit and _call.frames == 0:
            _call.frames = 1
        return cache_hit

    def _on_precompile(self, wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.incomplete = True  # hits on precompiled entries bypass the hook
        return wrapped(*args, **kwargs)


def _on_miss(callback: Callback, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
    if _call.frames == _OFF or in_skipped_file(frame):
        return callback(frame, cache_entry, frame_state)
    convert_frame = torch._dynamo.convert_frame
    if not _called_by_compiled_code():
        result = callback(frame, cache_entry, frame_state)
        _call.frames += result.guarded_code is not None
        return result
    if _call.strict:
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
