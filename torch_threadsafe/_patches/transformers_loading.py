"""While transformers builds a model it changes the default dtype, the init functions and `tie_weights`.

Serving threads then create half-precision tensors, and overlapping loads restore each other's changes: the
default dtype stays wrong, and this and every later load leaves weights untied or on the meta device, without
an error. Here the changes apply to the loading thread.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from .._patch import Patch
from .._primitives.default_dtype import own_default_dtype
from .._primitives.edits import Edits, expect_parameters
from .._primitives.module_globals import make_per_thread
from .._primitives.rewrite import redirect, wrap_in_place
from .._primitives.swap import own, own_getattr, own_setattr
from .._primitives.threads import other_threads

patch = Patch("transformers_loading", "from_pretrained changes nothing for other threads")


@patch.step("transformers.modeling_utils", "transformers.initialization")
def _scope_to_loader(edits: Edits, modeling: ModuleType, initialization: ModuleType) -> None:
    model = modeling.PreTrainedModel
    accessors = {"getattr": own_getattr, "setattr": own_setattr}
    for name, targets in {
        "guard_torch_init_functions": accessors,
        "no_init_weights": accessors | {"PreTrainedModel.init_weights": own(model, "init_weights")},
        "no_tie_weights": {"PreTrainedModel.tie_weights": own(model, "tie_weights")},
        "meta_device_safe_creation_ops": {"torch.linspace": own(torch, "linspace")},
    }.items():
        redirect(edits, getattr(initialization, name).__wrapped__, targets)  # type: ignore[arg-type]
    make_per_thread(edits, modeling, {"_is_quantized": False, "_is_ds_init_called": False})
    expect_parameters(modeling.local_torch_dtype, "dtype")
    wrap_in_place(edits, modeling.local_torch_dtype.__wrapped__, _local_dtype)


def _local_dtype(
    original: Callable[..., Iterator[None]], /, dtype: torch.dtype, **rest: Any
) -> Iterator[None]:
    if not dtype.is_floating_point or not other_threads():
        yield from original(dtype, **rest)
        return
    with own_default_dtype(dtype):  # the model is built in this block, so builds also take turns
        yield
