"""`compile_in_background`: a worker runs the backend, and for a call without gradients the trace too.

Each entry in Dynamo's own cache is the trace of a real call, as under `torch.compile`. Either that call made
it, or the worker made it from a snapshot and that call found everything as the worker had read it. The step
from a graph to its kernels reads nothing of the program's. Until that is done the graph runs as it is, one
eager operator after another.

    calls        what one call does on a hit and on a miss
    variants     one cache entry, from its trace to its kernels
    snapshots    a call that is traced later
    graphs       a graph whose backend runs later
    checkpoints  makes a recomputation run what its forward pass ran
    modules      makes a model's other methods use the compiled forward
    worker       the thread and its queue
"""

import importlib
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypedDict, TypeVar, overload

import torch

from .._patches.dynamo.contexts import context_of
from .._registry import require
from . import calls, checkpoints, modules
from .worker import worker

_Compilable = TypeVar("_Compilable", bound=Callable[..., Any])
_T = TypeVar("_T")
_P = ParamSpec("_P")


class CompileState(TypedDict):
    """How a model stands. It can be sent as JSON."""

    state: Literal["warm", "compiling", "eager"]
    reason: str
    """Why it is eager. Empty in the other states."""


@overload
def compile_in_background(model: _Compilable, **options: Any) -> _Compilable: ...
@overload
def compile_in_background(model: None = None, **options: Any) -> Callable[[_Compilable], _Compilable]: ...
def compile_in_background(model: Any = None, **options: Any) -> Any:
    """Like `torch.compile(model, **options)`, but calls do not wait for the backend.

    A call that has no graph yet runs eagerly while one worker thread compiles it, and later calls use the
    result. A call with gradients first waits for its trace.

    If a compile fails, a `ThreadSafetyWarning` gives the cause, and such calls stay eager. This calls
    `install()` if nobody has.

    Raises:
        UnsupportedError: The patch `background` was skipped, or does not recognise this torch.
    """
    if model is None:
        return lambda model: compile_in_background(model, **options)
    if not callable(model):
        raise TypeError(f"compile_in_background() takes a module or a function, not {type(model).__name__}")
    for module in ("torch._dynamo", "torch._inductor.config", "torch._functorch.aot_autograd"):
        importlib.import_module(module)
    require(calls.answer_misses, by="compile_in_background()")
    for_torch: dict[str, Any] = {name: value for name, value in options.items() if name != "recompile_limit"}
    compiled = torch.compile(model, **for_torch)
    if compiled is not model and (context := context_of(compiled)) is not None:  # else compiling is disabled
        checkpoints.begin_watching()
        name = getattr(model, "__qualname__", type(model).__name__)
        context._threadsafe_model = calls.Model(name, context, options)
        if isinstance(compiled, torch.nn.Module):
            modules.adopt(compiled, _copy, options)
    return compiled


def _copy(model: torch.nn.Module, options: dict[str, Any]) -> torch.nn.Module:
    """Pickled models name this function."""
    return compile_in_background(model, **options)


def wait_for_compiles(timeout: float | None = None) -> bool:
    """Wait until no background compile is pending, for at most `timeout` seconds. Return whether none is."""
    return worker.wait(timeout)


def warm_up(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call `function(*args, **kwargs)` once, and finish every compile that the call needs before returning.

    `function` is a result of `compile_in_background`, or anything that calls one on this thread, such as
    `model.generate`. Other threads' calls go on meanwhile. A compile that fails raises here.
    """
    outer = checkpoints.thread.waits
    try:
        checkpoints.thread.waits = True
        return function(*args, **kwargs)
    finally:
        checkpoints.thread.waits = outer


def compile_state(model: Callable[..., Any]) -> CompileState:
    """Whether a result of `compile_in_background` is compiling, and else how a call like its last would run.

    Calls that raised do not count. This never waits.
    """
    found = getattr(context_of(getattr(model, "__func__", model)), "_threadsafe_model", None)
    if found is None:
        return CompileState(state="eager", reason="it is not compiled in the background")
    if found.is_compiling():
        return CompileState(state="compiling", reason="")
    reason = found.why_eager()
    return CompileState(state="eager" if reason else "warm", reason=reason)
