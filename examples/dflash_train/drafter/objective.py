"""The loss: cross-entropy through the target's frozen head, weighted by slot, a chunk of logits at a time.

The head has no gradient of its own, so each chunk's gradient with respect to the hidden states can be taken
while its logits are at hand. That makes two products with the head, where recomputing the logits in the
backward pass would make three, and no chunk's logits outlive it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_train.drafter import fp8

Head = Tensor | fp8.Head
Score = Callable[..., tuple[Tensor, Tensor, Tensor]]
GROUP = 128


class Totals(NamedTuple):
    """Sums, not means, so that rows, threads and processes add up before the one division."""

    weighted_loss: float
    weight: float
    correct_slots: float
    counted_slots: float
    accepted_tokens: float
    blocks: float
    #: Entry k - 1 counts the blocks whose first k slots are right. A tensor has these after the other fields.
    accepted_up_to: tuple[float, ...]

    @staticmethod
    def size(block_size: int) -> int:
        return len(Totals._fields) - 1 + block_size - 1

    @classmethod
    def of(cls, values: Sequence[float]) -> "Totals":
        scalars = len(cls._fields) - 1
        return cls._make([*values[:scalars], tuple(values[scalars:])])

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


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """The `count` likeliest tokens [N, count] of `logits` [N, V], which are read only once.

    Those tokens lie in the `count` groups with the highest peaks, so that only these need be sorted.
    """
    width = math.gcd(logits.shape[1], GROUP)
    groups = logits.unflatten(1, (-1, width))
    best = groups.amax(-1).topk(min(count, groups.shape[1])).indices
    places = groups.gather(1, best[:, :, None].expand(-1, -1, width)).flatten(1).topk(count).indices
    tokens: Tensor = best.gather(1, places // width) * width + places % width
    return tokens


def logits_of(hidden: Tensor, head: Head) -> Tensor:
    return head.logits(hidden) if isinstance(head, fp8.Head) else hidden @ head.T


def score_chunk(
    hidden: Tensor, head: Head, labels: Tensor, weights: Tensor, top_k: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """For N slots: cross-entropy [N], the most likely token [N], and d(weighted loss)/d(logits) [N, V].

    With `top_k`, that many of the likeliest tokens [N, K] take the place of the one.
    """
    logits = logits_of(hidden, head).float()
    peak, likeliest = logits.max(dim=-1, keepdim=True)
    log_total = peak + (logits - peak).exp().sum(dim=-1, keepdim=True).log()
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    losses = (log_total - logits.gather(1, labels[:, None]))[:, 0]
    gradient = ((logits - log_total).exp() - is_label.float()) * weights[:, None]
    return losses, top_tokens(logits, top_k) if top_k else likeliest[:, 0], gradient.to(head.dtype)


def dpace_weights(losses: Tensor, counted: Tensor, alpha: float) -> Tensor:
    """D-PACE (arXiv 2605.18810), for blocks [A, B-1]: the expected accepted tokens that need each slot."""
    survival = torch.where(counted, alpha + (1 - alpha) * (-losses).exp(), 1).cumprod(1) * counted
    return survival.flip(1).cumsum(1).flip(1) * counted


@torch.no_grad()
def score_states(
    states: Tensor,
    head: Head,
    labels: Tensor,
    weights: Tensor,
    *,
    chunk: int,
    with_gradient: bool,
    score: Score = score_chunk,
) -> tuple[Tensor, Tensor, Tensor]:
    """`score` for any number of `states` [N, H], with the gradient taken on to the states if it is wanted."""
    gradients = torch.empty_like(states)
    losses, likeliest = [], []
    for start in range(0, len(states), chunk):
        # Detached, a slice is a tensor in its own right to the compiler and not a view of a changing base.
        part, part_labels, part_weights = (
            tensor[start : start + chunk].detach() for tensor in (states, labels, weights)
        )
        out = gradients[start : start + chunk]
        # A light slot's gradient would vanish in FP8, so there the weights come after the product.
        early = torch.full_like(part_weights, fp8.GAIN) if isinstance(head, fp8.Head) else part_weights
        part_losses, part_likeliest, logit_gradient = score(part, head, part_labels, early)
        if with_gradient and isinstance(head, fp8.Head):
            torch.mul(head.to_states(logit_gradient, out.dtype), part_weights[:, None], out=out)
        elif with_gradient and isinstance(head, Tensor):
            torch.mm(logit_gradient, head, out=out)
        del logit_gradient
        losses.append(part_losses)
        likeliest.append(part_likeliest)
    return torch.cat(losses), torch.cat(likeliest), gradients


@torch.no_grad()
def block_loss(
    hidden: Tensor,
    head: Head,
    labels: Tensor,
    weights: Tensor,
    *,
    chunk: int,
    with_gradient: bool,
    score: Score = score_chunk,
    dpace_alpha: float | None = None,
    select: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
    teacher_gradients: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fields of `Totals` as a tensor, and the gradient of the weighted sum with respect to `hidden`.

    `hidden` is [A*B, H]; `labels` and `weights` are [A, B-1], since slot 0 predicts nothing. The totals
    always go by `weights` and the labels, so that every recipe reports the same loss.

    Args:
        dpace_alpha: Weigh the counted slots by D-PACE.
        select: `Selector.score` of the slots' states and candidates, which `score` must then give. Its loss
            is added, under the same weights, and its own parameters get their gradients here.
        teacher_gradients: For each slot, the gradient [H] that the target's own last state gets from the same
            label. That is (p - label) @ head, so taking it off (q - label) @ head leaves distillation's.
    """
    states, counted = hidden.unflatten(0, (len(labels), -1))[:, 1:].flatten(0, 1), weights > 0
    # A slot's gradient is linear in its weight, so a weight that needs the whole block can be applied after.
    is_late = dpace_alpha is not None or teacher_gradients is not None
    early = counted.float() if is_late else weights
    losses, chosen, gradients = score_states(
        states, head, labels.flatten(), early.flatten(), chunk=chunk, with_gradient=with_gradient, score=score
    )
    losses = losses.view_as(weights)
    trained = (weights if dpace_alpha is None else dpace_weights(losses, counted, dpace_alpha)).flatten()
    if teacher_gradients is not None:
        gradients -= teacher_gradients
    if is_late:
        gradients *= trained[:, None]
    if select is not None:
        with torch.enable_grad():
            selector_losses, chosen = select(leaf := states.detach().requires_grad_(), chosen)
        if with_gradient:
            selector_losses.backward(trained)
            gradients += leaf.grad

    correct = (chosen.view_as(labels) == labels) & counted
    accepted = correct.cumprod(dim=1)
    summands = (losses * weights, weights, correct, counted, accepted, counted[:, 0])
    scalars = torch.stack([summand.sum(dtype=torch.float32) for summand in summands])
    totals = torch.cat([scalars, accepted.sum(dim=0, dtype=torch.float32)])
    if not with_gradient:
        return totals, None
    return totals, F.pad(gradients.view(len(labels), -1, hidden.shape[1]), (0, 0, 1, 0)).flatten(0, 1)
