"""Anchors, and the packed row: several documents and their blocks, laid out for one pass of the drafter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[np.int64]
Flags = npt.NDArray[np.bool_]


class Document(NamedTuple):
    input_ids: Ints
    loss_mask: Flags
    #: Sorted positions in this document.
    anchors: Ints


@dataclass(frozen=True)
class Padding:
    """A row's tokens and blocks are padded to multiples of these."""

    tokens: int = 1
    blocks: int = 1
    least_blocks: int = 1

    def padded(self, tokens: int, blocks: int) -> tuple[int, int]:
        return round_up(tokens, self.tokens), round_up(max(blocks, self.least_blocks), self.blocks)


@dataclass(frozen=True)
class Row:
    """S context tokens and A blocks of B slots, padding included. A padding block weighs nothing."""

    documents: Sequence[Document]
    tokens: int
    #: [A]: where each block's document starts in the row, and where its anchor is. Both 0 for padding.
    starts: Ints
    anchors: Ints
    #: [A]: the token at each anchor.
    anchor_ids: Ints
    #: [S + A*B]: the place of every context token, then of every slot, in its own document.
    positions: Ints
    #: [A, B-1]: label and loss weight of slots 1 onwards.
    labels: Ints
    weights: npt.NDArray[np.float32]

    @property
    def block_size(self) -> int:
        return int(self.labels.shape[1]) + 1

    @property
    def input_ids(self) -> Ints:
        """[S]: the documents end to end, and then zeros."""
        ids = np.concatenate([document.input_ids for document in self.documents])
        return np.pad(ids, (0, self.tokens - len(ids)))

    @property
    def predecessors(self) -> Ints:
        """[A, B-1]: the token before each label."""
        return np.concatenate([self.anchor_ids[:, None], self.labels[:, :-1]], axis=1)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def default_gamma(block_size: int) -> float:
    """The paper's values for blocks of 8, 10 and 16; between and beyond them, in proportion."""
    return float(np.interp(block_size, [0, 8, 10, 16, 16 * 1024], [0, 4, 5, 7, 7 * 1024]))


def draw_anchors(loss_mask: Flags, most: int, generator: np.random.Generator) -> Ints:
    """Up to `most` sorted positions, each a trained token that is followed by another."""
    candidates = np.flatnonzero(loss_mask[:-1] & loss_mask[1:])
    if len(candidates) <= most:
        return candidates
    return np.sort(generator.choice(candidates, most, replace=False, shuffle=False))


def pack_row(documents: Sequence[Document], block_size: int, gamma: float, padding: Padding) -> Row:
    lengths = np.array([len(document.input_ids) for document in documents])
    counts = [len(document.anchors) for document in documents]
    tokens, blocks = padding.padded(int(lengths.sum()), sum(counts))

    def per_block(values: Ints) -> Ints:
        return np.pad(values, (0, blocks - len(values)))

    stops = per_block(np.repeat(lengths.cumsum(), counts))
    starts = per_block(np.repeat(lengths.cumsum() - lengths, counts))
    anchors = starts + per_block(np.concatenate([document.anchors for document in documents]))
    input_ids = np.concatenate([document.input_ids for document in documents])
    loss_mask = np.concatenate([document.loss_mask for document in documents])

    # Slot k predicts the token at its own position, anchor + k, if its document reaches that far.
    slots = anchors[:, None] + np.arange(block_size)
    predicted = slots[:, 1:].clip(max=len(input_ids) - 1)
    counted = (slots[:, 1:] < stops[:, None]) & loss_mask[predicted]
    context_positions = [np.arange(length) for length in (*lengths, tokens - len(input_ids))]
    return Row(
        documents=documents,
        tokens=tokens,
        starts=starts,
        anchors=anchors,
        anchor_ids=input_ids[anchors],
        positions=np.concatenate([*context_positions, (slots - starts[:, None]).ravel()]),
        labels=input_ids[predicted],
        weights=(counted * np.exp(-np.arange(block_size - 1) / gamma)).astype(np.float32),
    )
