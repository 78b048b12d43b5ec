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
        contents: For each sample, a digest of its tokens.
        openings, records: For each sample, a digest of what its record first asks, and of all that it holds.
        numbers: For each sample, its record's number.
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
        checksums: Ints,
        digests: Ints | None = None,
        numbers: Ints | None = None,
    ) -> None:
        """`read(index)` returns that sample, packed. `digests` [samples, 2] are `openings` and `records`."""
        self.lengths = lengths.astype(np.int64)
        self.candidates = candidates.astype(np.int64)
        self.contents: Ints = checksums.astype(np.uint64) << np.uint64(32) | lengths.astype(np.uint64)
        self.openings, self.records = (self.contents, self.contents) if digests is None else digests.T
        self.numbers = np.arange(len(lengths)) if numbers is None else numbers
        self.report = report
        self.fingerprint = fingerprint
        self._read = read

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        packed = self._read(index).astype(np.int64)
        return Sample(torch.from_numpy(packed >> 1), torch.from_numpy((packed & 1).astype(np.bool_)))
