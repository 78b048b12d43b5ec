"""What DFlash 2 adds to a drafter: convolutions along each block, and a selector among a slot's candidates.

DFlash guesses every slot apart from the others. The selector lets a slot's choice depend on the token before
it, at the price of a few table look-ups and not of another pass. Shapes are as in `model`, with J taps,
G groups of g channels, K candidates and rank R.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_train.drafter.config import DFlash2, DrafterConfig


def unset_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


class Convolution(nn.Module):
    """Mixes each slot with those just before it in its block, going into a sublayer and coming out."""

    def __init__(self, config: DrafterConfig, sizes: DFlash2) -> None:
        super().__init__()
        self.block_size, self.groups = config.block_size, config.hidden_size // sizes.conv_group_size
        self.base_kernel = unset_parameter(2, sizes.conv_kernel_size, config.hidden_size)
        self.kernel_projection = unset_parameter(2 * sizes.conv_kernel_size * self.groups, config.hidden_size)

    def around(self, sublayer: Callable[[Tensor], Tensor], normed: Tensor) -> Tensor:
        """`sublayer` of `normed` [Q, H], between two convolutions whose kernels both depend on `normed`."""
        changes = F.linear(normed, self.kernel_projection).unflatten(1, (2, -1, self.groups))
        mixed = self._convolve(normed, self.base_kernel[0], changes[:, 0])
        return self._convolve(sublayer(mixed), self.base_kernel[1], changes[:, 1])

    def _convolve(self, states: Tensor, base: Tensor, changes: Tensor) -> Tensor:
        """`states` [Q, H] under the kernel `base` [J, H], to which each slot adds its `changes` [J, G]."""
        states, base = (tensor.unflatten(1, (self.groups, -1)) for tensor in (states, base))
        slots = torch.arange(len(states), device=states.device)[:, None, None] % self.block_size
        mixed = (base[0] + changes[:, 0, :, None]) * states
        for back in range(1, len(base)):
            earlier = torch.where(slots >= back, states.roll(back, 0), 0)
            mixed = mixed + (base[back] + changes[:, back, :, None]) * earlier
        return mixed.flatten(1)


class Selector(nn.Module):
    """Corrects the logits of a slot's K likeliest tokens, given the token before them."""

    def __init__(self, config: DrafterConfig, sizes: DFlash2) -> None:
        super().__init__()
        self.top_k = sizes.selector_top_k
        self.hidden_projection = unset_parameter(sizes.selector_rank, config.hidden_size)
        self.predecessor_codebook = unset_parameter(config.vocab_size, sizes.selector_rank)
        self.successor_codebook = unset_parameter(config.vocab_size, sizes.selector_rank)

    def corrections(self, hidden: Tensor, predecessors: Tensor, candidates: Tensor) -> Tensor:
        """For N slots: [N, P, K], for each of their `predecessors` [N, P] and `candidates` [N, K]."""
        gate = F.linear(hidden, self.hidden_projection)[:, None]
        before = F.embedding(predecessors, self.predecessor_codebook) * gate
        return _dots(before[:, :, None], F.embedding(candidates, self.successor_codebook)[:, None])

    def score(
        self, hidden: Tensor, head: Tensor, predecessors: Tensor, candidates: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For N slots and their true `predecessors` [N]: the cross-entropy [N], and the token chosen [N].

        A slot whose label is no candidate has no loss.
        """
        # The K logits are computed again from K rows of the head, so that they have a gradient.
        scores = _dots(hidden[:, None], F.embedding(candidates, head))
        scores = scores + self.corrections(hidden, predecessors[:, None], candidates)[:, 0]
        losses = -torch.where(candidates == labels[:, None], scores.log_softmax(-1), 0).sum(-1)
        return losses, candidates.gather(1, scores.argmax(-1, keepdim=True))[:, 0]

    def walk(
        self, hidden: Tensor, logits: Tensor, anchor: Tensor, choose: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Draft N slots in turn, each after the token chosen for the one before, the first after `anchor`.

        `choose` turns scores [N, P, K] into places [N, P]. Returns the tokens [N], and the scores [N, V] that
        each was chosen by, which are -inf outside its candidates.
        """
        values, candidates = logits.topk(self.top_k)
        predecessors = torch.cat([anchor.expand(1, self.top_k), candidates[:-1]])
        scores = values[:, None] + self.corrections(hidden, predecessors, candidates)
        # Every slot has chosen for every predecessor at once, so a step of the walk is one look-up.
        steps = [torch.zeros_like(candidates[0, :1])]
        for choices in choose(scores):
            steps.append(choices[steps[-1]])
        places, slots = torch.cat(steps), torch.arange(len(hidden), device=hidden.device)
        chosen_by = torch.full_like(logits, -torch.inf, dtype=scores.dtype)
        return candidates[slots, places[1:]], chosen_by.scatter_(1, candidates, scores[slots, places[:-1]])


def _dots(left: Tensor, right: Tensor) -> Tensor:
    # Not a matrix product: written so, it compiles into one kernel with the look-up of the rows.
    return (left * right).sum(-1, dtype=torch.float32)
