"""`pages.attend` for a GPU: one Triton kernel, which reads only the pages that each token can see.

Import this module only where Triton is installed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["table_width", "window"])
def _attend(  # type: ignore[no-untyped-def]
    queries, keys, values, output, table, slots, positions, table_width, scale, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """One token, and the group of query heads that share one key-value head."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    members, dims, places = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK), tl.arange(0, PAGE)
    ours = ((row * KV_HEADS + head) * GROUP + members[:, None]) * DIM + dims[None, :]
    real = (members[:, None] < GROUP) & (dims[None, :] < DIM)
    query = tl.load(queries + ours, real, 0.0)
    pages = table + tl.load(slots + row) * table_width
    newest = tl.load(positions + row).to(tl.int32)
    oldest = tl.maximum(newest + 1 - window, 0)

    peak = tl.full([GROUP_BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    mixed = tl.zeros([GROUP_BLOCK, DIM_BLOCK], tl.float32)
    index = oldest // PAGE
    while index * PAGE <= newest:
        seen = (index * PAGE + places >= oldest) & (index * PAGE + places <= newest)
        held = ((tl.load(pages + index) * PAGE + places[:, None]) * KV_HEADS + head) * DIM + dims[None, :]
        wanted = seen[:, None] & (dims[None, :] < DIM)
        key, value = tl.load(keys + held, wanted, 0.0), tl.load(values + held, wanted, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(seen[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, kept = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * kept + tl.sum(shares, 1)
        mixed = mixed * kept[:, None] + tl.dot(shares.to(value.dtype), value, input_precision="ieee")
        peak = new_peak
        index += 1
    tl.store(output + ours, mixed / total[:, None], real)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    queries = queries.contiguous()
    output = torch.empty_like(queries)
    (count, heads, dim), (_, page, kv_heads, _) = queries.shape, keys.shape
    group = heads // kv_heads
    # `tl.dot` takes powers of two, from 16.
    group_block, dim_block = (max(16, triton.next_power_of_2(size)) for size in (group, dim))
    with torch.cuda.device_of(queries):
        _attend[(count, kv_heads)](
            queries, keys, values, output, table, slots, positions, table.shape[1], scale, window,
            kv_heads, group, dim, page, group_block, dim_block,
        )  # fmt: skip
    return output
