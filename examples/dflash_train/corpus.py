"""A run's training and held-out samples."""

import tempfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from dflash_train.config import DataConfig, RunConfig
from dflash_train.data import cache
from dflash_train.data.dataset import Sample, TokenDataset
from dflash_train.data.records.parsing import Ints
from dflash_train.data.records.shapes import Columns
from dflash_train.data.rules import Rules
from dflash_train.data.toy import synthetic
from dflash_train.errors import UserError
from dflash_train.migrations import possible_dates, rules_of, set_aside_by_number

BUNDLED_TRAIN = Path(__file__).parent / "data/bundled/smollm2-train.jsonl"
BUNDLED_HELD_OUT = BUNDLED_TRAIN.with_name("smollm2-held-out.jsonl")
# An opening that more samples have, and more than a tenth of all, is a greeting or a preamble.
_CAN_REPEAT = 10


class Subset:
    """Some samples of a dataset, by default all."""

    def __init__(self, dataset: TokenDataset, indices: Ints | None = None) -> None:
        self.dataset = dataset
        self.indices = np.arange(len(dataset)) if indices is None else indices
        self.lengths = dataset.lengths[self.indices]
        self.candidates = dataset.candidates[self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[int(self.indices[index])]


@dataclass(frozen=True)
class Corpus:
    train: Subset
    held_out: Subset
    #: Changes whenever the training samples or their order do.
    fingerprint: str
    #: What was cut or left out, for the user to read.
    notes: Sequence[str] = ()

    def unseen(self) -> Subset:
        """The held-out samples that repeat no trained one. Under today's rules, that is all of them."""
        held, train = self.held_out, self.train
        seen = np.isin(held.dataset.contents[held.indices], train.dataset.contents[train.indices])
        return Subset(held.dataset, held.indices[~seen])


def _rules(config: DataConfig) -> Rules:
    columns = Columns(config.question_column, config.answer_column)
    return rules_of(config.rules, columns, config.date, config.round_weights)


def load_corpus(
    run: RunConfig, tokenizer: Any, vocab_size: int, progress: Callable[[str], object] = lambda status: None
) -> Corpus:
    config, rules = run.data, _rules(run.data)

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
            rules=rules,
        )

    given = prepare(config.held_out_files) if config.held_out_files else None
    if config.files:
        dataset = prepare(config.files)
    elif config.builtin == "bundled":
        dataset = prepare([BUNDLED_TRAIN])
        given = given or prepare([BUNDLED_HELD_OUT])
    else:
        try:
            dataset = synthetic(vocab_size, config.synthetic_samples, max_length=config.max_length)
        except ValueError as error:
            raise UserError(str(error)) from error

    notes, fingerprint = dataset.report.notes(), dataset.fingerprint
    left_out, identities = np.zeros(len(dataset), np.bool_), _identities(dataset)
    if given is None:
        most = min(config.held_out_samples, len(dataset) // 10)
        aside = (
            _set_aside(identities, most) if rules.by_content else set_aside_by_number(dataset.numbers, most)
        )
        held_out, left_out[aside] = Subset(dataset, aside), True
        fingerprint += f"-{len(aside)}"
    else:
        held_out = Subset(given)
        notes += [f"Held-out data: {note}" for note in given.report.notes()]
    if rules.by_content:
        repeats = _repeats(dataset, identities, held_out) & ~left_out
        if (left_out := left_out | repeats).all():
            raise UserError("every training sample is also held out; give other records with --held-out")
        if repeats.any():
            notes.append(f"Left {repeats.sum():,} sample(s) out of training, as they repeat held-out data.")
        fingerprint += f"-{zlib.crc32(left_out.tobytes()):08x}"
    return Corpus(Subset(dataset, np.flatnonzero(~left_out)), held_out, fingerprint, notes)


def _identities(dataset: TokenDataset) -> Ints:
    """For each sample, what its record is known by: its first question, unless that is a common one."""
    _, places, counts = np.unique(dataset.openings, return_inverse=True, return_counts=True)
    common = counts[places] > max(_CAN_REPEAT, len(dataset) // 10)
    identities: Ints = np.where(common, dataset.records, dataset.openings)
    return identities


def _set_aside(identities: Ints, most: int) -> Ints:
    """The samples of the records with the lowest digests: up to `most`, or one record's if that has more.

    So the choice follows neither the run's seed nor the order of the records.
    """
    digests, sizes = np.unique(identities, return_counts=True)
    if not most or len(digests) < 2:
        return np.arange(0)
    small = sizes <= max(most, sizes.min())
    fitting = max(1, np.count_nonzero(np.cumsum(sizes[small]) <= most))
    return np.flatnonzero(np.isin(identities, digests[small][:fitting]))


def _repeats(dataset: TokenDataset, identities: Ints, held_out: Subset) -> npt.NDArray[np.bool_]:
    """Which samples belong to a held-out record, or have the tokens of a held-out sample."""
    other, chosen = held_out.dataset, held_out.indices
    same_tokens = np.isin(dataset.contents, other.contents[chosen])
    return same_tokens | np.isin(identities, np.r_[other.openings[chosen], other.records[chosen]])


def held_out_in_mode(
    run: RunConfig, corpus: Corpus, arguments: dict[str, Any], tokenizer: Any, vocab_size: int
) -> Subset:
    """The unseen records of the run's `corpus`, as the template renders them with other `arguments`."""
    changed = replace(run, data=replace(run.data, template_args=arguments))
    held, other = corpus.unseen(), load_corpus(changed, tokenizer, vocab_size).held_out.dataset
    if _rules(run.data).by_content:
        return Subset(other, np.flatnonzero(np.isin(other.records, held.dataset.records[held.indices])))
    if other.numbers[-1] != held.dataset.numbers[-1]:
        raise UserError("with these template arguments, the records cannot be matched to the run's")
    return Subset(other, np.flatnonzero(np.isin(other.numbers, held.dataset.numbers[held.indices])))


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
