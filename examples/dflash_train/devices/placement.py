"""Which thread runs on which device, and in which precision."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from dflash_train.config import RuntimeConfig
from dflash_train.errors import UserError

T = TypeVar("T")
TARGET_THREADS, DRAFTER_THREADS = 5, 3
#: The devices of one copy of the target, in the order of its layers.
Chain = tuple[torch.device, ...]


def deal_evenly(items: Iterable[T], workers: int, cost: Callable[[T], int]) -> Iterator[tuple[int, T]]:
    """Pairs of worker and item. The costliest item comes first, and each goes to the worker with least."""
    load = [0] * workers
    for item in sorted(items, key=lambda item: -cost(item)):
        worker = load.index(min(load))
        load[worker] += cost(item)
        yield worker, item


def chain_name(devices: Sequence[torch.device]) -> str:
    return "+".join(map(str, devices))


@dataclass(frozen=True)
class Placement:
    """One device for each thread of each role.

    ``cpu:0``, ``cpu:1`` and so on count as separate devices, each with its own copies, as GPUs do. A tensor
    does not remember that index, so ask the placement and not the tensor where it is.
    """

    targets: list[torch.device]
    drafters: list[torch.device]
    #: If targets are split: for each target thread, the devices of the stages after the first.
    later_stages: Sequence[Chain] = ()

    @property
    def chains(self) -> list[Chain]:
        """One for each target thread."""
        later = self.later_stages or [()] * len(self.targets)
        return [(first, *rest) for first, rest in zip(self.targets, later, strict=True)]

    @property
    def target_devices(self) -> list[torch.device]:
        """Each device that holds any part of a target."""
        return list(dict.fromkeys(device for chain in self.chains for device in chain))

    @property
    def gpus(self) -> list[torch.device]:
        devices = dict.fromkeys(self.target_devices + self.drafters)
        return [device for device in devices if device.type == "cuda"]

    def describe(self) -> str:
        """A line for each device, with the threads on it."""
        lines = [f"Layout: {len(self.targets)} target + {len(self.drafters)} drafter threads."]
        shares = len(set(self.drafters))
        targets, drafters = list(map(chain_name, self.chains)), list(map(str, self.drafters))
        for device in dict.fromkeys(targets + drafters):
            threads = {"target": targets.count(device), "drafter": drafters.count(device)}
            line = " + ".join(f"{count} {role}" for role, count in threads.items() if count)
            share = f", 1/{shares} of each step" if threads["drafter"] and shares > 1 else ""
            lines.append(f"  {device}: {line}{share}")
        return "\n".join(lines)


def place(runtime: RuntimeConfig, gpu_count: int, local_rank: int = 0, local_size: int = 1) -> Placement:
    """The devices that were asked for, or 5+3 threads over this process's share of the machine's GPUs.

    A split target gets a thread for each of its stages, so that every stage can have a row to work on.
    """
    share = [f"cuda:{index}" for index in range(gpu_count)]
    each = max(1, gpu_count // local_size)
    share = share[local_rank * each % max(1, gpu_count) :][: min(each, TARGET_THREADS + DRAFTER_THREADS)] or [
        "cpu"
    ]
    for_drafters = max(1, round(len(share) * DRAFTER_THREADS / (TARGET_THREADS + DRAFTER_THREADS)))

    def device(key: str, name: str) -> torch.device:
        if name.startswith("cuda") and int(name.partition(":")[2] or 0) >= gpu_count:
            raise UserError(f"runtime.{key}: there is no device {name}; torch sees {gpu_count} GPU(s) here")
        return torch.device("cuda:0" if name == "cuda" else name)

    def chains(key: str, pool: list[str], threads: int) -> list[Chain]:
        found = []
        for entry in getattr(runtime, key) or [pool[thread % len(pool)] for thread in range(threads)]:
            chain = tuple(device(key, name) for name in entry.split("+"))
            if len(set(chain)) < len(chain):
                raise UserError(f"runtime.{key}: {entry} names a device twice")
            found += [chain] * len(chain)
        return found

    targets = chains("target_devices", share[:-for_drafters] or share, TARGET_THREADS)
    drafters = chains("drafter_devices", share[-for_drafters:], DRAFTER_THREADS)
    return Placement(
        targets=[chain[0] for chain in targets],
        drafters=[chain[0] for chain in drafters],
        later_stages=[chain[1:] for chain in targets],
    )


def compute_dtype(runtime: RuntimeConfig, devices: list[torch.device]) -> torch.dtype:
    if runtime.dtype == "auto":
        return torch.bfloat16 if all(device.type == "cuda" for device in devices) else torch.float32
    return torch.bfloat16 if runtime.dtype == "bfloat16" else torch.float32
