"""While transformers builds a model it changes the default dtype, the init functions and `tie_weights`.

Serving threads then create half-precision tensors, and overlapping loads restore each other's changes: the
default dtype stays wrong, and this and every later load leaves weights untied or on the meta device, without
an error. Here the changes cover the load, and the work that the model's constructor hands out.
"""

from types import ModuleType

import torch

from ..._patch import Patch
from ..._primitives.edits import Edits
from ..._primitives.module_globals import ScopedGlobal, make_scoped
from ..._primitives.rewrite import redirect
from ..._primitives.swap import own, own_getattr, own_setattr
from ..groundwork import MODULE_GLOBALS, SCOPES
from .hand_swaps import default_dtype

patch = Patch(
    "transformers_loading",
    "from_pretrained changes nothing for other threads",
    uses=(*SCOPES, *MODULE_GLOBALS, default_dtype),
)

_MODELING, _INITIALIZATION = "transformers.modeling_utils", "transformers.initialization"
_ACCESSORS = {"getattr": own_getattr, "setattr": own_setattr}


@patch.step(f"{_INITIALIZATION}: guard_torch_init_functions.__wrapped__")
def _guarded_init(edits: Edits, initialization: ModuleType) -> None:
    redirect(edits, initialization.guard_torch_init_functions.__wrapped__, _ACCESSORS)


@patch.step(f"{_INITIALIZATION}: no_init_weights.__wrapped__", f"{_MODELING}: PreTrainedModel.init_weights")
def _no_init(edits: Edits, initialization: ModuleType, modeling: ModuleType) -> None:
    method = {"PreTrainedModel.init_weights": own(modeling.PreTrainedModel, "init_weights")}
    redirect(edits, initialization.no_init_weights.__wrapped__, _ACCESSORS | method)


@patch.step(f"{_INITIALIZATION}: no_tie_weights.__wrapped__", f"{_MODELING}: PreTrainedModel.tie_weights")
def _no_tying(edits: Edits, initialization: ModuleType, modeling: ModuleType) -> None:
    method = {"PreTrainedModel.tie_weights": own(modeling.PreTrainedModel, "tie_weights")}
    redirect(edits, initialization.no_tie_weights.__wrapped__, method)


@patch.step(f"{_INITIALIZATION}: meta_device_safe_creation_ops.__wrapped__", "torch: linspace")
def _linspace(edits: Edits, initialization: ModuleType) -> None:
    # Not a dispatcher, which other threads' compiles would trace and guard on.
    targets = {"torch.linspace": ScopedGlobal(edits, torch, "linspace").attribute}
    redirect(edits, initialization.meta_device_safe_creation_ops.__wrapped__, targets)


@patch.step(f"{_MODELING}: _is_quantized _is_ds_init_called")
def _flags(edits: Edits, modeling: ModuleType) -> None:
    make_scoped(edits, modeling, "_is_quantized", "_is_ds_init_called")
