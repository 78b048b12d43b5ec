"""`parametrize.cached()` switches one cache on for every parametrised module in the process.

A model that another thread trains meanwhile keeps computing with the weights of its first step. Here, once
there has been a second thread, each block has a cache of its own, and code outside any block has none.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._core import context
from ..._core.context import Block
from ..._core.slot import Slot
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import SCOPES

patch = Patch("parametrize", "parametrize.cached() caches for its own work only", uses=SCOPES)

_cache: Slot[dict[Any, Any] | None] = Slot(None)


class _CallersCache:
    """Stands in for torch's dict, until torch replaces it as the last block ends.

    Dynamo cannot trace a scoped value, so compiled code computes a weight each time that it reads it.
    """

    def get(self, key: object) -> Any:
        return None if torch.compiler.is_dynamo_compiling() else (_cache.get() or {}).get(key)

    def __setitem__(self, key: object, tensor: torch.Tensor) -> None:
        if not torch.compiler.is_dynamo_compiling() and (cache := _cache.get()) is not None:
            cache[key] = tensor


@patch.step("torch.nn.utils.parametrize: cached.__wrapped__ _cache _cache_enabled")
def _cached(edits: Edits, parametrize: Any) -> None:
    def own_cache(manager: Any) -> Iterator[None]:
        with context.lock:  # torch counts its blocks with `+=`
            manager.__enter__()
            cache = _cache.get()
            if context.is_threaded():
                parametrize._cache = _CallersCache()
            if cache is None:
                cache = parametrize._cache if type(parametrize._cache) is dict else {}
            block = Block({_cache: cache})
        try:
            yield
        finally:
            with context.lock, block:
                manager.__exit__(None, None, None)

    def cached(original: Callable[[], Iterator[None]], /) -> Iterator[None]:
        if torch.compiler.is_dynamo_compiling():
            return original()
        return own_cache(contextmanager(original)())

    wrap_in_place(edits, parametrize.cached.__wrapped__, cached)
