"""The threads: targets fill rows, drafters take them in a fixed order, the caller updates between jobs.

    jobs -> any free target thread -> one bounded queue a drafter -> drafter threads -> the caller

A queue is bounded by its buffers, which are allocated once on the drafter's device. Targets claim rows in
the order that drafters need them, and only when a buffer is free, so no one can wait on a row that has no
room. On a GPU every thread has its own stream, and the host runs one row ahead of it: a thread queues a row
and then sleeps until the row before has finished, so the device always has work.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dflash_train.config import RuntimeConfig
from dflash_train.devices import Mark, explaining_out_of_memory, own_stream
from dflash_train.devices.processes import World
from dflash_train.drafter.replica import Features, Replica
from dflash_train.drafter.rows import Row
from dflash_train.target.tapping import TappedTarget
from dflash_train.training.schedule import Job, RowPlan, Schedule
from dflash_train.training.usage import Meter, Usage

TARGET_REMEDIES = (
    "lower data.max_length, keep runtime.target_devices and runtime.drafter_devices apart, or split the "
    "target over more GPUs, as in --target-devices cuda:0+cuda:1"
)
DRAFTER_REMEDIES = (
    "lower train.anchors (and runtime.row_anchors), runtime.loss_chunk, runtime.queue_depth or "
    "data.max_length, set runtime.drafter_graphs=false, or spread runtime.drafter_devices over more GPUs"
)
_JOBS_AHEAD = 4
_JOIN_SECONDS = 30


class _Closed(BaseException):
    """Unwinds a worker once the pipeline is closing."""


class _Filled(NamedTuple):
    row: Row
    features: Features
    ready: Mark


@dataclass
class _Ticket:
    job: Job
    plan: RowPlan
    drafter: int
    filled: _Filled | None = None


@dataclass
class _Assignment:
    """One drafter's share of one job."""

    tickets: deque[_Ticket] = field(default_factory=deque)
    #: Set by the caller once the weights are up to date, and by the drafter once it has queued every row.
    released: Mark | None = None
    finished: Mark | None = None


