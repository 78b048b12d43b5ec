"""`torch.compiler.reset()` frees each function's C++ cache while other threads hold pointers into it.

A thread that is checking guards, or waiting for the compile lock, then reads freed memory and the process
dies of a segmentation fault. Here a cache is freed only if no other thread is inside a compiled call.
Otherwise its entries are overwritten with placeholders, which empties it without freeing it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from ..._patch import Patch, Unrecognised
from ..._primitives.edits import Edits
from ..._primitives.forks import ForkSafeLock
from ..._primitives.lock import compile_lock
from ..._primitives.rewrite import redirect, uses
from ..._primitives.threads import current_frames, locals_of, outwards_from
from ..cuda_graphs.turns import recording_if_free
from ..groundwork import LOCK
from ..groundwork.dynamo_support import C_EVAL_FRAME, STRATEGIES
from .cache_entries import HIDE_PLACEHOLDERS, Placeholder, real_entries

patch = Patch(
    "reset", "torch.compiler.reset() does not free a cache that another thread is reading", uses=LOCK
)

_entry_gate = ForkSafeLock()  # held while a cache is freed; taken after the compile lock


@patch.step(
    "torch._dynamo: reset_code",
    "torch._dynamo.eval_frame: reset_code _maybe_set_eval_frame _TorchDynamoContext",
    f"{C_EVAL_FRAME}: _ExtraState.invalidate",  # a torch that does not hand it out keeps no pointer to it
    STRATEGIES,
    until="2.15",
    needs=HIDE_PLACEHOLDERS,
)
def _free_when_idle(
    edits: Edits, dynamo: ModuleType, eval_frame: ModuleType, c_eval_frame: ModuleType
) -> None:
    if not uses(eval_frame._TorchDynamoContext.__call__, "_maybe_set_eval_frame"):
        raise Unrecognised("compiled calls do not begin with _maybe_set_eval_frame")

    def reset_code(code: CodeType) -> None:
        with compile_lock, _no_new_calls(eval_frame):
            if calls := _compiled_calls_of_others(vars(eval_frame)):
                _empty(code, calls)
            else:
                c_eval_frame.reset_code(code)

    edits.replace(dynamo, "reset_code", reset_code)
    edits.replace(eval_frame, "reset_code", reset_code)


@patch.step("torch._dynamo.eval_frame: cached_backends _reset_guarded_backend_cache")
def _backends(edits: Edits, eval_frame: ModuleType) -> None:
    # torch.compile() adds to this dict without the lock: "dictionary changed size during iteration".
    targets = {"cached_backends.values": lambda: list(eval_frame.cached_backends.values())}
    redirect(edits, eval_frame._reset_guarded_backend_cache, targets)


@patch.step("torch._dynamo.callback: CompilationCallbackHandler.clear")
def _recordings(edits: Edits, callback: ModuleType) -> None:
    """reset() fails half-way if a compile is pending, and recording a CUDA graph counts as one."""

    def clear(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Not for ever: the recording thread may be waiting for the compile lock, which this one holds.
        with recording_if_free():
            wrapped(*args, **kwargs)

    edits.wrap(callback.CompilationCallbackHandler, "clear", clear)


@contextmanager
def _no_new_calls(eval_frame: Any) -> Iterator[None]:
    """Hold back compiled calls that begin now. They pay nothing for this at other times."""
    begin = eval_frame._maybe_set_eval_frame

    def begin_later(callback: Any) -> Any:
        with _entry_gate:
            pass
        return begin(callback)

    with _entry_gate:
        try:
            eval_frame._maybe_set_eval_frame = begin_later
            yield
        finally:
            eval_frame._maybe_set_eval_frame = begin


def _compiled_calls_of_others(eval_frame_globals: dict[str, Any]) -> list[FrameType]:
    tops = current_frames()
    del tops[threading.get_ident()]  # our own frame would make a cycle, and keep the others' locals alive
    return [
        frame
        for top in tops.values()
        for frame in outwards_from(top)
        if frame.f_globals is eval_frame_globals and frame.f_code.co_name == "compile_wrapper"
    ]


def _empty(code: CodeType, calls: list[FrameType]) -> None:
    for entry in real_entries(code):
        guards = entry.guard_manager
        # Any of the calls may be half-way through these guards, so each keeps them alive until it returns.
        for call in calls:
            locals_of(call).setdefault("_threadsafe_retired", []).append(guards)
        if guards.extra_state is not None:
            guards.extra_state.invalidate(entry, Placeholder())
    c_eval_frame = torch._C._dynamo.eval_frame
    default = c_eval_frame._FrameAction.DEFAULT
    c_eval_frame.set_code_exec_strategy(code, c_eval_frame._FrameExecStrategy(default, default))
