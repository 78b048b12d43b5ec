"""Attention under any form of mask: dense for SDPA, block lists for flex_attention, or bare bounds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from dflash_train.config import RuntimeConfig
from dflash_train.drafter.attention_tiles import BACKWARD_TILES

#: The side of flex_attention's tiles. Queries and keys are padded to whole tiles.
TILE = 128


class Bounds(NamedTuple):
    """What each query sees: one range of context keys and one range of block keys. All are [Q]."""

    context_start: Tensor
    context_stop: Tensor
    block_start: Tensor
    block_stop: Tensor


class TileMask(NamedTuple):
    """A `BlockMask` as plain tensors, so that one compiled layer serves every length and layer type."""

    bounds: Bounds
    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor
    full_kv_indices: Tensor
    q_num_blocks: Tensor
    q_indices: Tensor
    full_q_num_blocks: Tensor
    full_q_indices: Tensor


Mask = Tensor | TileMask | Bounds


def uses_kernel(runtime: RuntimeConfig, device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether `attend` is given `Bounds`."""
    if runtime.attention != "auto" or runtime.block_lists != "direct" or runtime.compile_mode == "none":
        return False
    if device.type != "cuda" or dtype != torch.bfloat16:
        return False
    return (torch.cuda.get_device_capability(device)[0], head_size) in BACKWARD_TILES


def visibility(bounds: Bounds) -> Callable[..., Tensor]:
    """The `mask_mod` that `bounds` stand for."""
    context_start, context_stop, block_start, block_stop = bounds

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_context = (context_start[query] <= key) & (key < context_stop[query])
        in_block = (block_start[query] <= key) & (key < block_stop[query])
        return in_context | in_block

    return is_visible


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Mask | None, scale: float | None = None
) -> Tensor:
    """Grouped-query attention over [tokens, heads, D] tensors."""
    if isinstance(mask, Bounds):
        from dflash_train.drafter import attention_kernel

        scale = scale or queries.shape[-1] ** -0.5
        output: Tensor = attention_kernel.attend(queries, keys, values, list(mask), scale)[0]
        return output

    k, v = (tensor.transpose(0, 1)[None] for tensor in (keys, values))
    if not isinstance(mask, TileMask):
        attended = F.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], k, v, mask, scale=scale, enable_gqa=True
        )
        return attended.squeeze(0).transpose(0, 1)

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
    # The query heads of a group go on the batch axis, over which the keys are broadcast. With `enable_gqa`
    # one backward program would walk a key tile's queries for the whole group, and since nearly every query
    # sees the first tiles, most of the GPU would wait for those few programs.
    q = queries.unflatten(1, (keys.shape[1], -1)).permute(2, 1, 0, 3)
    k, v = (tensor.expand(q.shape[0], -1, -1, -1) for tensor in (k, v))
    # With symbolic lengths Inductor cannot see that they are whole tiles, and would check every load.
    options: Any = {"IS_DIVISIBLE": True}
    attended = flex_attention(q, k, v, block_mask=block_mask, scale=scale, kernel_options=options)
    return attended.permute(2, 1, 0, 3).flatten(1, 2)
