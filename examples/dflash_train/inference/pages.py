"""A key-value cache in pages, and the attention through which a transformers model uses it.

A pass is a flat list of tokens, each with its slot (its sequence) and position. A token's keys and values are
stored, and it then attends to its slot's pages up to its position. So one pass can hold the next token of
many sequences beside parts of the prompts of others. Slot 0 and page 0 belong to padding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface
from transformers.cache_utils import DynamicSlidingWindowLayer

from dflash_train.inference.replay import NotStatic, key_value_layers

PAGE = 64
_ATTENTION = "by_page_table"  # transformers takes any name with "flash" in it for FlashAttention.
_NO_WINDOW = 1 << 30


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    slots: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """`queries` [n, heads, D] over `keys` and `values` [pages, PAGE, kv heads, D].

    The tokens of a slot must be adjacent.
    """
    outputs = []
    distinct, counts = slots.unique_consecutive(return_counts=True)
    parts = (tensor.split(counts.tolist()) for tensor in (queries, positions))
    for slot, query, position in zip(distinct.tolist(), *parts, strict=True):
        length = int(position.max()) + 1
        pages = table[slot, : -(-length // PAGE)]
        key, value = (held.index_select(0, pages).flatten(0, 1)[:length] for held in (keys, values))
        distance = position[:, None] - torch.arange(length, device=position.device)
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
        mask = (distance >= 0) & (distance < window)
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


class PagedCache:
    """`count` pages for each layer of `model`, allocated in its first pass.

    Attributes:
        table: [slots, width]; row s lists the pages of slot s in order.
    """

    def __init__(self, model: Any, count: int, slots: int, width: int) -> None:
        self.table = torch.zeros(slots, width, dtype=torch.int64, device=model.device)
        self._model, self._count = model, count
        self._layers: dict[Any, list[Tensor]] = {}
        self._slides = any(type(layer) is DynamicSlidingWindowLayer for layer in key_value_layers(model))
        self._saw_window = False
        self._attend = attend
        if model.device.type == "cuda":
            from dflash_train.inference import attention_kernel

            self._attend = attention_kernel.attend

    @property
    def bytes_per_page(self) -> int:
        return sum(held[0].nbytes for pair in self._layers.values() for held in pair)

    def logits(self, ids: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        """One pass, inside `paged_attention`: [n] three times, to [n, V]."""
        addresses = self.table[slots, positions // PAGE] * PAGE + positions % PAGE
        where = _Pass(self, slots, positions, addresses)
        output = self._model(ids[None], position_ids=positions[None], use_cache=False, paged_pass=where)
        if self._slides and not self._saw_window:
            raise NotStatic("its local attention is not a plain sliding window")
        logits: Tensor = output.logits[0]
        return logits

    def update_and_attend(
        self, layer: Any, where: "_Pass", query: Tensor, new: list[Tensor], scale: float, window: int | None
    ) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = [query.new_empty(self._count, PAGE, *part.shape[1:]) for part in new]
            for held in self._layers[layer]:
                held[0].zero_()
        for held, part in zip(self._layers[layer], new, strict=True):
            held.flatten(0, 1).index_copy_(0, where.addresses, part.to(held.dtype))
        self._saw_window |= window is not None
        keys, values = self._layers[layer]
        return self._attend(
            query, keys, values, self.table, where.slots, where.positions, scale, window or _NO_WINDOW
        )


class _Pass(NamedTuple):
    cache: PagedCache
    slots: Tensor
    positions: Tensor
    addresses: Tensor


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, paged_pass: _Pass, **options: Any
) -> tuple[Tensor, None]:
    """As transformers calls it: [1, heads, n, D] in, [1, n, heads, D] out."""
    extras = [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]
    if extras or mask is not None or key.shape != value.shape:
        raise NotStatic(f"its attention is not the plain kind{''.join(f' ({name})' for name in extras)}")
    query, *new = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scale = float(options.get("scaling") or query.shape[-1] ** -0.5)
    window = options.get("sliding_window")
    return paged_pass.cache.update_and_attend(layer, paged_pass, query, new, scale, window)[None], None


@contextmanager
def paged_attention(model: Any) -> Iterator[None]:
    """For the length of the block, `model` works through `PagedCache.logits` only."""
    decoder = model.get_decoder()
    if not decoder.is_backend_compatible():
        raise NotStatic(f"transformers cannot replace the attention of {type(model).__name__}")
    usual = decoder.config._attn_implementation
    AttentionInterface.register(_ATTENTION, _attention)
    decoder.set_attn_implementation(_ATTENTION)
    try:
        yield
    finally:
        decoder.set_attn_implementation(usual)
