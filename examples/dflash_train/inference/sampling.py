"""Sampling with random numbers that the caller brings, so that no generator is shared."""

from collections.abc import Sequence

import torch
from torch import Tensor

NOT_FINITE = "the target gives logits that are not finite; check its weights, or try --dtype float32"


def sample(logits: Tensor, temperatures: Tensor, draws: Tensor, top_ps: Sequence[float] = ()) -> Tensor:
    """For each row of `logits` [n, V], the token at which its cumulative probability passes the draw [n].

    A row keeps only its likeliest tokens, as many as it takes to reach its entry of `top_ps`.
    """
    scaled = (logits - logits.amax(-1, keepdim=True)).float() / temperatures.to(logits.device)[:, None]
    weights = scaled.exp_()
    if min(top_ps, default=1) < 1:
        ordered, order = weights.sort(descending=True, stable=True)
        sums, shares = ordered.cumsum(-1), weights.new_tensor(top_ps)[:, None]
        beyond = (sums - ordered >= shares * sums[:, -1:]) & (shares < 1)
        weights.scatter_(1, order, ordered.masked_fill_(beyond, 0))
    cumulative = weights.cumsum(-1)
    thresholds = draws.to(logits.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds, right=True)[:, 0].clamp(max=logits.shape[-1] - 1)
