"""A parameter that one thread passes to an `autograd.Function`, and another to an operator, freezes both.

With gradients on, both look up its gradient accumulator, under the parameter's mutex. The operator has
released the GIL, but if it has to make the accumulator it takes the GIL back there, as the parameter gains
a second C++ reference. The `Function`, which every compiled graph is, waits for the mutex with the GIL.

Here the accumulators are looked up first with the GIL released, and kept alive during the call. Then nobody
has one to make, and whoever was making one has finished.
"""

import functools
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._editing.edits import Edits
from ..._editing.rewrite import redirect
from ..._patch import Patch
from ..groundwork import OUR_FRAMES

patch = Patch(
    "gradient_mutex",
    "a parameter that is shared with a compiled graph or an autograd.Function cannot freeze the process",
    uses=OUR_FRAMES,
)

_PLAIN = frozenset([torch.nn.Parameter, torch.Tensor])


class _Arguments(tuple[Any, ...]):
    accumulators: Any


@patch.step(
    "torch.autograd.function: Function.apply",
    "torch._C: _functions.DelayedError _are_functorch_transforms_active",
    "torch._C: _DisableTorchDispatch _len_torch_dispatch_stack _is_torch_function_mode_enabled",
)
def _functions(edits: Edits, function: ModuleType) -> None:
    stored = vars(function.Function)["apply"]
    if type(stored) is classmethod:  # In Python, where no frame of ours need lie under the call.
        unwrap = function._functorch.utils.unwrap_dead_wrappers
        redirect(edits, stored, {"_functorch.utils.unwrap_dead_wrappers": _holding(unwrap)})
        return

    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        accumulators = context.is_threaded() and _accumulators((*args, *kwargs.values()))  # noqa: F841
        return stored(cls, *args, **kwargs)

    # With a source file, `torch.compile(F.apply)` would take it for a frame to skip.
    sourceless = functools.update_wrapper(functools.partial(apply), apply, ["__name__"])
    del sourceless.__wrapped__
    edits.replace(function.Function, "apply", classmethod(sourceless))


def _holding(unwrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def arguments(args: Any) -> Any:
        args = unwrap(args)
        if context.is_threaded() and (accumulators := _accumulators(args)) is not None:
            args = _Arguments(args)
            args.accumulators = accumulators
        return args

    return arguments


def _accumulators(args: Iterable[Any]) -> Any:
    """Something that holds the accumulators of the leaves among `args`, or None."""
    if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return None
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # or modes would see this
            return _look_up(args)
    return _look_up(args)


def _look_up(args: Iterable[Any]) -> Any:
    leaves = [arg for arg in args if type(arg) in _PLAIN and arg.requires_grad and arg.is_leaf]
    # A node that Python can call on many tensors at once. It releases the GIL and computes nothing.
    return torch._C._functions.DelayedError("", len(leaves))(*leaves) if leaves else None
