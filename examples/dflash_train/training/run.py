"""One invocation of ``train``: set-up, checkpoints and signals, and the exported drafter."""

import json
import math
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch
import transformers
from safetensors import SafetensorError

from dflash_train.config import RunConfig
from dflash_train.devices import Placement, place
from dflash_train.devices.processes import World, joined, local_rank_and_size
from dflash_train.display import Display, Pace
from dflash_train.errors import UserError
from dflash_train.output import checkpoint
from dflash_train.output.folder import RunFolder
from dflash_train.output.metrics import MetricsLog, Record
from dflash_train.output.publishing import publish
from dflash_train.output.tracking import tracking
from dflash_train.training import preflight
from dflash_train.training.rehearsal import Rehearsal
from dflash_train.training.signals import catching_signals
from dflash_train.training.steps import Step, Trainer

#: The run ends after this many steps in a row whose loss or gradient was not finite.
MOST_SKIPPED_IN_A_ROW = 20
_TORCHRUN_GRACE_SECONDS = 30


def train(run: RunConfig, folder: RunFolder, *, resume: bool) -> int:
    """Run to the end or until a signal, and return the exit status."""
    placement = place(run.runtime, torch.cuda.device_count(), *local_rank_and_size())
    _share_cores(placement)
    transformers.logging.disable_progress_bar()
    with joined(placement.drafters[0], run.runtime.timeout) as world, ExitStack() as stack:
        if world.is_leader:
            stack.enter_context(folder.claimed())
        return _Session(run, folder, placement, world, resume).train()


