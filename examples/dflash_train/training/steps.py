"""The parts of a run put together, and the loop that turns finished jobs into updates and records."""

import math
import time
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dflash_train.config import RunConfig
from dflash_train.corpus import Corpus
from dflash_train.devices import Mark, Placement, compute_dtype, explaining_out_of_memory, frozen_on, moved
from dflash_train.devices.placement import Chain, chain_name
from dflash_train.devices.processes import World
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.objective import Totals
from dflash_train.drafter.replica import Borrowed, Replica, scoring_head, uses_graphs
from dflash_train.errors import UserError
from dflash_train.optimiser import ShardedAdamW, learning_rate
from dflash_train.optimiser.copies import find_stale
from dflash_train.output.metrics import Record
from dflash_train.output.plot import AT_POSITION
from dflash_train.target.loading import check_bare_head, frozen_tables, load_target, output_scale
from dflash_train.target.stages import SplitTarget
from dflash_train.target.tapping import TappedTarget, layers_run, truncate
from dflash_train.training.balance import Survey, advise
from dflash_train.training.schedule import Schedule
from dflash_train.training.threads import DRAFTER_REMEDIES, TARGET_REMEDIES, Pipeline
from dflash_train.training.usage import Usage

# The steps that the advice on devices goes by, counted from where the run starts. The first two compile.
_SURVEYED = range(3, 11)


@dataclass
class Step:
    """A step that has been queued on the devices. Its values reach the host some time later."""

    number: int
    known: Record
    #: The gradient's norm, the step's `Totals`, and the held-out ones if there are any.
    values: Tensor
    arrived: Mark
    block_size: int
    timeout: float = math.inf

    def record(self) -> Record:
        """Waits for the step; ask once the next has been queued, and the devices never stand idle."""
        self.arrived.hold_host(self.timeout)
        norm, *sums = self.values.tolist()
        record: Record = {"step": self.number}
        size = Totals.size(self.block_size)
        for prefix, part in (("", sums[:size]), ("held_out_", sums[size:])):
            if part:
                totals = Totals.of(part)
                record |= {
                    f"{prefix}{name}": getattr(totals, name) for name in ("loss", "accuracy", "acceptance")
                }
        if sums[size:]:
            for position, blocks in enumerate(totals.accepted_up_to, 1):
                record[f"{AT_POSITION}{position}"] = blocks / totals.blocks
        skipped = not (math.isfinite(norm) and math.isfinite(record["loss"]))
        return record | {"grad_norm": norm, "skipped": skipped} | self.known


