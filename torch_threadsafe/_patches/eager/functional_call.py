"""`functional_call` puts other tensors into the very module that it is given, for a while.

Other threads compute with those tensors, or save them in a checkpoint. Two calls that overlap restore each
other's, and the module loses its own weights for good. Here each call works on copies of the module's dicts.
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

patch = Patch("functional_call", "the tensors that functional_call puts in a module are its own", uses=VIEWS)


@patch.step("torch.nn.utils.stateless: _reparametrize_module.__wrapped__")
def _views_of_weights(edits: Edits, stateless: ModuleType) -> None:
    def reparametrize(original: Callable[..., Iterator[None]], /, module: Any, **arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or compile_lock.held():  # traces are export_module's
            return original(module, **arguments)
        return module_views.on_copies(original, module, arguments)

    expect_parameters(stateless._reparametrize_module.__wrapped__, "module", "parameters_and_buffers")
    wrap_in_place(edits, stateless._reparametrize_module.__wrapped__, reparametrize)
