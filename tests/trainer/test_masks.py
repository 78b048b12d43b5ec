"""Every form of the mask, against nested loops over the definition."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_train.drafter import masks
from dflash_train.drafter.attention import TILE
from dflash_train.drafter.rows import Document, Padding, draw_anchors, pack_row

CPU = torch.device("cpu")
windows = st.sampled_from([None, 1, 5, 200])


def dense_mask(row, window, device, two_way=False):
    return masks.grid_of(masks.bounds_of(row, window, device, two_way), len(row.positions))


def grid_mask(row, window, device):
    return masks.tiles_of(masks.bounds_of(row, window, device), len(row.positions))


@st.composite
def rows(draw, longest, padding):
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    documents = []
    for length in draw(st.lists(st.integers(2, longest), min_size=1, max_size=3)):
        trained = np.arange(length) >= draw(st.integers(0, length - 2))
        anchors = draw_anchors(trained, draw(st.integers(1, longest // 8)), generator)
        documents.append(Document(np.zeros(length, np.int64), trained, anchors))
    return pack_row(documents, draw(st.sampled_from([4, 6, 16])), 7.0, padding)


@settings(max_examples=40)
@given(rows(30, Padding(tokens=8, blocks=4)), windows, st.booleans())
def test_dense_mask_is_the_definition(row, window, two_way):
    mask, size = dense_mask(row, window, CPU, two_way), row.block_size
    block = start = 0
    for document in row.documents:
        for anchor in document.anchors:
            for slot in range(size):
                context = [
                    start + j for j in range(anchor) if window is None or j >= anchor + slot - (window - 1)
                ]
                own = [
                    row.tokens + block * size + k
                    for k in range(size)
                    if window is None or two_way or k <= slot
                ]
                assert mask[block * size + slot].nonzero().flatten().tolist() == context + own
            block += 1
        start += len(document.input_ids)
    assert mask.any(dim=1).all()


def listed(counts, indices):
    tiles = torch.zeros(indices.shape[2:], dtype=torch.bool)
    for line, (count, order) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
        tiles[line, order[:count]] = True
    return tiles


@settings(max_examples=25)
@given(rows(500, Padding(tokens=TILE, blocks=64)), windows)
def test_block_lists_cover_the_dense_mask(row, window):
    tiles = dense_mask(row, window, CPU).unflatten(1, (-1, TILE)).unflatten(0, (-1, TILE))
    for build in (masks.direct_mask, grid_mask):
        mask = build(row, window, CPU)
        partial = listed(mask.kv_num_blocks, mask.kv_indices)
        full = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
        assert torch.equal(full, tiles.all(dim=(1, 3)))
        assert not (partial & full).any()
        assert not (tiles.any(dim=(1, 3)) & ~(partial | full)).any()
        assert torch.equal(listed(mask.q_num_blocks, mask.q_indices), partial.T)
        assert torch.equal(listed(mask.full_q_num_blocks, mask.full_q_indices), full.T)


def test_direct_lists_are_as_sparse_as_create_block_masks_for_one_document():
    anchors = draw_anchors(np.ones(1024, bool), 128, np.random.default_rng(0))
    row = pack_row([Document(np.zeros(1024, np.int64), np.ones(1024, bool), anchors)], 16, 7.0, Padding())
    for window in (None, 300):
        direct, grid = masks.direct_mask(row, window, CPU), grid_mask(row, window, CPU)
        assert torch.equal(direct.kv_num_blocks, grid.kv_num_blocks)