class Pipeline:
    def __init__(
        self,
        schedule: Schedule,
        targets: Sequence[TappedTarget],
        replicas: Sequence[Replica],
        runtime: RuntimeConfig,
        world: World,
    ) -> None:
        """`targets` and `replicas` have one entry a thread."""
        self._schedule, self._targets, self._replicas = schedule, targets, replicas
        self._timeout, self._world = runtime.timeout, world
        # Guards everything below. No other lock is taken, and no tensor work done, while it is held.
        self._changed = threading.Condition()
        self._unclaimed: deque[_Ticket] = deque()
        self._assignments: list[deque[_Assignment]] = [deque() for _ in replicas]
        self._free = [[replica.new_features() for _ in range(runtime.queue_depth)] for replica in replicas]
        self._usage = {"target": Usage(), "drafter": Usage()}
        self._errors: list[BaseException] = []
        self._closed = False
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> "Pipeline":
        devices = [device for target in self._targets for device in target.devices]
        devices += [replica.device for replica in self._replicas]
        self._origins = {device: Mark(device) for device in devices}
        for origin in self._origins.values():
            origin.hold_host(self._timeout)  # Weights and buffers were made on the caller's streams.
        for index in range(len(self._targets)):
            self._start(f"target-{index}", self._feed, index, TARGET_REMEDIES)
        for index in range(len(self._replicas)):
            self._start(f"drafter-{index}", self._draft, index, DRAFTER_REMEDIES)
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + min(_JOIN_SECONDS, self._timeout)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def run(self, jobs: Iterator[Job]) -> Iterator[Job]:
        """Yield each job once the replicas hold its gradients and totals. They rest in the meantime.

        Work that the caller queues on its current streams comes after this job's and before the next one's.
        """
        submitted = deque(self._submit(job) for job in itertools.islice(jobs, _JOBS_AHEAD))
        while submitted:
            job, assignments = submitted.popleft()
            marks = [Mark(replica.device) for replica in self._replicas]
            with self._changed:
                for assignment, mark in zip(assignments, marks, strict=True):
                    assignment.released = mark
                self._changed.notify_all()
            submitted.extend(self._submit(job) for job in itertools.islice(jobs, 1))
            for assignment in assignments:
                self._finished(assignment, job).hold_stream()
            yield job

    def take_usage(self) -> dict[str, Usage]:
        """Each role's usage since the last call."""
        with self._changed:
            usage, self._usage = self._usage, {role: Usage() for role in self._usage}
        return usage

    def _submit(self, job: Job) -> tuple[Job, list[_Assignment]]:
        assignments = [_Assignment() for _ in self._replicas]
        devices = [replica.device for replica in self._replicas]
        ours = self._schedule.assign(job, devices, self._world.rank, self._world.size)
        with self._changed:
            for drafter, plan in ours:
                self._unclaimed.append(ticket := _Ticket(job, plan, drafter))
                assignments[drafter].tickets.append(ticket)
            for queue, assignment in zip(self._assignments, assignments, strict=True):
                queue.append(assignment)
            self._changed.notify_all()
        return job, assignments

    def _finished(self, assignment: _Assignment, job: Job) -> Mark:
        with self._changed:
            if not self._changed.wait_for(lambda: assignment.finished or self._errors, self._timeout):
                raise TimeoutError(f"step {job.step} took longer than runtime.timeout ({self._timeout:g} s)")
            if self._errors:
                first, *others = self._errors
                for other in others:
                    first.add_note(f"Another thread failed too: {other!r}")
                raise first
        assert assignment.finished is not None
        return assignment.finished

    def _start(self, name: str, work: Callable[[int], None], index: int, remedies: str) -> None:
        def guarded() -> None:
            try:
                with explaining_out_of_memory(f"thread {name}", remedies):
                    work(index)
            except _Closed:
                pass
            except BaseException as error:
                error.add_note(f"Raised in thread {name}.")
                with self._changed:
                    self._errors.append(error)
                    self._closed = True
                    self._changed.notify_all()

        thread = threading.Thread(target=guarded, name=name, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _wait(self, condition: Callable[[], object], what: str) -> None:
        """A worker's wait; call it with `_changed` held."""
        if not self._changed.wait_for(lambda: self._closed or condition(), self._timeout):
            raise TimeoutError(f"waited longer than runtime.timeout ({self._timeout:g} s) for {what}")
        if self._closed:
            raise _Closed

    def _feed(self, index: int) -> None:
        target = self._targets[index]
        with ExitStack() as streams:
            # A copy to another GPU also takes its turn on that GPU's current stream, so own one there too.
            for device in {*target.devices, *(replica.device for replica in self._replicas)} - {
                target.device
            }:
                streams.enter_context(own_stream(device))
            streams.enter_context(own_stream(target.device))
            meter = Meter(target.device, self._origins[target.device], self._timeout)
            while True:
                with self._changed:
                    self._wait(
                        lambda: self._unclaimed and self._free[self._unclaimed[0].drafter], "a free buffer"
                    )
                    ticket = self._unclaimed.popleft()
                    features = self._free[ticket.drafter].pop()
                replica = self._replicas[ticket.drafter]
                row = replica.pack(self._schedule.documents(ticket.job, ticket.plan))
                start = Mark(target.device)
                target.fill(row, features)
                stop, filled = Mark(target.device), _Filled(row, features, Mark(replica.device))
                with self._changed:
                    ticket.filled = filled
                    self._changed.notify_all()
                usage = meter.row_queued(start, stop, ticket.plan.tokens)
                self._account("target", replace(usage, tokens=target.computed_tokens(row)))

    def _draft(self, index: int) -> None:
        replica, assignments = self._replicas[index], self._assignments[index]
        with own_stream(replica.device):
            if replica.device.type == "cuda":
                replica.warm_up()
            meter = Meter(replica.device, self._origins[replica.device], self._timeout)
            in_use: list[Features] = []
            while True:
                with self._changed:
                    self._wait(lambda: assignments and assignments[0].released, "the update")
                    assignment = assignments[0]
                assert assignment.released is not None
                assignment.released.hold_stream()
                replica.reset()
                while assignment.tickets:
                    ticket, (row, features, ready), found = self._take(assignments)
                    ready.hold_stream()
                    start = Mark(replica.device)
                    replica.add_row(row, features, train=ticket.job.train)
                    usage = meter.row_queued(start, Mark(replica.device), ticket.plan.tokens)
                    usage = replace(usage, tokens=row.tokens, blocks=len(row.anchors), rows_found=found)
                    self._account("drafter", usage)
                    with self._changed:  # The row before has now finished, so its buffer is free.
                        self._free[index] += in_use
                        self._changed.notify_all()
                    in_use = [features]
                finished = Mark(replica.device)
                with self._changed:
                    assignments.popleft().finished = finished
                    self._changed.notify_all()

    def _take(self, assignments: deque[_Assignment]) -> tuple[_Ticket, _Filled, int]:
        """A drafter's next row, and how many of its rows were ready when it came for it."""
        with self._changed:
            queued = [ticket.filled for share in assignments for ticket in share.tickets if ticket.filled]
        found = sum(filled.ready.reached() for filled in queued)
        with self._changed:
            ticket = assignments[0].tickets.popleft()
            self._wait(lambda: ticket.filled, "a target")
        assert ticket.filled is not None
        return ticket, ticket.filled, found

    def _account(self, role: str, usage: Usage) -> None:
        with self._changed:
            self._usage[role].add(usage)
