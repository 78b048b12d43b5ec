"""A run's check of the attention kernel, which the user's own Triton compiles, against plain attention."""

import numpy as np
import torch
from torch import Tensor

from dflash_train.drafter import masks
from dflash_train.drafter.attention import TILE, Mask, attend
from dflash_train.drafter.comparing import with_gradients, worst_error
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.rows import Document, Padding, Row, pack_row
from dflash_train.errors import UserError

# bfloat16's rounding comes to about a fifth of this.
_TOLERANCE = 0.02
_REMEDY = "set runtime.attention=flex"


def kernel_error(
    row: Row, window: int | None, heads: tuple[int, int, int], device: torch.device, dtype: torch.dtype
) -> float:
    """The worst relative error among the output and the gradients. `heads`: of queries, of keys, and size."""
    generator, bounds = torch.Generator().manual_seed(0), masks.bounds_of(row, window, device)
    shapes = [(len(bounds.block_start), heads[0], heads[2]), (len(row.positions), *heads[1:])]
    gradient, *inputs = (torch.randn(shapes[i], generator=generator).to(device, dtype) for i in (0, 0, 1, 1))

    def results(mask: Mask, dtype: torch.dtype) -> list[Tensor]:
        q, k, v = (tensor.detach().to(dtype).requires_grad_() for tensor in inputs)
        return with_gradients(attend(q, k, v, mask), (q, k, v), gradient.to(dtype))

    plain = results(masks.grid_of(bounds, len(row.positions)), torch.float32)
    return worst_error(results(bounds, dtype), plain)


def check_kernel(config: DrafterConfig, device: torch.device, dtype: torch.dtype) -> None:
    documents = [Document(np.zeros(n, np.int64), np.ones(n, bool), np.arange(0, n - 1, 7)) for n in (300, 50)]
    row = pack_row(documents, 16, 1.0, Padding(tokens=TILE, blocks=16))
    heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    try:
        error = kernel_error(row, None, heads, device, dtype)
    except Exception as cause:  # Triton's errors have no common base with torch's.
        raise UserError(f"the attention kernel does not run on {device}; {_REMEDY} ({cause})") from cause
    if not error < _TOLERANCE:
        raise UserError(f"the attention kernel gives wrong results on {device}; {_REMEDY}")
