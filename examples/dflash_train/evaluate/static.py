"""Sessions whose caches have a fixed size, so that on a GPU each pass is the replay of one CUDA graph.

At batch size 1 a pass is thousands of small kernels, and launching them from Python would be all that is
measured. Every pass has one shape: a short feed is padded, and what lies past the sequence's length is masked
and later overwritten. Dropping rejected tokens is therefore only a matter of lowering that length.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from dflash_train.drafter.model import Drafter
from dflash_train.drafter.rows import round_up
from dflash_train.evaluate.choosing import Draft, Sampler, draft_from
from dflash_train.evaluate.sessions import TargetPass
from dflash_train.inference.limits import context_length
from dflash_train.inference.replay import NotStatic, Replayed, key_value_layers
from dflash_train.target.loading import frozen_tables


def _static_layers(model: Any, capacity: int) -> list[Any]:
    usual = key_value_layers(model)
    if not model._can_compile_fullgraph:
        raise NotStatic(f"transformers has no static cache for {type(model).__name__}")
    # Sliding layers get full-length ones too: their mask applies the window, and nothing has to be rolled.
    return [StaticLayer(capacity) for _ in usual]


class StaticTargetSession:
    """As `TargetSession`, for a prompt and then feeds of up to `width` tokens."""

    replays = False
    logits: Tensor

    def __init__(self, model: Any, taps: Sequence[int], layers: list[Any], width: int) -> None:
        self._device, self._pass = model.device, TargetPass(model, taps)
        self._layers, self._cache = layers, Cache(layers=layers)
        self._last_position = context_length(model.config) - 1
        self._length = self._fed = 0
        self.feed([0], picks=1)  # The layers allocate their tensors on first use.
        self._step = Replayed(partial(self._forward, picks=width), 1 + width, model.device)

    def restart(self) -> Self:
        self._length = 0
        return self

    def feed(self, tokens: Sequence[int], picks: int) -> tuple[list[int], list[Tensor]]:
        if self._length == 0:
            chosen, logits, states = self._forward(torch.tensor([0, *tokens], device=self._device), picks)
        else:
            chosen, logits, states = self._step([self._length, *tokens])
        self._length, self._fed = self._length + len(tokens), len(tokens)
        self.logits = logits[: len(tokens)][-picks:]
        return chosen.tolist()[: len(tokens)][-picks:], [tapped[: len(tokens)] for tapped in states]

    def allow_rollback(self, most: int) -> None:
        """It always is allowed."""

    def keep(self, count: int) -> None:
        self._length -= self._fed - count

    def _forward(self, start_and_ids: Tensor, picks: int) -> tuple[Tensor, Tensor, list[Tensor]]:
        start, ids = start_and_ids[0], start_and_ids[1:]
        if lengths := [layer.cumulative_length for layer in self._layers if layer.is_initialized]:
            torch._foreach_copy_(lengths, [start] * len(lengths))
        # A target with learned positions has none past its limit, not even for padding.
        positions = (start + torch.arange(len(ids), device=ids.device)).clamp(max=self._last_position)
        logits, states, _ = self._pass(ids, picks, self._cache, position_ids=positions[None])
        return logits.argmax(-1), logits, states


class StaticDrafterSession:
    """As `DrafterSession`. Tapped states wait in a buffer, and join the context in the next draft's pass."""

    draft: Draft

    def __init__(self, drafter: Drafter, target: Any, capacity: int, sampler: Sampler | None = None) -> None:
        config = drafter.config
        self._drafter, self._sampler = drafter, sampler
        self._draws = torch.zeros(config.block_size - 1, device=drafter.fc.device)
        self._embedding, self._head = frozen_tables(target)
        zeros = partial(drafter.fc.new_zeros, (capacity, config.num_key_value_heads, config.head_dim))
        self._context = [(zeros(), zeros()) for _ in config.layer_types]
        self._waiting = drafter.fc.new_zeros(config.block_size, config.tapped_size)
        self._stored = self._length = 0
        self._step = Replayed(self._draft, 2 + config.block_size, self._head.device)

    def restart(self, tapped: list[Tensor]) -> Self:
        self._store(torch.cat(tapped, dim=-1), 0)
        self._stored = self._length = len(tapped[0])
        return self

    def extend(self, tapped: list[Tensor]) -> None:
        """At most a block of states, and once between two drafts."""
        self._stored, self._length = self._length, self._length + len(tapped[0])
        torch.cat(tapped, dim=-1, out=self._waiting[: len(tapped[0])])

    def propose(self, anchor: int) -> list[int]:
        config = self._drafter.config
        block = [anchor] + [config.mask_token_id] * (config.block_size - 1)
        if self._sampler:
            self._draws.copy_(self._sampler.draws(len(self._draws)))
        self.draft = self._step([self._stored, self._length, *block])
        return self.draft.tokens.tolist()

    def _store(self, tapped: Tensor, start: int | Tensor) -> None:
        positions = start + torch.arange(len(tapped), device=tapped.device)
        for held, added in zip(self._context, self._drafter.project_context(tapped, start), strict=True):
            for buffer, part in zip(held, added, strict=True):
                buffer.index_copy_(0, positions, part)

    def _draft(self, integers: Tensor) -> Draft:
        stored, anchor, block = integers[0], integers[1], integers[2:]
        self._store(self._waiting, stored)
        hidden = self._drafter.draft(F.embedding(block, self._embedding), self._context, anchor)
        return draft_from(self._drafter, hidden, self._head, block[0], self._sampler, self._draws)


class StaticSessions:
    """What both ways of decoding need, for one sequence at a time of up to `longest` tokens.

    Speculative decoding must be given the same `sampler`.

    Raises:
        NotStatic: If the target does not allow it.
    """

    @torch.no_grad()
    def __init__(self, target: Any, drafter: Drafter, longest: int, sampler: Sampler | None = None) -> None:
        config = drafter.config
        # Attention kernels want the rows of a mask aligned, and would pad it in every layer.
        capacity = round_up(longest + config.block_size, 16)
        layers = _static_layers(target, capacity)
        self.plain = StaticTargetSession(target, (), layers, 1)
        self.verifier = StaticTargetSession(target, config.target_layer_ids, layers, config.block_size)
        self.proposer = StaticDrafterSession(drafter, target, capacity, sampler)
