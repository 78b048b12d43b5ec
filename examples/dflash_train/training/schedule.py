"""What is computed when and where: the samples of each step, their anchors, and their packing into rows.

Samples and anchors follow from the seed and the step's number. Devices and processes only decide who computes
a sample and in which row, so a run can resume from any step, on any number of them, and give the same losses.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dflash_train.config import RunConfig
from dflash_train.corpus import Corpus
from dflash_train.devices.placement import deal_evenly
from dflash_train.drafter.rows import Document, Ints, draw_anchors
from dflash_train.training.renaming import Renaming

# Keep the generators that are seeded for different purposes apart.
_ORDER, _ANCHORS, _HELD_OUT_ANCHORS = range(3)


class Visit(NamedTuple):
    """One use of a sample. Its anchors are drawn afresh in each epoch."""

    sample: int
    epoch: int


@dataclass
class RowPlan:
    visits: list[Visit] = field(default_factory=list)
    tokens: int = 0
    anchors: int = 0

    @property
    def cost(self) -> int:
        """A drafter's work. An anchor is a block through every layer and the head; a token is 1/200 of it."""
        return 200 * self.anchors + self.tokens


@dataclass(frozen=True)
class Job:
    """The rows of one step over all processes, or of the held-out pass that follows that step."""

    step: int
    train: bool
    rows: Sequence[RowPlan]

    @property
    def tokens(self) -> int:
        return sum(row.tokens for row in self.rows)


def deal(rows: Sequence[RowPlan], workers: int) -> Iterator[tuple[int, RowPlan]]:
    """Share `rows` evenly: pairs of worker and row, in the order that the rows will be needed."""
    return deal_evenly(rows, workers, lambda row: row.cost)


def _part(rows: Sequence[RowPlan], index: int, parts: int) -> list[RowPlan]:
    return [row for part, row in deal(rows, parts) if part == index]


class Schedule:
    def __init__(self, run: RunConfig, corpus: Corpus) -> None:
        self._run, self._corpus = run, corpus
        self._order: tuple[int, Ints] | None = None
        train = run.train
        self._renaming = Renaming(corpus.train, train.renaming) if train.renaming else None
        self.steps = train.max_steps or math.ceil(train.epochs * len(corpus.train) / train.batch_size)

    def evaluates_after(self, step: int) -> bool:
        return len(self._corpus.held_out) > 0 and self._is_due(step, self._run.output.eval_every)

    def checkpoints_after(self, step: int) -> bool:
        return self._is_due(step, self._run.output.checkpoint_every)

    def epochs_after(self, step: int) -> float:
        return step * self._run.train.batch_size / len(self._corpus.train)

    def jobs(self, after: int = 0) -> Iterator[Job]:
        batch, held_out = self._run.train.batch_size, self._corpus.held_out
        for step in range(after + 1, self.steps + 1):
            visits = [self._visit(position) for position in range((step - 1) * batch, step * batch)]
            yield Job(step, True, self._pack(self._alone(visits, train=True)))
            if self.evaluates_after(step):
                visits = [Visit(index, 0) for index in range(len(held_out))]
                yield Job(step, False, self._pack(self._alone(visits, train=False)))

    def assign(
        self, job: Job, devices: Sequence[Hashable], rank: int = 0, processes: int = 1
    ) -> list[tuple[int, RowPlan]]:
        """One process's share of `job`: pairs of thread and row, in the order that the rows will be needed.

        `devices` has one entry a drafter thread. Each device gets the same work, however many threads it has.
        Samples are shared out first and packed afterwards, since a step may have too few rows to divide.
        """
        samples = self._alone((visit for row in job.rows for visit in row.visits), train=job.train)
        ours, distinct = _part(samples, rank, processes), list(dict.fromkeys(devices))
        timed = []
        for index, device in enumerate(distinct):
            threads = [thread for thread, on in enumerate(devices) if on == device]
            work_before = 0
            for worker, row in deal(self._pack(_part(ours, index, len(distinct))), len(threads)):
                timed.append((work_before, threads[worker], row))
                work_before += row.cost
        return [(thread, row) for _, thread, row in sorted(timed, key=lambda entry: entry[0])]

    def documents(self, job: Job, row: RowPlan) -> list[Document]:
        """Read a row's samples and draw their anchors. Any thread may call this."""
        samples, purpose = (
            (self._corpus.train, _ANCHORS) if job.train else (self._corpus.held_out, _HELD_OUT_ANCHORS)
        )
        documents = []
        for visit in row.visits:
            input_ids, loss_mask = (tensor.numpy() for tensor in samples[visit.sample])
            generator = np.random.default_rng([purpose, *visit, self._run.train.seed])
            anchors = draw_anchors(loss_mask, self._run.train.anchors, generator)
            if job.train and self._renaming:
                input_ids = self._renaming(input_ids, loss_mask, generator)
            documents.append(Document(input_ids, loss_mask, anchors))
        return documents

    def _is_due(self, step: int, interval: int) -> bool:
        return step == self.steps or (interval > 0 and step % interval == 0)

    def _visit(self, position: int) -> Visit:
        """Epochs follow each other without a seam, so every step is full and no sample is dropped."""
        epoch, index = divmod(position, len(self._corpus.train))
        if self._order is None or self._order[0] != epoch:
            generator = np.random.default_rng([_ORDER, epoch, self._run.train.seed])
            self._order = epoch, generator.permutation(len(self._corpus.train))
        return Visit(int(self._order[1][index]), epoch)

    def _alone(self, visits: Iterable[Visit], *, train: bool) -> list[RowPlan]:
        """A row for each visit."""
        samples, most = self._corpus.train if train else self._corpus.held_out, self._run.train.anchors
        return [
            RowPlan(
                [visit], int(samples.lengths[visit.sample]), min(int(samples.candidates[visit.sample]), most)
            )
            for visit in visits
        ]

    def _pack(self, parts: Sequence[RowPlan]) -> list[RowPlan]:
        """First fit, largest first. A row is computed at its own size, so spare room costs nothing."""
        run = self._run
        rows: list[RowPlan] = []
        for part in sorted(parts, key=lambda part: (part.anchors, part.tokens, part.visits), reverse=True):
            for row in rows:
                if (
                    row.anchors + part.anchors <= run.row_anchors
                    and row.tokens + part.tokens <= run.row_tokens
                ):
                    break
            else:
                rows.append(row := RowPlan())
            row.visits += part.visits
            row.tokens += part.tokens
            row.anchors += part.anchors
        return rows
