"""A `fullgraph=True` call sets C globals that apply to every thread's frames.

They tell Dynamo not to compile what the compiled code itself calls, so other threads run everything after
a graph break eagerly; and they count compiled frames, so overlapping calls raise "torch.compile with
fullgraph=True found no compiled frames". Here the globals stay off and both rules are applied per thread.
"""

import collections
import operator
import sys
import threading
from types import FrameType, ModuleType
from typing import Any

import torch

from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits
from ..._patch import NotNeeded, Patch
from ..groundwork import LOCK
from ..groundwork.dynamo_support import C_EVAL_FRAME, STRATEGIES, is_process_wide
from . import cache_miss

patch = Patch("fullgraph", "a fullgraph=True call constrains only its own thread", uses=LOCK)

_OFF = -1
_STRICT = "error_on_dynamo_callback_in_fullgraph_compiled_code"


class _Call(threading.local):
    """Like Dynamo's callback, this belongs to the system thread and does not pass to autograd's."""

    frames = _OFF  # compiled frames run by the fullgraph call that this thread is in


_call = _Call()


class _Lookups(threading.local):
    """The hook that follows each lookup: it notes a hit, and returns its argument.

    C++ calls it where an exception aborts the process. So it runs no Python code, where Ctrl-C could arrive.
    """

    def __init__(self) -> None:
        self.outcomes = collections.defaultdict(True.__bool__, {False: False})  # A hit adds the key True.
        self.note = self.outcomes.__getitem__

    __call__ = property(operator.attrgetter("note"))


_lookups = _Lookups()


_ON_A_MISS = (
    "torch._dynamo.convert_frame: ConvertFrameReturn get_fail_callback output_codes",
    f"torch._dynamo.config: {_STRICT}",
    STRATEGIES,
)


@patch.step(
    "torch._dynamo.eval_frame: set_eval_frame_override _EvalFrameOverride",
    *_ON_A_MISS,
    until="2.11",
    needs=[cache_miss.intercept],
)
def _override(edits: Edits, eval_frame: ModuleType) -> None:
    none, skip = eval_frame._EvalFrameOverride.NONE, eval_frame._EvalFrameOverride.SKIP

    def set_override(mode: Any) -> Any:
        previous = none if _call.frames == _OFF else skip
        _call.frames = _OFF if mode is none else 0
        return previous

    edits.replace(eval_frame, "set_eval_frame_override", set_override)
    _apply_rules_on_a_miss(edits)


@patch.step(
    "torch._dynamo.eval_frame: set_fullgraph_compiled_frame_count",
    f"{C_EVAL_FRAME}: set_guard_complete_hook _load_precompile_entry",
    "torch._dynamo.config: caching_precompile",
    *_ON_A_MISS,
    since="2.12",
    until="2.14",
    needs=[cache_miss.intercept],
)
def _count(edits: Edits, eval_frame: ModuleType, c_eval_frame: ModuleType, config: Any) -> None:
    """Cache hits are counted in the hook that follows each lookup. Guard collectives use that hook too."""
    if not is_process_wide(eval_frame.set_fullgraph_compiled_frame_count, _OFF - 1, _OFF):
        raise NotNeeded("this torch keeps the fullgraph state per thread")
    call, count_hit, set_hook = _call, _lookups, c_eval_frame.set_guard_complete_hook
    other_hook, hooked, precompiled = set_hook(None), False, bool(config.caching_precompile)
    set_hook(other_hook)

    def share_hook(hook: Any) -> Any:
        nonlocal other_hook, hooked
        set_hook(count_hit if hook is None else lambda cache_hit: count_hit(hook(cache_hit)))
        previous, other_hook, hooked = other_hook, hook, True
        return previous

    def set_count(value: int) -> int:
        previous = call.frames
        if previous >= 0:
            if value < 0:  # A nested call does not restart the count.
                call.frames = value
            return previous or True in count_hit.outcomes or precompiled
        if value >= 0:
            call.frames = value
            count_hit.outcomes.pop(True, None)
            if not hooked:
                share_hook(other_hook)
        return previous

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
    _apply_rules_on_a_miss(edits)


def _apply_rules_on_a_miss(edits: Edits) -> None:
    edits.replace(cache_miss.cures, "answer_inside_fullgraph", _keep_off_callees)
    edits.replace(cache_miss.cures, "count_for_fullgraph", _count_compiled_frame)


def _count_compiled_frame(result: Any) -> None:
    if _call.frames != _OFF:
        _call.frames += result.guarded_code is not None


def _keep_off_callees(miss: cache_miss.Miss) -> Any:
    """The answer for a frame that this thread's fullgraph code has called. None for any other."""
    if _call.frames == _OFF or not _called_by_compiled_code():
        return None
    convert_frame: Any = torch._dynamo.convert_frame
    if getattr(torch._dynamo.config, _STRICT):
        with compile_lock:  # the failing callback patches a global
            return convert_frame.get_fail_callback(lambda: miss.compile())()
    c_eval_frame = torch._C._dynamo.eval_frame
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
