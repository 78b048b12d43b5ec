"""The ways to lay a run out on some GPUs, and the fastest that fits."""

from collections.abc import Iterator
from dataclasses import dataclass

from dflash_train.devices import DRAFTER_THREADS, TARGET_THREADS
from dflash_train.plan.costs import HOST_SECONDS_A_SAMPLE, RESERVED, Costs, Load
from dflash_train.training.balance import Work

# An allowance for CUDA's context and kernels, which torch's counters leave out.
_CONTEXT_BYTES = 2**30


@dataclass(frozen=True)
class Layout:
    #: As `train` takes them.
    target_devices: str
    drafter_devices: str
    target_gpus: int
    drafter_gpus: int
    #: In use. With 1, both roles share it.
    gpus: int
    #: Reserved on the fullest GPU of each role.
    target_bytes: float
    drafter_bytes: float
    step_seconds: float

    @property
    def fullest(self) -> float:
        return max(self.target_bytes, self.drafter_bytes)


def holds(memory: float, reserved: float) -> bool:
    return reserved + _CONTEXT_BYTES <= memory


def gpus_per_target(costs: Costs, memory: float) -> int | None:
    """The fewest that hold one copy. None if a GPU for each layer would not."""
    counts = range(1, costs.target_layers + 1)
    return next((stages for stages in counts if holds(memory, RESERVED * costs.target_bytes(stages))), None)


def _work(costs: Costs, load: Load) -> Work:
    return Work(costs.target_seconds(load), costs.drafter_seconds(load), costs.update_seconds())


def _host_seconds(costs: Costs) -> float:
    return HOST_SECONDS_A_SAMPLE * costs.run.train.batch_size


def together(costs: Costs, load: Load, drafter_threads: int = DRAFTER_THREADS) -> Layout:
    """Both roles on one GPU, where they take turns."""
    reserved = RESERVED * (costs.target_bytes(1) + costs.drafter_bytes(1, drafter_threads))
    seconds = max(sum(_work(costs, load).seconds(1, 1)), _host_seconds(costs))
    targets, drafters = (",".join(["cuda:0"] * count) for count in (TARGET_THREADS, drafter_threads))
    return Layout(targets, drafters, 1, 1, 1, reserved, reserved, seconds)


def apart(costs: Costs, load: Load, stages: int, targets: int, drafters: int) -> Layout:
    """That many GPUs for each role, with one thread each. A copy of the target takes `stages` of them."""
    names = [f"cuda:{index}" for index in range(targets + drafters)]
    work = _work(costs, load)
    reading = (work.target + costs.hand_over_seconds(load)) / targets
    drafting = work.drafter / drafters + costs.update_seconds(drafters)
    return Layout(
        ",".join("+".join(names[start : start + stages]) for start in range(0, targets, stages)),
        ",".join(names[targets:]),
        targets,
        drafters,
        len(names),
        RESERVED * costs.target_bytes(stages),
        RESERVED * costs.drafter_bytes(drafters, 1),
        max(reading, drafting, _host_seconds(costs)),
    )


def _layouts(costs: Costs, load: Load, gpus: int, memory: float) -> Iterator[Layout]:
    yield from (together(costs, load, threads) for threads in (DRAFTER_THREADS, 1))
    stages = max(1, min(gpus_per_target(costs, memory) or costs.target_layers, gpus - 1))
    for targets in range(stages, gpus, stages):
        for drafters in range(1, min(gpus - targets, costs.run.train.batch_size) + 1):
            yield apart(costs, load, stages, targets, drafters)


def best_layout(costs: Costs, load: Load, gpus: int, memory: float) -> Layout:
    """The fastest that fits, on no more GPUs than help. If none fits, the one that comes nearest."""
    layouts = list(_layouts(costs, load, gpus, memory))
    if fitting := [layout for layout in layouts if holds(memory, layout.fullest)]:
        return min(fitting, key=lambda layout: (layout.step_seconds, layout.gpus))
    return min(layouts, key=lambda layout: (layout.fullest, layout.gpus))
