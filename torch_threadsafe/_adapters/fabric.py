"""Under a precision such as `bf16-true`, Fabric sets the default dtype round `init_module()` and forward.

Other threads then build and compute in that dtype. Here it covers only Fabric's block.
"""

import functools
from types import ModuleType
from typing import Any

import torch

from .._core.slot import block_of
from .._editing.edits import Edits
from .._patches.state.hand_swaps import begin_dtype_block, default_dtype, end_dtype_block, patch


def _as_dtype_block(edits: Edits, utils: ModuleType) -> None:
    cls = utils._DtypeContextManager
    enter, leave = cls.__enter__, cls.__exit__

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            begin_dtype_block(owner=self)
        return enter(self)

    @functools.wraps(leave)
    def __exit__(self: Any, *exception: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (block := block_of(self)) is None:
            return leave(self, *exception)
        return end_dtype_block(block)

    edits.replace(cls, "__enter__", __enter__)
    edits.replace(cls, "__exit__", __exit__)


# It comes as a package of its own, and as a part of Lightning.
for _name, _package in (("fabric", "lightning_fabric"), ("lightning", "lightning.fabric")):
    _touches = f"{_package}.plugins.precision.utils: _DtypeContextManager.__enter__"
    patch.step(_touches, name=_name, needs=[default_dtype])(_as_dtype_block)
