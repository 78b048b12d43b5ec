"""Which thread runs on which device, and in which precision."""

from dataclasses import dataclass

import torch

from dflash_train.config import RuntimeConfig
from dflash_train.errors import UserError

TARGET_THREADS, DRAFTER_THREADS = 5, 3


@dataclass(frozen=True)
class Placement:
    """One device for each thread of each role.

    ``cpu:0``, ``cpu:1`` and so on count as separate devices, each with its own copies, as GPUs do. A tensor
    does not remember that index, so ask the placement and not the tensor where it is.
    """

    targets: list[torch.device]
    drafters: list[torch.device]

    @property
    def gpus(self) -> list[torch.device]:
        return [device for device in dict.fromkeys(self.targets + self.drafters) if device.type == "cuda"]

    def describe(self) -> str:
        """A line for each device, with the threads on it."""
        lines = [f"Layout: {len(self.targets)} target + {len(self.drafters)} drafter threads."]
        shares = len(set(self.drafters))
        for device in dict.fromkeys(self.targets + self.drafters):
            threads = {"target": self.targets.count(device), "drafter": self.drafters.count(device)}
            line = " + ".join(f"{count} {role}" for role, count in threads.items() if count)
            share = f", 1/{shares} of each step" if threads["drafter"] and shares > 1 else ""
            lines.append(f"  {device}: {line}{share}")
        return "\n".join(lines)


def place(runtime: RuntimeConfig, gpu_count: int, local_rank: int = 0, local_size: int = 1) -> Placement:
    """The devices that were asked for, or 5+3 threads over this process's share of the machine's GPUs."""
    share = [f"cuda:{index}" for index in range(gpu_count)]
    each = max(1, gpu_count // local_size)
    share = share[local_rank * each % max(1, gpu_count) :][: min(each, TARGET_THREADS + DRAFTER_THREADS)] or [
        "cpu"
    ]
    for_drafters = max(1, round(len(share) * DRAFTER_THREADS / (TARGET_THREADS + DRAFTER_THREADS)))

    def devices(key: str, pool: list[str], threads: int) -> list[torch.device]:
        names = getattr(runtime, key) or [pool[thread % len(pool)] for thread in range(threads)]
        for name in names:
            if name.startswith("cuda") and int(name.partition(":")[2] or 0) >= gpu_count:
                raise UserError(
                    f"runtime.{key}: there is no device {name}; torch sees {gpu_count} GPU(s) here"
                )
        return [torch.device("cuda:0" if name == "cuda" else name) for name in names]

    return Placement(
        targets=devices("target_devices", share[:-for_drafters] or share, TARGET_THREADS),
        drafters=devices("drafter_devices", share[-for_drafters:], DRAFTER_THREADS),
    )


def compute_dtype(runtime: RuntimeConfig, devices: list[torch.device]) -> torch.dtype:
    if runtime.dtype == "auto":
        return torch.bfloat16 if all(device.type == "cuda" for device in devices) else torch.float32
    return torch.bfloat16 if runtime.dtype == "bfloat16" else torch.float32
