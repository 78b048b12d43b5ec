"""`compile_in_background` and `wait_for_compiles`. The machinery is in `_patches/background/`."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from ._patches.background.misses import Background, answer_misses
from ._patches.background.worker import worker
from ._patches.dynamo.contexts import context_of
from ._registry import require

_Compilable = TypeVar("_Compilable", bound=Callable[..., Any])


@overload
def compile_in_background(model: _Compilable, **options: Any) -> _Compilable: ...
@overload
def compile_in_background(model: None = None, **options: Any) -> Callable[[_Compilable], _Compilable]: ...
def compile_in_background(model: Any = None, **options: Any) -> Any:
    """Like `torch.compile(model, **options)`, but no call waits for a compile.

    A call that has no graph yet runs eagerly, while one worker thread compiles it. Later calls use the graph.
    If a compile fails, a `ThreadSafetyWarning` gives the cause, and such calls stay eager. This calls
    `install()` if nobody has.

    Raises:
        UnsupportedError: The patch `background` was skipped, or does not recognise this torch.
    """
    if model is None:
        return lambda model: compile_in_background(model, **options)
    if not callable(model):
        raise TypeError(f"compile_in_background() takes a module or a function, not {type(model).__name__}")
    for module in ("torch._dynamo", "torch._inductor.config"):
        importlib.import_module(module)
    require(answer_misses, by="compile_in_background()")
    for_worker = torch.compile(model, **options)
    # With fullgraph=True, torch would raise at the end of an eager call. The worker applies that option.
    in_foreground: dict[str, Any] = options | {"fullgraph": False}
    compiled = torch.compile(model, **in_foreground) if options.get("fullgraph") else for_worker
    if (context := context_of(compiled)) is not None:  # else compiling is disabled
        context.callback._threadsafe_background = Background(context_of(for_worker))
    return compiled


def wait_for_compiles(timeout: float | None = None) -> bool:
    """Wait until no background compile is pending, for at most `timeout` seconds. Return whether none is."""
    return worker.wait(timeout)
