"""From the first steps: which role waits for the other, and how the devices would be better split."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from dflash_train.devices import Mark, Placement
from dflash_train.training.usage import Span, Usage

# The estimate is rough, so a smaller gain is no reason to start a run again.
_WORTHWHILE = 1.05


def seconds_per_token(spans: Sequence[Span]) -> float:
    """One device's time for a token. Threads on a device take turns, so time that overlaps counts once."""
    seconds = 0.0
    counted_until: dict[torch.device, float] = {}
    for device, start, stop, _ in sorted(spans, key=lambda span: span.start):
        start = max(start, counted_until.get(device, -math.inf))
        if stop > start:
            seconds, counted_until[device] = seconds + stop - start, stop
    return seconds / sum(span.tokens for span in spans)


@dataclass(frozen=True)
class Work:
    """Seconds of one step: each role's on a single device, and the update's, which holds up the drafters."""

    target: float
    drafter: float
    update: float

    def seconds(self, targets: int, drafters: int) -> tuple[float, float]:
        """Each role's time on that many devices. They run side by side, so the longer is the step's."""
        return self.target / targets, self.drafter / drafters + self.update


class Survey:
    """Gathers the `Work` of a few steps."""

    def __init__(self) -> None:
        self._spans: dict[str, list[Span]] = {"target": [], "drafter": []}
        self._updates: list[tuple[Mark, Mark]] = []

    def add_step(self, usage: Mapping[str, Usage], update: tuple[Mark, Mark]) -> None:
        self._updates.append(update)
        for role, spans in self._spans.items():
            spans += usage[role].spans

    def work(self) -> Work | None:
        """None if there is too little to go by. The targets run ahead, so it goes by tokens, not by steps."""
        updates = [stop.seconds_since(start) for start, stop in self._updates if stop.reached()]
        if not (updates and all(self._spans.values())):
            return None
        tokens = sum(span.tokens for span in self._spans["drafter"]) / len(self._updates)
        target, drafter = (tokens * seconds_per_token(spans) for spans in self._spans.values())
        return Work(target, drafter, statistics.median(updates))


def advise(work: Work, placement: Placement) -> str:
    targets, drafters = (list(dict.fromkeys(role)) for role in (placement.targets, placement.drafters))
    target, drafter = work.seconds(len(targets), len(drafters))
    waiting, slower = ("drafters", "targets") if target > drafter else ("targets", "drafters")
    found = (
        f"The {waiting} are waiting for the {slower}: a step takes the targets {1000 * target:,.0f} ms "
        f"and the drafters {1000 * drafter:,.0f} ms."
    )
    if shared := [str(device) for device in placement.target_devices if device in drafters]:
        return f"{found} They share {', '.join(shared)}; a further device would best go to the {slower}."
    devices = targets + drafters
    if any(placement.later_stages) or len({device.type for device in devices}) > 1:
        return f"{found} A further device would best go to the {slower}."
    seconds = {split: max(work.seconds(split, len(devices) - split)) for split in range(1, len(devices))}
    best = min(seconds, key=seconds.__getitem__)
    if (gain := seconds[len(targets)] / seconds[best]) < _WORTHWHILE:
        return f"{found} No other split of these {len(devices)} devices would be faster."
    return (
        f"{found} A split of {best} + {len(devices) - best} devices should be about {gain:.2f} times "
        f"as fast:\n  --target-devices {_threads(devices[:best], len(placement.targets))} "
        f"--drafter-devices {_threads(devices[best:], len(placement.drafters))}"
    )


def _threads(devices: Sequence[torch.device], least: int) -> str:
    """As many threads as now, or one for each device if that is more."""
    return ",".join(str(devices[thread % len(devices)]) for thread in range(max(least, len(devices))))
