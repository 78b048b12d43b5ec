"""A run's training and held-out samples."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from dflash_train.config import RunConfig
from dflash_train.data import cache
from dflash_train.data.dataset import Sample, TokenDataset
from dflash_train.data.records.shapes import Columns
from dflash_train.data.toy import synthetic
from dflash_train.drafter.rows import Ints
from dflash_train.errors import UserError
from dflash_train.migrations import possible_dates, rules_of

BUNDLED_TRAIN = Path(__file__).parent / "data/bundled/smollm2-train.jsonl"
BUNDLED_HELD_OUT = BUNDLED_TRAIN.with_name("smollm2-held-out.jsonl")


class Subset:
    """Some samples of a dataset, by default all."""

    def __init__(self, dataset: TokenDataset, indices: Ints | None = None) -> None:
        self._dataset = dataset
        self._indices = np.arange(len(dataset)) if indices is None else indices
        self.lengths = dataset.lengths[self._indices]
        self.candidates = dataset.candidates[self._indices]

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Sample:
        return self._dataset[int(self._indices[index])]


@dataclass(frozen=True)
class Corpus:
    train: Subset
    held_out: Subset
    #: Changes whenever the training samples or their order do.
    fingerprint: str
    #: What was cut or left out, for the user to read.
    notes: Sequence[str] = ()


def load_corpus(
    run: RunConfig, tokenizer: Any, vocab_size: int, progress: Callable[[str], object] = lambda status: None
) -> Corpus:
    config = run.data

    def prepare(files: Sequence[str | Path]) -> TokenDataset:
        return cache.prepare(
            files,
            tokenizer,
            max_length=config.max_length,
            vocab_size=vocab_size,
            cache_dir=config.cache_dir,
            skip_bad_records=config.skip_bad_records,
            template_args=config.template_args,
            progress=progress,
            rules=rules_of(config.rules, Columns(config.question_column, config.answer_column), config.date),
        )

    held_out = prepare(config.held_out_files) if config.held_out_files else None
    if config.files:
        dataset = prepare(config.files)
    elif config.builtin == "bundled":
        dataset = prepare([BUNDLED_TRAIN])
        held_out = held_out or prepare([BUNDLED_HELD_OUT])
    else:
        try:
            dataset = synthetic(vocab_size, config.synthetic_samples, max_length=config.max_length)
        except ValueError as error:
            raise UserError(str(error)) from error

    notes = dataset.report.notes()
    if held_out is not None:
        notes += [f"Held-out data: {note}" for note in held_out.report.notes()]
        return Corpus(Subset(dataset), Subset(held_out), dataset.fingerprint, notes)
    set_aside = _set_aside(dataset.conversations, min(config.held_out_samples, len(dataset) // 10))
    kept = np.delete(np.arange(len(dataset)), set_aside)
    fingerprint = f"{dataset.fingerprint}-{len(set_aside)}"
    return Corpus(Subset(dataset, kept), Subset(dataset, set_aside), fingerprint, notes)


def _set_aside(conversations: npt.NDArray[np.integer], most: int) -> Ints:
    """The samples of whole conversations: up to `most`, or those of one conversation if that has more.

    The choice ignores the run's seed, so that runs with different seeds are scored on the same samples.
    """
    numbers, sizes = np.unique(conversations, return_counts=True)
    drawn = np.random.default_rng(0).choice(len(numbers), min(most, len(numbers) - 1), replace=False)
    fitting = max(1, np.count_nonzero(np.cumsum(sizes[drawn]) <= most))
    return np.flatnonzero(np.isin(conversations, numbers[drawn[:fitting]]))


def matching_corpus(
    run: RunConfig,
    tokenizer: Any,
    vocab_size: int,
    fingerprint: str,
    folder: Path,
    progress: Callable[[str], object] = lambda status: None,
) -> tuple[RunConfig, Corpus] | None:
    """The samples that the run in `folder` was trained on, if they can still be had, and their settings."""
    if (corpus := load_corpus(run, tokenizer, vocab_size, progress)).fingerprint == fingerprint:
        return run, corpus
    for day in possible_dates(run.data, tokenizer, folder):
        progress("The chat template shows the date; looking for the day on which this run began.")
        dated = replace(run, data=replace(run.data, date=day))
        with tempfile.TemporaryDirectory() as scratch:
            trial = replace(dated, data=replace(dated.data, cache_dir=scratch))
            if load_corpus(trial, tokenizer, vocab_size).fingerprint == fingerprint:
                return dated, load_corpus(dated, tokenizer, vocab_size)
    return None
