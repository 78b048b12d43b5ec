"""Compiles and exports replace functions for the whole process while they run.

In other threads `torch.cuda.set_rng_state` then does nothing, `math.pow` returns an int, `max` of two
tensors returns a third, and a GraphModule built meanwhile is marked never to be compiled. Here each
replacement covers only the work that made it.
"""

import builtins
import math
import pkgutil
from types import ModuleType
from typing import Any

import torch

from ..._core.attributes import own, own_block, own_getattr, swapped
from ..._core.context import Block
from ..._editing.edits import Edits
from ..._editing.rewrite import redirect
from ..._patch import Patch
from ..groundwork import SCOPES, WITH_DYNAMO

patch = Patch(
    "swapped_functions",
    "functions that a compile or export replaces are unchanged for other threads",
    uses=SCOPES,
)


def _patch_for_this_work(path: str, replacement: Any) -> Block:
    """Stands in for `unittest.mock.patch`."""
    target, _, name = path.rpartition(".")
    return swapped(pkgutil.resolve_name(target), name, replacement)


@patch.step(
    "torch._functorch._aot_autograd.graph_capture_wrappers: create_functionalized_rng_ops_wrapper patch"
)
def _random_state_while_capturing(edits: Edits, wrappers: ModuleType) -> None:
    redirect(edits, wrappers.create_functionalized_rng_ops_wrapper, {"patch": _patch_for_this_work})


@patch.step("torch._functorch.aot_autograd: create_aot_state patch")
def _random_state_while_analysing(edits: Edits, aot_autograd: ModuleType) -> None:
    redirect(edits, aot_autograd.create_aot_state, {"patch": _patch_for_this_work})


@patch.step("torch._export.non_strict_utils: _override_builtin_ops.__wrapped__")
def _builtins(edits: Edits, utils: ModuleType) -> None:
    targets = {"builtins.max": own(builtins, "max"), "builtins.min": own(builtins, "min")}
    own_block(edits, utils._override_builtin_ops, targets | {"math.pow": own(math, "pow")})


@patch.step("torch._dynamo.convert_frame: trace_frame", "torch.fx.graph_module: _forward_from_src")
def _generated_code(edits: Edits, convert_frame: ModuleType, graph_module: ModuleType) -> None:
    def trace(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with swapped(graph_module, name, own_getattr(graph_module, name)):
            return wrapped(*args, **kwargs)

    name = "_forward_from_src"
    redirect(edits, convert_frame.trace_frame, {f"torch.fx.graph_module.{name}": own(graph_module, name)})
    edits.wrap(convert_frame, "trace_frame", trace)


@patch.step("torch._higher_order_ops.torchbind: enable_torchbind_tracing.__wrapped__", WITH_DYNAMO)
def _script_methods(edits: Edits, torchbind: ModuleType) -> None:
    target = own(torch.ScriptMethod, "__call__")
    own_block(edits, torchbind.enable_torchbind_tracing, {"torch.ScriptMethod.__call__": target})


@patch.step("torch.compiler: _patch_autograd_grad.__wrapped__", WITH_DYNAMO, since="2.12")
def _grad(edits: Edits, compiler: ModuleType) -> None:
    targets = {"torch.autograd.grad": own(torch.autograd, "grad")}
    own_block(edits, compiler._patch_autograd_grad, targets)


@patch.step(
    "torch.compiler: _patch_engine_backward.__wrapped__",
    "torch.autograd: _engine_run_backward",
    "torch.autograd.graph: _engine_run_backward",
    WITH_DYNAMO,
    since="2.13",
)
def _backward(edits: Edits, compiler: ModuleType, autograd: ModuleType, graph: ModuleType) -> None:
    name = "_engine_run_backward"
    targets = {f"{module.__name__}.{name}": own(module, name) for module in (autograd, graph)}
    own_block(edits, compiler._patch_engine_backward, targets)
