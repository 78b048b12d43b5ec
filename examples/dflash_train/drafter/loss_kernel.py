"""`objective.score_chunk` for a GPU: one Triton kernel that turns the logits into their gradient in place.

Inductor's kernel reads the logits three times and writes the gradient beside them. This one reads them twice,
finds the likeliest tokens on the way, and needs half the memory. Import this only where Triton is installed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_train.drafter.objective import GROUP, Head, logits_of, top_tokens

_BLOCK, _WARPS = 2048, 4
#: The kernel holds a group of logits in registers for each candidate.
_MOST_CANDIDATES = 32


@triton.jit
def _tokens_of(groups, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    return groups[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _highest(values, names, COUNT: tl.constexpr, ROOM: tl.constexpr, NONE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The `names` of the COUNT highest `values`, and then NONE. Of equal values the lowest name is first."""
    chosen = tl.full([ROOM], NONE, tl.int32)
    for rank in range(COUNT):
        name = tl.min(tl.where(values == tl.max(values), names, NONE))
        chosen = tl.where(tl.arange(0, ROOM) == rank, name, chosen)
        values, names = tl.where(names == name, float("-inf"), values), tl.where(names == name, NONE, names)
    return chosen


@triton.jit
def _cross_entropy(  # type: ignore[no-untyped-def]
    logits,
    labels,
    weights,
    scratch,
    losses,
    likeliest,
    gradients,
    VOCAB: tl.constexpr,
    TOP: tl.constexpr,
    TOP_ROOM: tl.constexpr,
    GROUP_ROOM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One slot. A ROOM is a count rounded up to a power of two."""
    slot = tl.program_id(0).to(tl.int64)
    row, peaks_at = logits + slot * VOCAB, scratch + slot * 2 * GROUP_ROOM
    label, weight = tl.load(labels + slot).to(tl.int32), tl.load(weights + slot)
    label_logit = tl.load(row + label).to(tl.float32)

    # Each group of tokens is summed apart, so that no warp waits for another.
    for start in range(0, VOCAB, BLOCK):
        groups = start // WIDTH + tl.arange(0, BLOCK // WIDTH)
        grouped = _tokens_of(groups, WIDTH)
        part = tl.load(row + grouped, grouped < VOCAB, float("-inf")).to(tl.float32)
        part_peaks = tl.max(part, 1)
        part_sums = tl.sum(tl.exp(part - part_peaks[:, None]), 1)
        tl.store(peaks_at + groups, part_peaks, groups * WIDTH < VOCAB)
        tl.store(peaks_at + GROUP_ROOM + groups, part_sums, groups * WIDTH < VOCAB)
    tl.debug_barrier()

    every = tl.arange(0, GROUP_ROOM)
    peaks = tl.load(peaks_at + every, every * WIDTH < VOCAB, float("-inf"))
    sums = tl.load(peaks_at + GROUP_ROOM + every, every * WIDTH < VOCAB, 0.0)
    peak = tl.max(peaks)
    log_total = peak + tl.log(tl.sum(sums * tl.exp(peaks - peak)))
    tl.store(losses + slot, log_total - label_logit)

    # As in `objective.top_tokens`. Logits that are not numbers name no token, and get the last.
    near = _tokens_of(_highest(peaks, every, TOP, TOP_ROOM, GROUP_ROOM), WIDTH)
    near_logits = tl.load(row + near, near < VOCAB, float("-inf")).to(tl.float32)
    best, ranks = _highest(near_logits, near, TOP, TOP_ROOM, VOCAB), tl.arange(0, TOP_ROOM)
    tl.store(likeliest + slot * TOP + ranks, tl.minimum(best, VOCAB - 1), ranks < TOP)
    tl.debug_barrier()  # No thread may overwrite a logit that another has yet to read.

    blocks: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    for done in range(blocks):  # Backwards, since the cache is likeliest to hold what was read last.
        tokens = (blocks - 1 - done) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(row + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
        gradient = (tl.exp(values - log_total) - tl.where(tokens == label, 1.0, 0.0)) * weight
        tl.store(gradients + slot * VOCAB + tokens, gradient, tokens < VOCAB)


def score_chunk(
    hidden: Tensor, head: Head, labels: Tensor, weights: Tensor, top_k: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    logits = logits_of(hidden, head)
    many = top_tokens(logits, top_k) if top_k > _MOST_CANDIDATES else None  # before they are overwritten
    top = top_k if 0 < top_k <= _MOST_CANDIDATES else 1
    slots, vocabulary = logits.shape
    rooms = triton.next_power_of_2(top), triton.next_power_of_2(triton.cdiv(vocabulary, GROUP))
    scratch = logits.new_empty(slots, 2, rooms[1], dtype=torch.float32)
    losses, likeliest = torch.empty_like(weights), labels.new_empty(slots, top)
    gradients = logits if head.dtype == logits.dtype else torch.empty_like(logits, dtype=head.dtype)
    tensors = logits, labels, weights, scratch, losses, likeliest, gradients
    with torch.cuda.device_of(logits):
        _cross_entropy[(slots,)](*tensors, vocabulary, top, *rooms, GROUP, _BLOCK, num_warps=_WARPS)
    if many is not None:
        return losses, many, gradients
    return losses, likeliest if top_k else likeliest[:, 0], gradients
