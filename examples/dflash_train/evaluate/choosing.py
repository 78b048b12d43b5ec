"""How tokens are chosen, drafted and verified: greedily, or at a temperature by rejection sampling.

Either way, what is decoded with a drafter has the distribution of what the target decodes alone.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_train.drafter.model import Drafter
from dflash_train.inference.sampling import sample


class Draft(NamedTuple):
    tokens: Tensor  # [B-1]
    #: [B-1, V]: the logits that each token was chosen by.
    logits: Tensor


class Sampler:
    """Sampling at a temperature above 0, from a generator of its own."""

    def __init__(self, temperature: float, seed: int, device: torch.device) -> None:
        self._temperature = torch.tensor([temperature], device=device).clamp(
            1e-30, 1e30
        )  # as float32 can hold
        self._generator = torch.Generator(device).manual_seed(seed % 2**64)

    def draws(self, count: int) -> Tensor:
        return torch.rand(count, generator=self._generator, device=self._generator.device)

    def choose(self, logits: Tensor, draws: Tensor | None = None) -> Tensor:
        """A token for each row of `logits` [n, V]. Code in a CUDA graph brings its own `draws` [n]."""
        return sample(logits.float(), self._temperature, self.draws(len(logits)) if draws is None else draws)

    def verify(self, logits: Tensor, draft: Draft) -> Tensor:
        """The target's word on each of n - 1 drafted tokens and on the one after, from its `logits` [n, V].

        A token that was drafted with chance q, and has chance p, stands with chance min(1, p / q). Otherwise
        it is replaced by a draw from where p exceeds q, which therefore is another token.
        """
        tokens, wanted = draft.tokens[: len(logits) - 1], self._chances(logits)
        offered = F.pad(self._chances(draft.logits[: len(tokens)]), (0, 0, 0, 1))  # Nothing, after the last.
        p, q = (chances[:-1].gather(1, tokens[:, None])[:, 0] for chances in (wanted, offered))
        lacking = (wanted - offered).clamp(min=0)
        # Where p and q are level but for rounding, nothing may be lacking.
        lacking = torch.where(lacking.any(-1, keepdim=True), lacking, wanted)
        picks = sample(lacking.log(), torch.ones_like(self._temperature), self.draws(len(logits)))
        picks[:-1] = torch.where(self.draws(len(tokens)) * q < p, tokens, picks[:-1])
        return picks

    def _chances(self, logits: Tensor) -> Tensor:
        return ((logits.float() - logits.amax(-1, keepdim=True)) / self._temperature).softmax(-1)


def draft_from(
    drafter: Drafter,
    hidden: Tensor,
    head: Tensor,
    anchor: Tensor,
    sampler: Sampler | None,
    draws: Tensor | None = None,
) -> Draft:
    """From a block's final `hidden` states [B, H]. `draws` [B-1] are as for `Sampler.choose`."""
    logits = F.linear(hidden[1:], head)
    if sampler and draws is None:
        draws = sampler.draws(len(logits))

    def choose(scores: Tensor) -> Tensor:
        """Among the last axis of `scores` [B-1, P, K]. Only one P counts in the end, so they share a draw."""
        if sampler is None or draws is None:
            return scores.argmax(-1)
        shared = draws[:, None].expand(scores.shape[:2]).flatten()
        return sampler.choose(scores.flatten(0, 1), shared).view(scores.shape[:2])

    if drafter.candidate_selector is None:
        return Draft(choose(logits[:, None])[:, 0], logits)
    return Draft(*drafter.candidate_selector.walk(hidden[1:], logits, anchor, choose))
