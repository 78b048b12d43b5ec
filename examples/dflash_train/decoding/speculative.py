"""Greedy decoding of one sequence, plainly and with a drafter.

Between rounds the last token of the sequence is the anchor. The target has not seen it yet, so its cache and
the drafter's context both hold exactly the positions before it.
"""

import copy
import inspect
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_train.drafter.model import Drafter
from dflash_train.errors import UserError
from dflash_train.target.loading import decoder_layers, frozen_tables


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]  # The new ones, with the stop token if there was one.
    rounds: list[int]  # How many each round gave. The first token comes from the prompt and has no round.
    seconds: float  # Spent in the rounds.
    replayed: bool = False  # Whether dropping rejected tokens took second passes of the target.


class TargetSession:
    """The target at work on one sequence: its cache, its tapped states, and taking tokens back."""

    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        self.replays = False
        self._model = model
        self._tapped_layers = [decoder_layers(model)[tap] for tap in taps]
        # transformers renamed the argument, and warns at the old name.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if renamed else "past_key_values"
        self._cache: Any = None
        self._saved: Any = None
        self._fed: Sequence[int] = ()

    def feed(self, tokens: Sequence[int], picks: int) -> tuple[list[int], list[Tensor]]:
        """The target's choice after each of the last `picks` tokens, and each tap's states [tokens, H]."""
        if self.replays:
            self._saved = copy.deepcopy(self._cache)
        self._fed = tokens
        return self._forward(tokens, picks)

    def allow_rollback(self, most: int) -> None:
        """From now on every `feed` has at most `most` tokens, and is followed by `keep`.

        A linear-attention layer folds all tokens into one state. Recent transformers can record that state
        token by token. Earlier releases cannot, and their `crop` leaves it wrong without a word, so there the
        cache is copied before each pass and the kept tokens are run again.
        """
        if not getattr(self._cache, "is_croppable", True):
            self.replays = True
        elif hasattr(self._cache, "get_recurrent_states_to_keep"):
            self._cache.activate_past_recording(recurrent_states_to_keep=most)
        else:
            self._cache.activate_past_recording()

    def keep(self, count: int) -> None:
        """Forgets all but the first `count` tokens of the last `feed`."""
        if not self.replays:
            self._cache.crop(count - len(self._fed))  # Also when that is 0: it trims what was recorded.
        elif count < len(self._fed):
            self._cache = self._saved
            self._forward(self._fed[:count], 1)

    def _forward(self, tokens: Sequence[int], picks: int) -> tuple[list[int], list[Tensor]]:
        states: dict[Any, Tensor] = {}

        def record(layer: Any, inputs: Any, output: Any) -> None:
            states[layer] = (output[0] if isinstance(output, tuple) else output)[0]

        hooks = [layer.register_forward_hook(record) for layer in self._tapped_layers]
        try:
            ids = torch.tensor([tokens], device=self._model.device)
            output = self._model(ids, use_cache=True, logits_to_keep=picks, **{self._cache_name: self._cache})
        finally:
            for hook in hooks:
                hook.remove()
        self._cache = getattr(output, self._cache_name, None)
        if self._cache is None:
            raise UserError(f"{type(self._model).__name__} keeps no key-value cache to decode with")
        chosen = output.logits[0, -picks:].argmax(-1).tolist()
        return chosen, [states[layer] for layer in self._tapped_layers]


class DrafterSession:
    """The drafter at work on one sequence. It keeps keys and values of the context, never of a block."""

    def __init__(self, drafter: Drafter, target: Any, tapped: list[Tensor]) -> None:
        self._drafter = drafter
        self._embedding, self._head = frozen_tables(target)
        self._context = drafter.project_context(torch.cat(tapped, dim=-1))

    def extend(self, tapped: list[Tensor]) -> None:
        added = self._drafter.project_context(torch.cat(tapped, dim=-1), start=len(self._context[0][0]))
        self._context = [
            (torch.cat([keys, new_keys]), torch.cat([values, new_values]))
            for (keys, values), (new_keys, new_values) in zip(self._context, added, strict=True)
        ]

    def propose(self, anchor: int) -> list[int]:
        """The B - 1 tokens that the drafter expects after `anchor`."""
        config = self._drafter.config
        block = torch.tensor([anchor] + [config.mask_token_id] * (config.block_size - 1))
        hidden = self._drafter.draft(F.embedding(block.to(self._head.device), self._embedding), self._context)
        return F.linear(hidden[1:], self._head).argmax(-1).tolist()


@torch.no_grad()
def decode_plainly(target: Any, prompt: Sequence[int], limit: int, stops: Collection[int]) -> Decoded:
    """One token a pass, until a token in `stops` or `limit` new tokens."""
    session = TargetSession(target)
    tokens, _ = session.feed(prompt, picks=1)
    start = time.perf_counter()
    while len(tokens) < limit and tokens[-1] not in stops:
        tokens += session.feed(tokens[-1:], picks=1)[0]
    return Decoded(tokens, [1] * (len(tokens) - 1), time.perf_counter() - start)


@torch.no_grad()
def decode_speculatively(
    target: Any, drafter: Drafter, prompt: Sequence[int], limit: int, stops: Collection[int]
) -> Decoded:
    """The tokens of `decode_plainly`, up to a block of them a pass."""
    verifier = TargetSession(target, drafter.config.target_layer_ids)
    tokens, tapped = verifier.feed(prompt, picks=1)
    verifier.allow_rollback(drafter.config.block_size)
    start = time.perf_counter()
    proposer = DrafterSession(drafter, target, tapped)
    rounds = []
    while len(tokens) < limit and tokens[-1] not in stops:
        block = [tokens[-1], *proposer.propose(tokens[-1])][: limit - len(tokens)]
        picks, tapped = verifier.feed(block, picks=len(block))
        # Pick k is the target's word on slot k + 1. The first pick that differs becomes the new anchor.
        count = 1
        while count < len(block) and block[count] == picks[count - 1] and block[count] not in stops:
            count += 1
        tokens += picks[:count]
        rounds.append(count)
        verifier.keep(count)
        proposer.extend([states[:count] for states in tapped])
    return Decoded(tokens, rounds, time.perf_counter() - start, verifier.replays)
