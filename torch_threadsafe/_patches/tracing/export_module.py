"""Export puts fake tensors in place of the parameters and buffers of the very module it is given.

A thread that is serving that module meanwhile returns a FakeTensor, or raises. Here, for as long as the
export lasts, other threads that read such an attribute get the real tensor.
"""

from collections.abc import Callable
from threading import get_ident
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import LOCK

patch = Patch(
    "export_module", "a module keeps its real parameters for other threads while it is exported", uses=LOCK
)


@patch.step(
    "torch.export._trace: _non_strict_export",
    "torch.fx._symbolic_trace: _orig_module_getattr",
    "torch._subclasses.fake_tensor: is_fake",
)
def _real_tensors(edits: Edits, trace: ModuleType) -> None:
    expect_parameters(trace._non_strict_export, "mod")
    wrap_in_place(edits, trace._non_strict_export, _export)


def _export(original: Callable[..., Any], /, mod: torch.nn.Module, **arguments: Any) -> Any:
    if not context.is_threaded():
        return original(mod, **arguments)
    exporter, is_fake = get_ident(), torch._subclasses.fake_tensor.is_fake

    def module_getattr(getattr_: Callable[..., Any], /, self: torch.nn.Module, name: str) -> Any:
        value = getattr_(self, name)
        if get_ident() != exporter and isinstance(value, torch.Tensor) and is_fake(value):
            return real.get((id(self), name), value)
        return value

    with compile_lock:
        real = {
            (id(module), name): tensor
            for module in mod.modules()
            for name, tensor in (module._parameters | module._buffers).items()
        }
        # In place, because Dynamo, which an export may call, knows this function by identity.
        edits = Edits()
        try:
            wrap_in_place(edits, torch.fx._symbolic_trace._orig_module_getattr, module_getattr)
            return original(mod, **arguments)
        finally:
            edits.undo()
            real.clear()  # the wrapper stays reachable, and must not keep the weights alive
