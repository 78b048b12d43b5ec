"""Export puts fake tensors in place of the parameters and buffers of the very module it is given.

A thread that is serving that module meanwhile returns a FakeTensor, or raises. Here export, like any trace,
works on copies of the module's dicts.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import VIEWS, module_views

patch = Patch(
    "export_module", "a module keeps its real parameters for other threads while it is exported", uses=VIEWS
)


@patch.step("torch.nn.utils.stateless: _reparametrize_module.__wrapped__")
def _real_tensors(edits: Edits, stateless: ModuleType) -> None:
    def reparametrize(original: Callable[..., Iterator[None]], /, module: Any, **arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not compile_lock.held():
            return original(module, **arguments)
        return module_views.on_copies(original, module, arguments)

    expect_parameters(stateless._reparametrize_module.__wrapped__, "module", "parameters_and_buffers")
    wrap_in_place(edits, stateless._reparametrize_module.__wrapped__, reparametrize)
