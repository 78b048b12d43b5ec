"""`objective.score_chunk` for a GPU: one Triton kernel that turns the logits into their gradient in place.

Inductor's kernel reads the logits three times and writes the gradient beside them; this one reads them
twice and needs half the memory. Import this module only where Triton is installed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dflash_train.drafter.objective import Head, logits_of, top_tokens

_BLOCK, _WARPS = 2048, 4


@triton.jit
def _cross_entropy(  # type: ignore[no-untyped-def]
    logits, labels, weights, losses, likeliest, gradients, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    slot = tl.program_id(0).to(tl.int64)
    row = logits + slot * VOCAB
    label, weight = tl.load(labels + slot).to(tl.int32), tl.load(weights + slot)
    label_logit = tl.load(row + label).to(tl.float32)

    peak, total = float("-inf"), 0.0
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        values = tl.load(row + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak))
        peak = new_peak
    log_total = peak + tl.log(total)
    tl.store(losses + slot, log_total - label_logit)
    tl.debug_barrier()  # No thread may overwrite the label's logit before it has been read.

    first_peak = tl.full([BLOCK], VOCAB, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        values = tl.load(row + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)
        first_peak = tl.minimum(first_peak, tl.where(values == peak, tokens, VOCAB))
        gradient = (tl.exp(values - log_total) - tl.where(tokens == label, 1.0, 0.0)) * weight
        tl.store(gradients + slot * VOCAB + tokens, gradient, tokens < VOCAB)
    tl.store(likeliest + slot, tl.min(first_peak))


@triton.jit
def _peaks(logits, peaks, groups, WIDTH: tl.constexpr, COUNT: tl.constexpr):  # type: ignore[no-untyped-def]
    group = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)
    values = tl.load(logits + group[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], group[:, None] < groups)
    tl.store(peaks + group, tl.max(values, 1), group < groups)


def _peaks_of(groups: Tensor) -> Tensor:
    """As `amax(-1)`, which over so short an axis reaches a quarter of the memory's speed."""
    peaks, width = groups.new_empty(groups.shape[:2]), groups.shape[2]
    count = 2 * _BLOCK // width
    with torch.cuda.device_of(groups):
        _peaks[(triton.cdiv(peaks.numel(), count),)](groups, peaks, peaks.numel(), width, count)
    return peaks


def score_chunk(
    hidden: Tensor, head: Head, labels: Tensor, weights: Tensor, top_k: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    logits = logits_of(hidden, head)
    candidates = top_tokens(logits, top_k, _peaks_of) if top_k else None  # before the logits are overwritten
    losses, likeliest = torch.empty_like(weights), torch.empty_like(labels)
    gradients = logits if head.dtype == logits.dtype else torch.empty_like(logits, dtype=head.dtype)
    with torch.cuda.device_of(logits):
        _cross_entropy[(len(logits),)](
            logits, labels, weights, losses, likeliest, gradients, logits.shape[1], _BLOCK, num_warps=_WARPS
        )
    return losses, likeliest if candidates is None else candidates, gradients
