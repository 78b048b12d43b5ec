"""`create_block_mask` runs the user's `mask_mod` over the whole query-by-key grid.

Builds in several threads interleave in that function, and each holds a full grid in memory. Here eager
builds take turns, on a lock of their own, so that they never wait for an unrelated compile.

That lock comes before the compile lock, since a `mask_mod` may call compiled code. A build inside a compile
or trace therefore goes without it, and so does `_compile=True`, which would hold it while waiting to compile.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._core.compile_lock import compile_lock
from ..._core.locks import new_lock
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import LOCK

patch = Patch("block_mask", "eager create_block_mask calls exclude one another", uses=LOCK)

_lock = new_lock()


@patch.step("torch.nn.attention.flex_attention: create_block_mask")
def _builds(edits: Edits, flex_attention: ModuleType) -> None:
    expect_parameters(flex_attention.create_block_mask, "mask_mod")
    wrap_in_place(edits, flex_attention.create_block_mask, _build)


def _build(original: Callable[..., Any], /, **arguments: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or arguments.get("_compile") or compile_lock.held():
        return original(**arguments)
    with _lock:
        return original(**arguments)
