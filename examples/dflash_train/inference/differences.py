"""Telling a near-tie from a fault, where two ways of decoding gave different tokens.

A pass over a block rounds differently from a pass over one token, so two tokens that are nearly level may
change places. The referee is a third pass of the target, over the whole sequence and with no cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash_train.errors import UserError
from dflash_train.inference.sampling import NOT_FINITE

# Rounding may move a logit by this many steps of its precision, taken at the size of the largest logit.
_ROUNDING_STEPS = 4
# In float32 it is the order of long sums that matters, and not the last step.
_LEAST_RELATIVE_ERROR = 1e-5


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first token at which a prompt's two answers differ."""

    #: Both count from 0; the position counts new tokens.
    prompt: int
    position: int
    plain_token: int
    speculative_token: int
    #: How far apart the target puts the two tokens' logits, and how much of that rounding could explain.
    logit_gap: float
    tolerance: float
    #: Whether both tokens are within the tolerance of the target's best. If not, decoding is at fault.
    near_tie: bool


@torch.no_grad()
def _logits(target: Any, ids: Sequence[int], last: int) -> tuple[Tensor, Tensor]:
    """The logits [last, V] after each of the `last` tokens, and the tolerance [last] at each."""
    inputs = torch.tensor([ids], device=target.device)
    logits = target(inputs, use_cache=False, logits_to_keep=last).logits[0, -last:].float()
    if not logits.amax(-1).isfinite().all():
        raise UserError(NOT_FINITE)
    error = max(_ROUNDING_STEPS * torch.finfo(target.dtype).eps, _LEAST_RELATIVE_ERROR)
    return logits, error * logits.nan_to_num(neginf=0).abs().amax(-1)


def require_finite(target: Any, ids: Sequence[int]) -> None:
    """A target that gives NaN decodes token 0 for ever, and every way of decoding agrees on it."""
    _logits(target, ids, 1)


def first_difference(
    target: Any, index: int, prompt: Sequence[int], plain: Sequence[int], speculative: Sequence[int]
) -> Difference | None:
    for position, tokens in enumerate(zip(plain, speculative, strict=False)):
        if tokens[0] != tokens[1]:
            (logits,), (tolerance,) = _logits(target, [*prompt, *plain[:position]], 1)
            both = logits[list(tokens)]
            return Difference(
                prompt=index,
                position=position,
                plain_token=tokens[0],
                speculative_token=tokens[1],
                logit_gap=float(both.max() - both.min()),
                tolerance=float(tolerance),
                near_tie=bool(logits.max() - both.min() <= tolerance),
            )
    return None


def is_greedy(target: Any, prompt: Sequence[int], answer: Sequence[int]) -> bool:
    """Whether each token of `answer` is the target's best, or nearly level with it."""
    logits, tolerance = _logits(target, [*prompt, *answer[:-1]], len(answer))
    return bool((logits.amax(-1) - logits[range(len(answer)), list(answer)] <= tolerance).all())
