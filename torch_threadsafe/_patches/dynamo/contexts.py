"""Finds the context, with its backend and options, that `torch.compile` made a module or a function in."""

import inspect
from typing import Any


def context_of(compiled: Any) -> Any:
    """None if it is not compiled. A function has the context only in its closure."""
    context: Any
    if inspect.isfunction(compiled):
        cells = dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True))
        context = cells["self"].cell_contents if "self" in cells else None
    else:
        context = getattr(compiled, "__dict__", {}).get("dynamo_ctx")
    return context if hasattr(context, "enter_exit_hooks") and context.callback else None
