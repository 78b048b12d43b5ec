"""Libraries build models under a default dtype, init functions or `register_parameter` of their own.

They save torch's, assign theirs and restore. Meanwhile other threads get half-precision, uninitialised or
meta weights, and two such blocks that overlap leave the process that way for good. accelerate, diffusers,
PEFT, Lightning Fabric and transformers all do it. Here torch's end of the assignment makes a block of it, so
no library has to be known.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._patch import Patch
from ..._primitives.edits import Edits, expect_parameters
from ..._primitives.hand_written import HandSwapped
from ..._primitives.rewrite import wrap_in_place
from ..._primitives.watched import watch_functions, watch_method
from ..groundwork import MODULE_GLOBALS, SCOPES
from .default_dtype import DefaultDtype

patch = Patch(
    "hand_swaps",
    "a default dtype, init function or register_parameter that is swapped covers only its own work",
    uses=SCOPES + MODULE_GLOBALS,
)

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@patch.step(
    "torch: set_default_dtype get_default_dtype",
    "torch._C: _len_torch_function_stack _pop_torch_function_stack _push_on_torch_function_stack",
)
def default_dtype(edits: Edits, root: ModuleType) -> None:
    def set_default_dtype(original: Callable[[Any], None], /, dtype: Any) -> None:
        setter[:] = [original]
        if any(dtype is known for known in _DTYPES):
            swapped.assign(dtype)
        else:
            original(dtype)  # raises

    imitation, setter = DefaultDtype(edits), list[Callable[[Any], None]]()
    swapped = HandSwapped(
        imitation.value,
        imitation.get,
        lambda dtype: setter[0](dtype),
        imitation.begin,
        assigns=frozenset(["set_default_dtype"]),
        reads="get_default_dtype",
    )
    expect_parameters(root.set_default_dtype, "d")
    wrap_in_place(edits, root.set_default_dtype, set_default_dtype)


@patch.step("torch.nn.init")
def _init_functions(edits: Edits, init: ModuleType) -> None:
    # `uniform` and its like are the deprecated names of `uniform_`.
    watch_functions(edits, init, [n for n in vars(init) if n[0] != "_" and f"{n.rstrip('_')}_" in vars(init)])


@patch.step("torch.nn.modules.module: Module.register_parameter Module.register_buffer")
def _registration(edits: Edits, module: ModuleType) -> None:
    for name in ("register_parameter", "register_buffer"):
        watch_method(edits, module.Module, name)