class Trainer:
    def __init__(
        self,
        run: RunConfig,
        config: DrafterConfig,
        weights: Mapping[str, Tensor],
        corpus: Corpus,
        placement: Placement,
        world: World,
        tell: Callable[[str], None] = lambda text: None,
        untrained: bool = False,
    ) -> None:
        """The final norm of `untrained` weights is first scaled to suit the target's head."""
        self.schedule = Schedule(run, corpus)
        self._run, self._placement, self._world, self._tell = run, placement, world, tell
        self._block_size = config.block_size
        self._carried_seconds = {"target": 0.0, "drafter": 0.0}
        dtype = compute_dtype(run.runtime, placement.drafters)
        with explaining_out_of_memory("loading the target", TARGET_REMEDIES):
            model = self._load_target()
            embedding, head = frozen_tables(model)
            if untrained:
                scale = run.drafter.initial_output_scale or output_scale(head)
                weights = {**weights, "norm": weights["norm"] * scale}
            if distils := run.train.distillation > 0:
                check_bare_head(model)
            decoder = truncate(model, config.target_layer_ids, whole=distils)
            targets = {
                chain: self._set_up(decoder, config, chain) for chain in dict.fromkeys(placement.chains)
            }
            self.targets = [targets[chain] for chain in placement.chains]
        with explaining_out_of_memory("setting up the drafters", DRAFTER_REMEDIES):
            graphed = [device for device in placement.drafters if uses_graphs(run.runtime, config, device)]
            self.optimiser = ShardedAdamW(run, weights, placement.drafters, dtype, world, graphed)
            borrowed = {
                device: Borrowed(
                    frozen_on(head, device, dtype),
                    embedding[config.mask_token_id].to(device, dtype, copy=True),
                )
                for device in self.optimiser.weights
            }
            scoring = {device: scoring_head(run.runtime, borrowed[device].head) for device in borrowed}
            self.replicas = [
                Replica(
                    run, config, self.optimiser.weights[device], borrowed[device], device, scoring[device]
                )
                for device in placement.drafters
            ]

    def check_copies(self, step: int) -> None:
        """Stop unless each drafter thread of each process computes with the master weights. It waits."""
        for device in self.optimiser.weights:
            Mark(device).hold_host(self._run.runtime.timeout)
        copies = [(replica.device, dict(replica.drafter.named_parameters())) for replica in self.replicas]
        if stale := find_stale(self.optimiser.state("weights"), copies, self._world):
            raise UserError(
                f"after step {step}, {stale}. Weights are not passing between the devices as they should, "
                "so this step was not saved; earlier checkpoints are untouched"
            )

    def _set_up(self, decoder: Any, config: DrafterConfig, chain: Chain) -> TappedTarget:
        run, taps = self._run, config.target_layer_ids
        self._tell(f"Setting up the target's first {layers_run(run, config)} layers on {chain_name(chain)}.")
        if len(chain) > 1:
            split = SplitTarget(decoder, taps, chain, run)
            for device, layers in split.stages.items():
                self._tell(f"  {device}: layers {layers[0]} to {layers[-1]}")
            return split
        target = TappedTarget(decoder, taps, chain[0], run)
        if reason := target.unpacked_because:
            self._tell(f"It reads one document at a time, since {reason}.")
        return target

    def _load_target(self) -> Any:
        # Through host memory, so that layers past the last tap never reach a GPU. Random weights have no
        # file to come from, and are drawn far sooner on a GPU, if they fit on one.
        first, *later = self._placement.chains[0]
        device = first if self._run.target.random and not later else "cpu"
        return load_target(
            self._run.target, device, compute_dtype(self._run.runtime, self._placement.target_devices)
        )

    def steps(self, after: int = 0) -> Generator[Step, None, None]:
        """Train from step `after` + 1. While the caller holds a step, the weights are as that step left them.

        Closing the generator stops the threads.
        """
        with (
            explaining_out_of_memory("the update", DRAFTER_REMEDIES),
            Pipeline(self.schedule, self.targets, self.replicas, self._run.runtime, self._world) as pipeline,
        ):
            clock, host_clock = time.perf_counter(), time.thread_time()
            survey = Survey()
            # D-PACE's weights grow as the drafter improves, and dividing by their sum would undo that.
            divisor = Totals._fields.index("blocks" if self._run.train.slot_weights == "dpace" else "weight")
            for job in pipeline.run(self.schedule.jobs(after)):
                began, totals = Mark(self.replicas[0].device), self._totals()
                if job.train:
                    rate = learning_rate(self._run.train, job.step, self.schedule.steps)
                    gradients = [replica.gradients() for replica in self.replicas]
                    values = [self.optimiser.step(gradients, totals[0], totals[divisor], rate)[None], totals]
                    del gradients  # Or they would live on beside the next step's.
                    usage, seconds = pipeline.take_usage(), time.perf_counter() - clock
                    if job.step - after in _SURVEYED:
                        survey.add_step(usage, (began, Mark(self.replicas[0].device)))
                    if job.step == min(after + _SURVEYED[-1], self.schedule.steps) and (
                        work := survey.work()
                    ):
                        self._tell(advise(work, self._placement))
                    known = {
                        "learning_rate": rate,
                        "epoch": self.schedule.epochs_after(job.step),
                        "tokens": job.tokens,
                        "anchors": sum(row.anchors for row in job.rows),
                        "seconds": seconds,
                        "tokens_per_second": job.tokens / seconds,
                        **self._load(usage, seconds),
                        "update_host_seconds": time.thread_time() - host_clock,
                    }
                    clock, host_clock = clock + seconds, time.thread_time()
                    if self.schedule.evaluates_after(job.step):
                        continue
                else:
                    values.append(totals)
                    pipeline.take_usage()  # The held-out pass is no part of the next step's figures.
                    clock = time.perf_counter()
                on_host = torch.cat(values).to("cpu", non_blocking=True)
                arrived = Mark(totals.device)
                yield Step(job.step, known, on_host, arrived, self._block_size, self._run.runtime.timeout)

    def _totals(self) -> Tensor:
        device = self.replicas[0].device
        return self._world.sum(
            torch.stack([moved(replica.totals, device) for replica in self.replicas]).sum(dim=0)
        )

    def _load(self, usage: Mapping[str, Usage], seconds: float) -> Record:
        """How hard this process's two roles worked."""
        record: Record = {}
        for role, threads in (("target", len(self.targets)), ("drafter", len(self.replicas))):
            # A row's time is known only when it ends, so what does not fit this step counts in the next.
            busy, available = self._carried_seconds[role] + usage[role].busy_seconds, threads * seconds
            self._carried_seconds[role] = max(0.0, busy - available)
            record[f"{role}_utilisation"] = min(1.0, busy / available)
            record[f"{role}_host_seconds"] = usage[role].host_seconds
            record[f"{role}_padded_tokens"] = usage[role].tokens
        record["padded_anchors"] = usage["drafter"].blocks
        record["queue_depth"] = usage["drafter"].rows_found / max(1, usage["drafter"].rows)
        if gpus := self._placement.gpus:
            record["reserved_bytes"] = max(torch.cuda.memory_reserved(device) for device in gpus)
        return record
