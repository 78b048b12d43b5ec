"""Which keys each slot of a packed row may see, in the forms that attention takes it.

Keys are the S context tokens followed by the blocks. A slot sees its own document's context strictly
before the anchor (at decode time the target has not yet read the anchor), and its own block. In a sliding
layer the context is cut to the window and, unless the drafter is `two_way`, the block is causal. A padding
block sees only itself, so that no query is left without a key.
"""

import numpy as np
import numpy.typing as npt
import torch
from torch.nn.attention.flex_attention import create_block_mask

from dflash_train.devices import upload
from dflash_train.drafter.attention import TILE, Bounds, TileMask, visibility
from dflash_train.drafter.rows import Flags, Row

Int32s = npt.NDArray[np.int32]


def _ranges(row: Row, window: int | None, two_way: bool) -> Int32s:
    """The fields of `Bounds`, stacked: [4, Q]."""
    slot = np.arange(row.block_size)
    anchors = row.anchors[:, None]
    ranges = np.empty((4, len(anchors), row.block_size), np.int32)
    ranges[0], ranges[1] = row.starts[:, None], anchors
    ranges[2] = row.tokens + row.block_size * np.arange(len(anchors))[:, None]
    ranges[3] = ranges[2] + (row.block_size if window is None or two_way else slot + 1)
    if window is not None:
        ranges[0] = np.clip(anchors + slot - (window - 1), ranges[0], anchors)
    return ranges.reshape(4, -1)


def _bounds(ranges: Int32s, device: torch.device) -> Bounds:
    return Bounds(*(upload(part, device) for part in ranges))


def grid_of(bounds: Bounds, keys: int) -> torch.Tensor:
    """[queries, keys] booleans."""
    indices = torch.arange(keys, device=bounds.block_start.device)
    return visibility(bounds)(None, None, indices[: len(bounds.block_start), None], indices)


def tiles_of(bounds: Bounds, keys: int) -> TileMask:
    """Block lists from `create_block_mask`, which evaluates the whole query-by-key grid."""
    queries, device = len(bounds.block_start), bounds.block_start.device
    mask = create_block_mask(visibility(bounds), None, None, queries, keys, device=device, BLOCK_SIZE=TILE)
    return TileMask(bounds, *(getattr(mask, name) for name in TileMask._fields[1:]))


def bounds_of(row: Row, window: int | None, device: torch.device, two_way: bool = False) -> Bounds:
    return _bounds(_ranges(row, window, two_way), device)


def direct_mask(row: Row, window: int | None, device: torch.device, two_way: bool = False) -> TileMask:
    """Block lists worked out on the host from the ends of the ranges, without the grid."""
    ranges = _ranges(row, window, two_way)
    by_tile = ranges.reshape(4, -1, TILE, 1)
    lowest, highest = by_tile.min(axis=2), by_tile.max(axis=2)  # [4, query tiles, 1]
    first = np.arange(0, len(row.positions), TILE)  # the first key of each key tile
    # A tile that lies between the ranges of two queries counts as touched, which only costs a little time.
    touched = ((lowest[::2] < first + TILE) & (first < highest[1::2])).any(axis=0)
    full = ((highest[::2] <= first) & (first + TILE <= lowest[1::2])).any(axis=0)
    partial = touched & ~full
    lists = [part for tiles in (partial, full, partial.T, full.T) for part in _counts_and_indices(tiles)]
    return TileMask(_bounds(ranges, device), *(upload(part, device) for part in lists))


def _counts_and_indices(tiles: Flags) -> tuple[Int32s, Int32s]:
    tiles = np.ascontiguousarray(tiles).reshape(1, 1, *tiles.shape)
    return tiles.sum(axis=-1, dtype=np.int32), np.argsort(~tiles, axis=-1, kind="stable").astype(np.int32)
