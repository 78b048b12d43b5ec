"""Attention for a target that reads a whole row in one pass, for ``runtime.target_packing``.

Positions start again at 0 with each document, and that is all that says where one begins. So a pass needs two
rows of integers, and the masks are built from them on the device, inside its CUDA graph.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from dflash_train.config import RuntimeConfig
from dflash_train.devices.compiling import Compiler
from dflash_train.drafter import masks, replica
from dflash_train.drafter.attention import Bounds, attend, uses_kernel
from dflash_train.errors import UserError

_ATTENTION = "packed_documents"


class _Window(NamedTuple):
    """Takes the place of a mask inside the target, which hands each layer the one for its type."""

    size: int | None


def _window(*, local_size: int | None = None, **arguments: Any) -> _Window:
    return _Window(local_size)


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    window: _Window,
    *,
    attend_within: Callable[..., Tensor],
    scaling: float | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    by_token = (heads[0].transpose(0, 1).detach() for heads in (queries, keys, values))
    return attend_within(*by_token, window.size, scaling)[None].contiguous(), None


class CannotPack(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"this target cannot read several documents at once, since {reason}; unset runtime.target_packing"
        )
        self.reason = reason


def _check_packable(decoder: Any) -> None:
    config = decoder.config
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise CannotPack(f"it has {min(others)} layers")
    if not (decoder._supports_sdpa and decoder.is_backend_compatible()):
        raise CannotPack("its attention cannot be replaced")
    rope = getattr(config, "rope_parameters", None) or {}
    for table in (rope, *rope.values()):  # Some targets have a table for each type of layer.
        if isinstance(table, dict) and table.get("rope_type") in ("dynamic", "longrope"):
            raise CannotPack("its rotary frequencies follow the longest of them")


class Packer:
    """Gives `decoder` an attention that keeps documents apart. From then on every call needs `inputs`."""

    def __init__(self, decoder: Any, runtime: RuntimeConfig, device: torch.device) -> None:
        _check_packable(decoder)
        # The module that calls it may be compiled, and `attend` has a compile of its own.
        AttentionInterface.register(_ATTENTION, torch.compiler.disable(_attention))
        AttentionMaskInterface.register(_ATTENTION, _window)
        decoder.set_attn_implementation(_ATTENTION)
        #: If so, lengths must be whole tiles. The dense mask's cost grows with the square of the row.
        self.uses_flex = runtime.attention != "dense" and replica.flex_trains_on(device)
        # Uncompiled, flex_attention computes the whole grid too, and cannot be recorded in a CUDA graph.
        self.uses_flex &= runtime.compile_mode != "none"
        self._attend = partial(Compiler(runtime, device).run, attend) if self.uses_flex else attend
        self._uses_kernel = partial(uses_kernel, runtime, device)

    def inputs(self, positions: Tensor) -> dict[str, Any]:
        """The decoder's arguments for tokens that have these `positions` [S] in their documents."""
        bounds = cache(partial(self._bounds, positions))
        complete = masks.tiles_of if self.uses_flex else masks.grid_of
        mask = cache(lambda window: complete(bounds(window), len(positions)))

        def attend_within(
            queries: Tensor, keys: Tensor, values: Tensor, window: int | None, scale: float | None
        ) -> Any:
            if keys.shape == values.shape and self._uses_kernel(keys.dtype, keys.shape[-1]):
                return attend(queries, keys, values, bounds(window), scale)
            return self._attend(queries, keys, values, mask(window), scale)

        # Given no mask, transformers would look for documents itself, and read `positions` on the host.
        everything = torch.ones_like(positions, dtype=torch.bool)[None]
        return {"position_ids": positions[None], "attention_mask": everything, "attend_within": attend_within}

    def _bounds(self, positions: Tensor, window: int | None) -> Bounds:
        stops = torch.arange(1, len(positions) + 1, dtype=torch.int32, device=positions.device)
        starts = stops - (positions + 1).clamp(max=window or len(positions)).int()
        return Bounds(starts, stops, torch.zeros_like(stops), torch.zeros_like(stops))
