"""A parameter that one thread passes to a compiled graph, and another to an operator, can freeze the process.

With gradients on, both look up its gradient accumulator, under the parameter's mutex. The operator has
released the GIL, but if it has to make the accumulator it takes the GIL back there, as the parameter gains
a second C++ reference. The compiled graph is an `autograd.Function`, which waits for the mutex with the GIL.

Here the accumulators are looked up first with the GIL released, and kept alive during the call. Then nobody
has one to make, and whoever was making one has finished.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import OUR_FRAMES

patch = Patch(
    "gradient_mutex",
    "a parameter that is used compiled and eagerly cannot freeze the process",
    uses=OUR_FRAMES,
)


@patch.step(
    "torch._functorch._aot_autograd.runtime_wrappers: _create_runtime_wrapper",
    "torch._C: _functions.DelayedError _are_functorch_transforms_active",
)
def _compiled_graphs(edits: Edits, runtime_wrappers: ModuleType) -> None:
    def create(original: Callable[..., Any], /, compiled_fn: Any, trace_joint: bool, **arguments: Any) -> Any:
        compiled_fn = _with_accumulators(compiled_fn) if trace_joint else compiled_fn
        return original(compiled_fn, trace_joint=trace_joint, **arguments)

    expect_parameters(runtime_wrappers._create_runtime_wrapper, "compiled_fn")
    wrap_in_place(edits, runtime_wrappers._create_runtime_wrapper, create)


def _with_accumulators(function: Any) -> Callable[..., Any]:
    boxed = getattr(function, "_boxed_call", False)
    # A node that Python can call on many tensors at once. It releases the GIL and computes nothing.
    node, plain = torch._C._functions.DelayedError, (torch.nn.Parameter, torch.Tensor)

    def call(args: list[Any]) -> Any:
        if context.is_threaded() and not torch._C._are_functorch_transforms_active():
            leaves = [arg for arg in args if type(arg) in plain and arg.requires_grad and arg.is_leaf]
            accumulators = leaves and node("", len(leaves))(*leaves)  # noqa: F841
        return function(args) if boxed else function(*args)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