def _share_cores(placement: Placement) -> None:
    """Each CPU worker would otherwise start a full set of OpenMP threads."""
    workers = sum(any(device.type == "cpu" for device in chain) for chain in placement.chains)
    workers += sum(device.type == "cpu" for device in placement.drafters)
    if workers and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(-(-torch.get_num_threads() // workers))


class _Session:
    def __init__(
        self, run: RunConfig, folder: RunFolder, placement: Placement, world: World, resume: bool
    ) -> None:
        self._folder, self._world = folder, world
        self._display = display = Display(quiet=not world.is_leader)
        self._skipped = self._skipped_in_a_row = 0
        self._is_finite = True
        self._log: MetricsLog | None = None
        self._track: Callable[[Record], None] = lambda record: None
        self._saved_at, self._overdue = time.monotonic(), False
        #: Older checkpoints stay until a later step shows that the newest one's weights had not diverged.
        self._awaits_proof = False

        with closing(Rehearsal()) as ahead:
            self._start = start = preflight.check(
                run, folder, placement, world, display, ahead, resume=resume
            )
            self._run = run = replace(run, data=replace(run.data, date=start.date))
            weights, corpus = start.weights(run), start.corpus
            display.tell(
                f"Drafter: {sum(map(torch.numel, weights.values())):,} parameters. "
                f"Data: {len(corpus.train):,} samples, and {len(corpus.held_out):,} held out.\n"
                f"{placement.describe()}"
            )
            untrained = start.init_from is None
            self._trainer = Trainer(
                run, start.drafter, weights, corpus, placement, world, display.tell, untrained
            )
            ahead.finish(display.tell)
        self._pace = Pace(self._trainer.schedule.steps)
        if start.resumed:
            self._trainer.optimiser.restore(start.resumed.states(), start.resumed.updates)

    def train(self) -> int:
        steps, done = self._trainer.schedule.steps, self._start.step
        if done > steps:
            raise UserError(f"the run is at step {done} already, past the {steps} steps asked for")
        with ExitStack() as stack:
            caught = stack.enter_context(catching_signals())
            if self._world.is_leader:
                with self._writing():
                    self._folder.write_config(self._run, self._start.target)
                    if self._start.resumed:
                        checkpoint.set_aside_newer(self._folder.checkpoints, self._start.resumed)
                    self._log = stack.enter_context(closing(MetricsLog(self._folder, self._run.output, done)))
                if self._run.output.wandb_project:
                    self._track = stack.enter_context(
                        tracking(self._run, self._folder, done, self._display.tell)
                    )
            stopped_by = 0
            with (
                self._display.progress("compiling", steps, done) as update,
                closing(self._trainer.steps(done)) as queued,
            ):
                unread: list[Step] = []
                for step in queued:
                    # All processes must decide alike, so the highest signal and any clock count for all.
                    minutes = self._run.output.checkpoint_minutes
                    late = 0 < 60 * minutes < time.monotonic() - self._saved_at
                    stopped_by, by_clock = divmod(self._world.largest(2 * max(caught, default=0) + late), 2)
                    done = step.number
                    by_count = self._trainer.schedule.checkpoints_after(done)
                    self._overdue |= bool(stopped_by or by_clock or by_count)
                    unread.append(step)
                    # The newest step stays unread, so as not to wait for it, unless a checkpoint follows.
                    while len(unread) > (0 if self._overdue else 1):
                        self._show(self._note(unread.pop(0).record()), update)
                    if self._overdue or done == self._start.step + 1:
                        self._trainer.check_copies(done)
                    # A skipped step may be the first sign of divergence, so a save waits for a finite one.
                    is_last = bool(stopped_by) or done == steps
                    if self._overdue and self._skipped_in_a_row <= is_last:
                        self._save(done, proven=is_last and self._is_finite)
                    if stopped_by:
                        break
            if self._skipped_in_a_row < 2:
                self._export(done)
            self._world.largest(0)  # torchrun would end the leader as soon as another process has left.
        if self._skipped:
            self._display.tell(f"{self._skipped} step(s) were not finite and were skipped.")
        if done < steps:
            self._display.tell(f"Stopped after step {done}. Continue with --resume.")
            return 128 + stopped_by
        self._display.tell(f"Finished {steps:,} steps. The drafter is in {self._folder.drafter}.")
        if (best := checkpoint.best(self._folder)) and best["step"] != steps:
            self._display.tell(
                f"The checkpoint of step {best['step']} did better on held-out data, with an acceptance of "
                f"{best['held_out_acceptance']:.2f}. `eval` and `export` take it with --checkpoint best."
            )
        if arguments := self._run.data.template_args:
            quoted = shlex.quote(json.dumps(arguments, default=str))
            self._display.tell(f"Serve it as it was trained, with --default-chat-template-kwargs {quoted}")
        return 0

    def _show(self, record: Record, update: Callable[..., None]) -> None:
        step, tell = record["step"], self._display.tell
        status = f"steps, loss {record['loss']:.4f}, {record['tokens_per_second']:,.0f} tokens/s"
        update(status, step, important=step in (self._start.step + 1, self._trainer.schedule.steps))
        if record["skipped"]:
            tell(f"step {step}: the loss or gradient is not finite, so the weights were left as they were")
        if "held_out_loss" in record:
            tell(
                f"step {step}: held-out loss {record['held_out_loss']:.4f}, "
                f"acceptance at random anchors {record['held_out_acceptance']:.2f}"
            )

    def _note(self, record: Record) -> Record:
        if (left := self._pace.seconds_left(record["step"])) is not None:
            record["seconds_left"] = left
        if self._log:
            with self._writing():
                self._log.write(record)
        self._track(record)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if record["skipped"] else 0
        self._skipped += record["skipped"]
        self._is_finite = not record["skipped"] and math.isfinite(record.get("held_out_loss", 0))
        if self._is_finite and self._awaits_proof:
            self._prune()
        # One bad batch may come last by chance; but a run that ends in several has diverged.
        steps = self._trainer.schedule.steps
        if self._skipped_in_a_row >= (min(2, steps) if record["step"] == steps else MOST_SKIPPED_IN_A_ROW):
            raise UserError(
                f"the loss or gradient was not finite in {self._skipped_in_a_row} steps in a row, "
                "none of which reached the weights; check the target, or lower train.learning_rate"
            )
        return record

    def _save(self, step: int, *, proven: bool) -> None:
        began, start = time.monotonic(), self._start
        if self._log:
            with self._writing():
                self._log.sync()  # A checkpoint must never be ahead of the log.
                origin = {"target": start.target, "settings": self._run.kept_on_resume()}
                root, optimiser = self._folder.checkpoints, self._trainer.optimiser
                checkpoint.save(root, step, optimiser, start.drafter, start.corpus.fingerprint, origin)
                if (seconds := time.monotonic() - began) > _TORCHRUN_GRACE_SECONDS:
                    self._display.tell(
                        f"Warning: that checkpoint took {seconds:.0f} s. After a signal, torchrun and most "
                        f"schedulers wait only {_TORCHRUN_GRACE_SECONDS} s by default."
                    )
                self._log.plot_if_stale()
        self._saved_at, self._overdue, self._awaits_proof = time.monotonic(), False, True
        if proven:
            self._prune()

    def _prune(self) -> None:
        self._awaits_proof = False
        if self._log:
            with self._writing():
                output = self._run.output
                checkpoint.prune(self._folder, output.keep_checkpoints, output.keep_best)

    def _export(self, step: int) -> None:
        if self._log:
            with self._writing():
                self._log.sync()  # The card quotes it.
                publish(
                    self._folder.drafter,
                    self._folder,
                    self._run,
                    step,
                    self._start.drafter,
                    self._trainer.optimiser.state("weights"),
                    data_fingerprint=self._start.corpus.fingerprint,
                    tell=self._display.tell,
                )
                self._log.plot()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"cannot write to {self._folder.path} ({error}). Earlier checkpoints are untouched: "
                "make room, then continue with --resume"
            ) from error
