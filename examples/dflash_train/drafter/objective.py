"""The loss: cross-entropy through the target's frozen head, weighted by slot, a chunk of logits at a time.

The head has no gradient of its own, so each chunk's gradient with respect to the hidden states can be taken
while its logits are at hand. That makes two products with the head, where recomputing the logits in the
backward pass would make three, and no chunk's logits outlive it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Totals(NamedTuple):
    """Sums, not means, so that rows, threads and processes add up before the one division."""

    weighted_loss: float
    weight: float
    correct_slots: float
    counted_slots: float
    accepted_tokens: float
    blocks: float

    @property
    def loss(self) -> float:
        return self.weighted_loss / self.weight

    @property
    def accuracy(self) -> float:
        return self.correct_slots / self.counted_slots

    @property
    def acceptance(self) -> float:
        """One plus the leading run of correct slots, over random anchors: a proxy for acceptance length."""
        return 1 + self.accepted_tokens / self.blocks


def score_chunk(
    hidden: Tensor, head: Tensor, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For N slots: cross-entropy [N], the most likely token [N], and d(weighted loss)/d(logits) [N, V]."""
    logits = (hidden @ head.T).float()
    peak, likeliest = logits.max(dim=-1, keepdim=True)
    log_total = peak + (logits - peak).exp().sum(dim=-1, keepdim=True).log()
    is_label = torch.arange(len(head), device=head.device) == labels[:, None]
    losses = (log_total - logits.gather(1, labels[:, None]))[:, 0]
    gradient = ((logits - log_total).exp() - is_label.float()) * weights[:, None]
    return losses, likeliest[:, 0], gradient.to(hidden.dtype)


@torch.no_grad()
def block_loss(
    hidden: Tensor,
    head: Tensor,
    labels: Tensor,
    weights: Tensor,
    *,
    chunk: int,
    with_gradient: bool,
    score: Callable[..., tuple[Tensor, Tensor, Tensor]] = score_chunk,
) -> tuple[Tensor, Tensor | None]:
    """The fields of `Totals` as a tensor, and the gradient of the weighted sum with respect to `hidden`.

    `hidden` is [A*B, H]; `labels` and `weights` are [A, B-1], since slot 0 predicts nothing.
    """
    blocks = hidden.unflatten(0, (len(labels), -1))
    states = blocks[:, 1:].flatten(0, 1)
    slot_gradients = torch.empty_like(states)
    losses, likeliest = [], []
    for start in range(0, len(states), chunk):
        # Detached, a slice is a tensor in its own right to the compiler and not a view of a changing base.
        part, part_labels, part_weights = (
            tensor[start : start + chunk].detach() for tensor in (states, labels.flatten(), weights.flatten())
        )
        part_losses, part_likeliest, logit_gradient = score(part, head, part_labels, part_weights)
        if with_gradient:
            torch.mm(logit_gradient, head, out=slot_gradients[start : start + chunk])
        del logit_gradient
        losses.append(part_losses)
        likeliest.append(part_likeliest)

    counted = weights > 0
    correct = (torch.cat(likeliest).view_as(labels) == labels) & counted
    summands = (
        torch.cat(losses) * weights.flatten(),
        weights,
        correct,
        counted,
        correct.cumprod(dim=1),
        counted[:, 0],
    )
    totals = torch.stack([summand.sum(dtype=torch.float32) for summand in summands])
    if not with_gradient:
        return totals, None
    gradient = torch.nn.functional.pad(slot_gradients.view(len(labels), -1, hidden.shape[1]), (0, 0, 1, 0))
    return totals, gradient.flatten(0, 1)
