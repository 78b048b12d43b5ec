"""Attention under either form of mask: dense for SDPA, or block lists for flex_attention."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

#: The side of flex_attention's tiles. Queries and keys are padded to whole tiles.
TILE = 128


class TileMask(NamedTuple):
    """A `BlockMask` as plain tensors, so that one compiled layer serves every length and layer type."""

    #: [Q, 4]: query q sees keys in [bounds[q, 0], bounds[q, 1]) and in [bounds[q, 2], bounds[q, 3]).
    bounds: Tensor
    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor
    full_kv_indices: Tensor
    q_num_blocks: Tensor
    q_indices: Tensor
    full_q_num_blocks: Tensor
    full_q_indices: Tensor


Mask = Tensor | TileMask


def visibility(bounds: Tensor) -> Callable[..., Tensor]:
    """The `mask_mod` that `bounds` stand for."""

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_context = (bounds[query, 0] <= key) & (key < bounds[query, 1])
        in_block = (bounds[query, 2] <= key) & (key < bounds[query, 3])
        return in_context | in_block

    return is_visible


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask | None) -> Tensor:
    """Grouped-query attention over [tokens, heads, D] tensors."""
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    if isinstance(mask, TileMask):
        block_mask = BlockMask(
            seq_lengths=(queries.shape[0], keys.shape[0]),
            kv_num_blocks=mask.kv_num_blocks,
            kv_indices=mask.kv_indices,
            full_kv_num_blocks=mask.full_kv_num_blocks,
            full_kv_indices=mask.full_kv_indices,
            q_num_blocks=mask.q_num_blocks,
            q_indices=mask.q_indices,
            full_q_num_blocks=mask.full_q_num_blocks,
            full_q_indices=mask.full_q_indices,
            BLOCK_SIZE=(TILE, TILE),
            mask_mod=visibility(mask.bounds),
        )
        attended = flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True)
        assert isinstance(attended, Tensor)
    else:
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
    return attended[0].transpose(0, 1)
