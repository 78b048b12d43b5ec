"""Tokenised samples, and the report of how they came from their files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

Ints = npt.NDArray[np.integer]
Mask = npt.NDArray[np.bool_]

PACKED = np.dtype("<u4")
MAX_EXAMPLES = 10


class Sample(NamedTuple):
    input_ids: torch.Tensor  # (S,) int64
    loss_mask: torch.Tensor  # (S,) bool, true on the assistant's tokens; not shifted


@dataclass
class Report:
    """What became of every record. The lists hold the first few of their kind, as "file:line: cause"."""

    records: int = 0
    samples: int = 0
    tokens: int = 0
    trained_tokens: int = 0
    truncated: int = 0
    unusable: int = 0
    split: int = 0
    bad_records: int = 0
    bad_examples: list[str] = field(default_factory=list)
    unusable_examples: list[str] = field(default_factory=list)
    #: Records that gave at least one sample.
    conversations: int = 0
    #: Whole sentences about anything else that was left out or changed.
    remarks: list[str] = field(default_factory=list)

    def add_bad(self, description: str) -> None:
        self.bad_records += 1
        if len(self.bad_examples) < MAX_EXAMPLES:
            self.bad_examples.append(description)

    def add_unusable(self, description: str) -> None:
        self.unusable += 1
        if len(self.unusable_examples) < MAX_EXAMPLES:
            self.unusable_examples.append(description)

    def notes(self) -> list[str]:
        """Lines that tell a user what was left out or cut. Empty when nothing was."""
        lines = list(self.remarks)
        if self.truncated:
            lines.append(f"Truncated {self.truncated:,} sample(s) to the maximum length.")
        for count, what, examples in (
            (self.bad_records, "bad record(s)", self.bad_examples),
            (self.unusable, "unusable sample(s)", self.unusable_examples),
        ):
            if count:
                lines.append(f"Skipped {count:,} {what}:")
                lines += [f"  {example}" for example in examples]
                if count > len(examples):
                    lines.append(f"  and {count - len(examples):,} more")
        return lines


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
