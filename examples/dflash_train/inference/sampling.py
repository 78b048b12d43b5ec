"""Sampling with random numbers that the caller brings, so that no generator is shared."""

import torch
from torch import Tensor


def sample(logits: Tensor, temperatures: Tensor, draws: Tensor) -> Tensor:
    """For each row of `logits` [n, V], the token at which its cumulative probability passes the draw [n]."""
    scaled = (logits - logits.amax(-1, keepdim=True)).float() / temperatures.to(logits.device)[:, None]
    cumulative = scaled.exp_().cumsum(-1)
    thresholds = draws.to(logits.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds, right=True)[:, 0].clamp(max=logits.shape[-1] - 1)
