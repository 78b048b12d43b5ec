"""A compiled function's backward graph is compiled on first use, outside the compile lock.

Two threads compile it twice, or compile it beside another compile, with which it shares the compiler's
globals. Here the check and the compile happen under the lock; running the backward graph does not.
"""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits
from ..._editing.rewrite import uses
from ..._patch import Patch, Unrecognised
from ..._stats import count
from ..groundwork import LOCK

patch = Patch("lazy_backward", "a backward graph is compiled once, under the compile lock", uses=LOCK)

_RUN = "call_func_at_runtime_with_args"
_WRAPPERS = "torch._functorch._aot_autograd.runtime_wrappers"


@patch.step(f"{_WRAPPERS}: _AutogradBackwardCompiler.get_or_compile", since="2.12")
def _compiler(edits: Edits, runtime_wrappers: ModuleType) -> None:
    edits.wrap(runtime_wrappers._AutogradBackwardCompiler, "get_or_compile", _get_or_compile)


@patch.step(f"{_WRAPPERS}: AOTDispatchAutograd.post_compile {_RUN}", until="2.11")
def _functions(edits: Edits, runtime_wrappers: ModuleType) -> None:
    """Each compiled graph has an autograd.Function of its own, whose `_backward_impl` compiles, then runs."""
    if not all(uses(runtime_wrappers.AOTDispatchAutograd.post_compile, n) for n in ("_backward_impl", _RUN)):
        raise Unrecognised("AOTDispatchAutograd.post_compile does not define the backward pass")

    def functions() -> list[Any]:
        return [c for c in torch.autograd.Function.__subclasses__() if "_backward_impl" in vars(c)]

    def protect_pending() -> None:
        for function in functions():
            if function.compiled_bw is None and not hasattr(function._backward_impl, "unprotected"):
                _protect(function)

    def unprotect() -> None:
        for function in functions():
            if hasattr(function._backward_impl, "unprotected"):
                function._backward_impl = staticmethod(function._backward_impl.unprotected)

    def post_compile(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        protect_pending()
        return result

    edits.on_undo(unprotect)
    edits.wrap(runtime_wrappers.AOTDispatchAutograd, "post_compile", post_compile)
    protect_pending()


def _get_or_compile(wrapped: Any, compiler: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if compiler.compiled_bw is None:
        _compile_once(compiler, lambda: wrapped(*args, **kwargs))
    return wrapped(*args, **kwargs)


def _protect(function: Any) -> None:
    original = function._backward_impl

    def compile_only(*args: Any) -> None:
        without_running = {**original.__globals__, _RUN: lambda *args, **kwargs: None}
        FunctionType(original.__code__, without_running, closure=original.__closure__)(*args)

    def backward_impl(ctx: Any, all_args: list[Any]) -> Any:
        if function.compiled_bw is None:
            _compile_once(function, lambda: compile_only(ctx, all_args))
        return original(ctx, all_args)

    vars(backward_impl)["unprotected"] = original
    function._backward_impl = staticmethod(backward_impl)


def _compile_once(holder: Any, compile_backward: Callable[[], object]) -> None:
    with compile_lock:
        if holder.compiled_bw is None:
            compile_backward()
            count("compiles")
        else:
            count("duplicates_avoided")
