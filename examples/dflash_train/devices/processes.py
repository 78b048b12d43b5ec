"""The processes of a ``torchrun`` job. Without torchrun there is one, and nothing is sent anywhere."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dflash_train.errors import UserError


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    #: Sums between processes pass through this device, since a process group expects one a process.
    device: torch.device | None = None

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that writes the run's folder and shows progress."""
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over the processes, and return it."""
        if self.size > 1:
            staged = tensor.to(self.device)
            dist.all_reduce(staged)
            tensor.copy_(staged)
        return tensor

    def leaders(self, tensor: Tensor) -> Tensor:
        """The leader's `tensor`, for a value that each process computes and might round in its own way."""
        return self.sum(tensor if self.is_leader else torch.zeros_like(tensor))

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def largest(self, value: int) -> int:
        """The largest `value` of any process. It goes from host to host and waits for no device."""
        if self.size == 1:
            return value
        tensor = torch.tensor(value)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def require_same(self, value: object, complaint: str) -> None:
        if len(set(self.gather(repr(value)))) > 1:
            raise UserError(complaint)


def local_rank_and_size() -> tuple[int, int]:
    """This process's place among those on its machine."""
    return int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@contextmanager
def joined(device: torch.device, timeout: float) -> Iterator[World]:
    """Join the processes that torchrun started, if it did. `device` is this one's first drafter's."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield World()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
    yield World(dist.get_rank(), dist.get_world_size(), device)
    # Not after an error: the others may be waiting in a collective, and torchrun ends them once we exit.
    dist.destroy_process_group()
