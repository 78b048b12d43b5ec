"""Tokenised samples."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from dflash_train.data.records.parsing import Ints, Mask
from dflash_train.data.report import Report

PACKED = np.dtype("<u4")


class Sample(NamedTuple):
    input_ids: torch.Tensor  # (S,) int64
    loss_mask: torch.Tensor  # (S,) bool, true on the assistant's tokens; not shifted


def pack(ids: Ints, mask: Mask) -> Ints:
    """One word a token: the id, with the mask in the lowest bit."""
    return (ids.astype(PACKED) << 1 | mask).astype(PACKED)


def count_candidates(mask: Mask) -> int:
    """How many positions can be an anchor: the token and the next one are both trained."""
    return int(np.count_nonzero(mask[:-1] & mask[1:]))


class TokenDataset:
    """Samples by index, for any number of threads at once. Every sample has an anchor candidate.

    Attributes:
        lengths: Tokens in each sample.
        candidates: Anchor candidates in each sample.
        conversations: For each sample, a number that it shares with the others of its record. They rise.
        report: What became of the records.
        fingerprint: A digest of the samples and their order, whichever files or format they came from.
    """

    def __init__(
        self,
        read: Callable[[int], Ints],
        *,
        lengths: Ints,
        candidates: Ints,
        report: Report,
        fingerprint: str,
        conversations: Ints | None = None,
    ) -> None:
        """`read(index)` returns that sample, packed."""
        self.lengths = lengths.astype(np.int64)
        self.candidates = candidates.astype(np.int64)
        self.conversations = np.arange(len(lengths)) if conversations is None else conversations
        self.report = report
        self.fingerprint = fingerprint
        self._read = read

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        packed = self._read(index).astype(np.int64)
        return Sample(torch.from_numpy(packed >> 1), torch.from_numpy((packed & 1).astype(np.bool_)))
