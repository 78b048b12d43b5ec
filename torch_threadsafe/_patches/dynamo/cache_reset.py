"""`torch.compiler.reset()` frees each function's C++ cache while other threads hold pointers into it.

A thread that is checking guards, or waiting for the compile lock, then reads freed memory and the process
dies of a segmentation fault. Here a cache is freed only if no other thread is inside a compiled call.
Otherwise its entries are overwritten with placeholders, which empties it without freeing it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, ModuleType
from typing import Any

import torch

from ..._core.compile_lock import compile_lock
from ..._core.locks import new_lock
from ..._editing.edits import Edits
from ..._editing.rewrite import redirect, uses
from ..._patch import Patch, Unrecognised
from ..cuda_graphs.turns import recording_if_free
from ..groundwork import LOCK
from ..groundwork.dynamo_support import C_EVAL_FRAME, STRATEGIES
from .cache_entries import HIDE_PLACEHOLDERS, Placeholder, real_entries
from .compile_once import unfiled
from .contexts import another_thread_is_in_a_compiled_call

patch = Patch(
    "reset", "torch.compiler.reset() does not free a cache that another thread is reading", uses=LOCK
)

_entry_gate = new_lock()  # held while a cache is freed; taken after the compile lock
_retired: list[Any] = []
"""Guards that a call may be half-way through. They hold no graph, and go at the next reset beside no call."""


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
            if another_thread_is_in_a_compiled_call():
                _empty(code)
            else:
                _retired.clear()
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


def _empty(code: CodeType) -> None:
    for result in unfiled(code):  # The C++ files these after the lock is released, so maybe after the reset.
        _retired.append(result.guard_manager)
        result.guard_manager = Placeholder()
    for entry in real_entries(code):
        _retired.append(guards := entry.guard_manager)
        if guards.extra_state is not None:
            guards.extra_state.invalidate(entry, Placeholder())
    c_eval_frame = torch._C._dynamo.eval_frame
    default = c_eval_frame._FrameAction.DEFAULT
    c_eval_frame.set_code_exec_strategy(code, c_eval_frame._FrameExecStrategy(default, default))
