"""What can be found out about the functions that `torch.compile` makes."""

import inspect
import threading
from typing import Any

import torch

from ..._stacks import current_frames, outwards_from


def context_of(compiled: Any) -> Any:
    """Its context, with the backend and options, or None if it is not compiled."""
    context: Any
    if inspect.isfunction(compiled):  # It has the context only in its closure.
        cells = dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True))
        context = cells["self"].cell_contents if "self" in cells else None
    else:
        context = getattr(compiled, "__dict__", {}).get("dynamo_ctx")
    return context if hasattr(context, "enter_exit_hooks") and context.callback else None


def another_thread_is_in_a_compiled_call() -> bool:
    """Dynamo keeps no count that Python can read, and one of ours would cost every warm call."""
    tops, dynamos = current_frames(), vars(torch._dynamo.eval_frame)
    del tops[threading.get_ident()]  # our own frame would make a cycle, and keep the others' locals alive
    return any(
        frame.f_globals is dynamos and frame.f_code.co_name == "compile_wrapper"
        for top in tops.values()
        for frame in outwards_from(top)
    )
