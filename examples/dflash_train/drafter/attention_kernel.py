"""Attention in Triton, for queries that each see two ranges of keys. Import it only where Triton is.

flex_attention rounds those ranges out to a grid of 128 by 128. Here a tile's keys begin where its ranges do,
and its *rows* are the heads that share a key-value head, query after query. So a tile holds few queries, with
ranges nearly alike, and little is computed only to be masked. No sum is atomic, so results repeat exactly.

Queries are [Q, HEADS * GROUP, D], keys and values [K, HEADS, D], and `bounds` are the fields of `Bounds`.
"""
# mypy: disable-error-code="no-untyped-def"

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_train.drafter.attention_tiles import BACKWARD_TILES

# A program keeps a TILE of rows or of keys, and walks the others by _STEP.
_STEP, _FORWARD_TILE = tl.constexpr(64), 64
# Nearly every row sees the first keys. One program for all those rows would keep the GPU waiting.
_PARTS, _SHORTEST_PART = tl.constexpr(2), tl.constexpr(16)
_FAR, _LOG2_E = tl.constexpr(2**30), tl.constexpr(math.log2(math.e))


@triton.jit
def _places(index, head, HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr):
    """Where one key-value head's rows lie, or with a GROUP of 1, its keys."""
    return (((index // GROUP * HEADS + head) * GROUP + index % GROUP) * D)[:, None] + tl.arange(0, D)[None, :]


@triton.jit
def _ranges(bounds, query, queries):
    inside = query < queries
    start, stop = tl.load(bounds[0] + query, inside, 0), tl.load(bounds[1] + query, inside, 0)
    return start, stop, tl.load(bounds[2] + query, inside, 0), tl.load(bounds[3] + query, inside, 0)


@triton.jit
def _within(key, start, stop):
    return (start <= key) & (key < stop)


@triton.jit
def _extent(start, stop, counts):
    """From the least `start` to the greatest `stop` among those that count."""
    return tl.min(tl.where(counts, start, _FAR)), tl.max(tl.where(counts, stop, 0))


@triton.jit
def _walk_keys(
    q, keys, values, bounds, query, head, queries, length, scale, gradient, log_total, delta,
    HEADS: tl.constexpr,
):  # fmt: skip
    """For a tile of rows `q`, unscaled: their output or, given its `gradient`, their own gradient."""
    start, stop, own_start, own_stop = _ranges(bounds, query, queries)
    first, last = _extent(start, stop, start < stop)
    own_first, own_last = _extent(own_start, own_stop, own_start < own_stop)
    steps = tl.cdiv(tl.maximum(last - first, 0), _STEP)
    common_start, common_stop = tl.max(start), tl.min(stop)
    result = tl.zeros(q.shape, tl.float32)
    peak, total = tl.full(query.shape, -1e30, tl.float32), tl.zeros(query.shape, tl.float32)
    for step in range(steps + tl.cdiv(tl.maximum(own_last - own_first, 0), _STEP)):
        is_own = step >= steps
        at = tl.where(is_own, own_first + (step - steps) * _STEP, first + step * _STEP)
        key = at + tl.arange(0, _STEP)
        places, inside = _places(key, head, HEADS, 1, q.shape[1]), key[:, None] < length
        k, v = tl.load(keys + places, inside, 0.0), tl.load(values + places, inside, 0.0)
        scores = tl.dot(q, k.T)
        if is_own | (at < common_start) | (at + _STEP > common_stop):
            low, high = tl.where(is_own, own_start, start), tl.where(is_own, own_stop, stop)
            scores = tl.where(_within(key[None, :], low[:, None], high[:, None]), scores, float("-inf"))
        if gradient is None:
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            shares, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            result = tl.dot(shares.to(v.dtype), v, result * decay[:, None])
            peak, total = new_peak, total * decay + tl.sum(shares, 1)
        else:
            shares = tl.exp2(scores * scale - log_total[:, None])
            result = tl.dot((shares * (tl.dot(gradient, v.T) - delta[:, None])).to(k.dtype), k, result)
    return result, peak, total


@triton.jit
def _walk_rows(
    k, v, key, all_q, gradients, log_totals, deltas, bounds, readers, part, head, queries, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """The gradients of a tile of keys, unscaled, and of its values, from one `part` of its `readers`."""
    first, last = tl.load(readers) * GROUP // _STEP, tl.cdiv(tl.load(readers + 1) * GROUP, _STEP)
    full_start, full_stop = tl.load(readers + 2) * GROUP, tl.load(readers + 3) * GROUP
    steps = tl.maximum(tl.cdiv(last - first, _PARTS), _SHORTEST_PART)
    of_k, of_v = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for step in range(first + part * steps, tl.minimum(first + (part + 1) * steps, last)):
        row = step * _STEP + tl.arange(0, _STEP)
        places, inside = _places(row, head, HEADS, GROUP, k.shape[1]), row < queries * GROUP
        q = tl.load(all_q + places, inside[:, None], 0.0)
        gradient = tl.load(gradients + places, inside[:, None], 0.0)
        log_total, delta = tl.load(log_totals + row, inside, 0.0), tl.load(deltas + row, inside, 0.0)
        shares = tl.exp2(tl.dot(k, q.T) * scale - log_total[None, :])
        if (step * _STEP < full_start) | ((step + 1) * _STEP > full_stop):
            start, stop, own_start, own_stop = _ranges(bounds, row[None, :] // GROUP, queries)
            sees = _within(key[:, None], start, stop) | _within(key[:, None], own_start, own_stop)
            shares = tl.where(sees, shares, 0.0)
        of_v = tl.dot(shares.to(v.dtype), gradient, of_v)
        of_k = tl.dot((shares * (tl.dot(v, gradient.T) - delta[None, :])).to(k.dtype), q, of_k)
    return of_k, of_v


@triton.jit
def _forward(
    all_q, keys, values, bounds, outputs, log_totals, queries, length, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    head, rows = tl.program_id(0) % HEADS, queries * GROUP
    row = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS * TILE + tl.arange(0, TILE)  # longest first
    places, inside = _places(row, head, HEADS, GROUP, D), row < rows
    q = tl.load(all_q + places, inside[:, None], 0.0)
    result, peak, total = _walk_keys(
        q, keys, values, bounds, row // GROUP, head, queries, length, scale * _LOG2_E, None, None, None, HEADS
    )
    tl.store(outputs + places, result / total[:, None], inside[:, None])
    tl.store(log_totals + head * rows + row, peak + tl.log2(total), inside)


@triton.jit
def _find_readers(bounds, readers, queries, TILE: tl.constexpr):
    """For a tile of keys: the span of the queries that see some of it, and a run of them that sees it all."""
    at = tl.program_id(0) * TILE
    first, last, full_start, full_stop, full = queries, 0, queries, 0, 0
    for base in range(0, queries, 4096):
        query = base + tl.arange(0, 4096)
        start, stop, own_start, own_stop = _ranges(bounds, query, queries)
        sees_some = tl.maximum(start, at) < tl.minimum(stop, at + TILE)
        sees_some |= tl.maximum(own_start, at) < tl.minimum(own_stop, at + TILE)
        low, high = _extent(query, query + 1, sees_some)
        first, last = tl.minimum(first, low), tl.maximum(last, high)
        sees_all = (start <= at) & (at + TILE <= stop)
        low, high = _extent(query, query + 1, sees_all)
        full_start, full_stop = tl.minimum(full_start, low), tl.maximum(full_stop, high)
        full += tl.sum(sees_all.to(tl.int32))
    readers += 4 * tl.program_id(0)
    tl.store(readers, first)
    tl.store(readers + 1, last)
    tl.store(readers + 2, full_start)
    tl.store(readers + 3, tl.where(full == full_stop - full_start, full_stop, 0))


@triton.jit
def _backward(
    all_q, keys, values, bounds, gradients, log_totals, deltas, readers, of_q, of_keys, of_values,
    queries, length, scale, HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """The first programs take the keys, which are the long jobs, and those for the rows fill the gaps."""
    head, job, rows = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS, queries * GROUP
    log_totals, deltas = log_totals + head * rows, deltas + head * rows
    if job < tl.cdiv(length, TILE) * _PARTS:
        tile, part = job // _PARTS, job % _PARTS
        key = tile * TILE + tl.arange(0, TILE)
        places, inside = _places(key, head, HEADS, 1, D), key[:, None] < length
        k, v = tl.load(keys + places, inside, 0.0), tl.load(values + places, inside, 0.0)
        of_k, of_v = _walk_rows(
            k, v, key, all_q, gradients, log_totals, deltas, bounds, readers + 4 * tile, part, head, queries,
            scale * _LOG2_E, HEADS, GROUP,
        )  # fmt: skip
        places += part * length * HEADS * D
        tl.store(of_keys + places, of_k * scale, inside)
        tl.store(of_values + places, of_v, inside)
    else:
        row = (tl.num_programs(0) // HEADS - 1 - job) * TILE + tl.arange(0, TILE)
        places, inside = _places(row, head, HEADS, GROUP, D), row[:, None] < rows
        q, gradient = tl.load(all_q + places, inside, 0.0), tl.load(gradients + places, inside, 0.0)
        log_total, delta = tl.load(log_totals + row, row < rows, 0.0), tl.load(deltas + row, row < rows, 0.0)
        result, _, _ = _walk_keys(
            q, keys, values, bounds, row // GROUP, head, queries, length, scale * _LOG2_E,
            gradient, log_total, delta, HEADS,
        )  # fmt: skip
        tl.store(of_q + places, result * scale, inside)


def _sizes(q: Tensor, k: Tensor, tile: int) -> dict[str, int]:
    heads, size = k.shape[1:]
    return {"HEADS": heads, "GROUP": q.shape[1] // heads, "D": size, "TILE": tile, "num_warps": tile // 16}


@torch.library.custom_op("dflash_train::attend", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor, bounds: list[Tensor], scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 logarithm of each row's sum: [HEADS, Q, GROUP]."""
    inputs = *map(Tensor.contiguous, (q, k, v)), tuple(map(Tensor.contiguous, bounds))
    results, sizes = _room(q, k), _sizes(q, k, _FORWARD_TILE)
    jobs = triton.cdiv(len(q) * sizes["GROUP"], _FORWARD_TILE)
    with torch.cuda.device_of(q):
        _forward[(jobs * sizes["HEADS"],)](*inputs, *results, len(q), len(k), scale, **sizes)
    return results


def _room(q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    rows = k.shape[1], q.shape[0], q.shape[1] // k.shape[1]
    return q.new_empty(q.shape), q.new_empty(rows, dtype=torch.float32)


@torch.library.custom_op("dflash_train::attend_backward", mutates_args=())
def _gradients(
    q: Tensor, k: Tensor, v: Tensor, bounds: list[Tensor], by_row: list[Tensor], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    # Triton's interpreter runs on a CPU, and takes any tiles.
    tile, stages = BACKWARD_TILES[
        torch.cuda.get_device_capability(q.device)[0] if q.is_cuda else 9, q.shape[2]
    ]
    ranges = tuple(map(Tensor.contiguous, bounds))
    inputs = *map(Tensor.contiguous, (q, k, v)), ranges, *map(Tensor.contiguous, by_row)
    results, sizes = _gradient_room(q, k), _sizes(q, k, tile) | {"num_stages": stages}
    readers = bounds[0].new_empty(triton.cdiv(len(k), tile), 4)
    jobs = len(readers) * _PARTS.value + triton.cdiv(len(q) * sizes["GROUP"], tile)
    with torch.cuda.device_of(q):
        _find_readers[(len(readers),)](ranges, readers, len(q), tile, num_warps=8)
        _backward[(jobs * sizes["HEADS"],)](*inputs, readers, *results, len(q), len(k), scale, **sizes)
    return results


def _gradient_room(q: Tensor, k: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(_PARTS.value, *k.shape), k.new_empty(_PARTS.value, *k.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *heads, bounds, ctx.scale = inputs
    ctx.save_for_backward(*heads, *output, *bounds)


def _differentiate(ctx: Any, gradient: Tensor, unused: Tensor) -> tuple[Any, ...]:
    q, k, v, output, log_totals, *bounds = ctx.saved_tensors
    deltas = (gradient.float() * output).sum(-1).unflatten(1, (k.shape[1], -1)).transpose(0, 1).contiguous()
    of_q, of_k, of_v = _gradients(q, k, v, bounds, [gradient, log_totals, deltas], ctx.scale)
    return of_q, of_k.sum(0), of_v.sum(0), [None] * len(bounds), None


attend.register_fake(_room)
_gradients.register_fake(_gradient_room)
attend.register_autograd(_differentiate, setup_context=_save)
