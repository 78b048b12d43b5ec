"""The target and the drafter at work on one sequence, with caches that grow. They suit any target."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_train.drafter.model import Drafter
from dflash_train.errors import UserError
from dflash_train.evaluate.choosing import Draft, Sampler, draft_from
from dflash_train.target.loading import decoder_layers, frozen_tables, tapped_states


class TargetPass:
    """One pass of the target with a cache, which also gives the states of the `taps`."""

    def __init__(self, model: Any, taps: Sequence[int]) -> None:
        self._model, self._width = model, model.config.get_text_config().hidden_size
        self._tapped_layers = [decoder_layers(model)[tap] for tap in taps]
        # transformers renamed the argument, and warns at the old name.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if renamed else "past_key_values"

    def __call__(
        self, ids: Tensor, picks: int, cache: Any, **inputs: Any
    ) -> tuple[Tensor, list[Tensor], Any]:
        """The logits after each of the last `picks` of `ids` [n], each tap's states [n, H], and the cache."""
        states: dict[Any, Tensor] = {}

        def record(layer: Any, inputs: Any, output: Any) -> None:
            states[layer] = tapped_states(layer, output, self._width)

        inputs[self._cache_name] = cache
        hooks = [layer.register_forward_hook(record) for layer in self._tapped_layers]
        try:
            output = self._model(ids[None], use_cache=True, logits_to_keep=picks, **inputs)
        finally:
            for hook in hooks:
                hook.remove()
        if (cache := getattr(output, self._cache_name, None)) is None:
            raise UserError(f"{type(self._model).__name__} keeps no key-value cache to decode with")
        return output.logits[0, -picks:], [states[layer] for layer in self._tapped_layers], cache


class TargetSession:
    """The target at work on one sequence: its cache, its tapped states, and taking tokens back."""

    #: Those behind the choices of the last `feed`.
    logits: Tensor

    def __init__(self, model: Any, taps: Sequence[int] = ()) -> None:
        self.replays = False
        self._device, self._pass = model.device, TargetPass(model, taps)
        self._cache: Any = None
        self._saved: Any = None
        self._fed: Sequence[int] = ()

    def feed(self, tokens: Sequence[int], picks: int) -> tuple[list[int], list[Tensor]]:
        """The target's choice after each of the last `picks` tokens, and each tap's states [tokens, H]."""
        if self.replays:
            self._saved = copy.deepcopy(self._cache)
        self._fed = tokens
        self.logits, states = self._forward(tokens, picks)
        return self.logits.argmax(-1).tolist(), states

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

    def _forward(self, tokens: Sequence[int], picks: int) -> tuple[Tensor, list[Tensor]]:
        logits, states, self._cache = self._pass(
            torch.tensor(tokens, device=self._device), picks, self._cache
        )
        return logits, states


class DrafterSession:
    """The drafter at work on one sequence. It keeps keys and values of the context, never of a block."""

    #: What was last proposed.
    draft: Draft

    def __init__(
        self, drafter: Drafter, target: Any, tapped: list[Tensor], sampler: Sampler | None = None
    ) -> None:
        self._drafter, self._sampler = drafter, sampler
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
        block = torch.tensor(
            [anchor] + [config.mask_token_id] * (config.block_size - 1), device=self._head.device
        )
        hidden = self._drafter.draft(F.embedding(block, self._embedding), self._context)
        self.draft = draft_from(self._drafter, hidden, self._head, block[0], self._sampler)
        return self.draft.tokens.tolist()
