"""Devices: which thread goes where, and the streams, events and copies that keep the host from waiting."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt
import torch

from dflash_train.config import RuntimeConfig
from dflash_train.errors import UserError

TARGET_THREADS, DRAFTER_THREADS = 5, 3


@dataclass(frozen=True)
class Placement:
    """One device for each thread of each role."""

    targets: list[torch.device]
    drafters: list[torch.device]

    @property
    def gpus(self) -> list[torch.device]:
        return [device for device in dict.fromkeys(self.targets + self.drafters) if device.type == "cuda"]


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
            if name != "cpu" and int(name.partition(":")[2] or 0) >= gpu_count:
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


def upload(array: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def transfer(source: torch.Tensor, destination: torch.Tensor) -> None:
    """Copy on the current streams. The host waits only if the destination is its own memory."""
    if destination.is_cuda and not source.is_cuda:
        source = source.to(destination.dtype).pin_memory()
    destination.copy_(source, non_blocking=destination.is_cuda)


class Mark:
    """A point in the work that is queued on a device's current stream. On a CPU it has been reached."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._device = device
        self._event = None
        if device.type == "cuda":
            # A blocking event sleeps where a plain one would spin on a core.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    def reached(self) -> bool:
        return self._event is None or self._event.query()

    def hold_stream(self) -> None:
        """Make the device's current stream, but not the host, wait for this point."""
        if self._event is not None:
            torch.cuda.current_stream(self._device).wait_event(self._event)

    def hold_host(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return float(earlier._event.elapsed_time(self._event)) / 1000


def own_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Give the calling thread a stream of its own on `device`, for the length of the block."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext()


@contextmanager
def explaining_out_of_memory(what: str, remedies: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # The CPU allocator, cuBLAS and the compiler report it as a plain RuntimeError.
        signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
            sign in str(error) for sign in signs
        ):
            cause = str(error).partition("\n")[0]
            raise UserError(f"{what} ran out of memory. To need less, {remedies}. ({cause})") from error
        raise
