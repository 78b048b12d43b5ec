"""AdamW on float32 master weights, with its state and work split over the drafters' devices.

With ``train.optimiser = "muon"`` the matrices go to `muon`, which keeps its momentum in their ``exp_avg``.

Each tensor has one owning device. Gradients are summed onto the owner, which updates the master copy and
sends the new weight to the other devices. Clipping and the refusal of non-finite gradients are decided on
the device, so that the host never waits for a value. The arithmetic goes on each device's current stream.

The copies go through an `Exchange`: all devices send their gradients at once, and each new weight leaves
while its owner updates the next. Gradients are added in the order of the devices, whichever came first.

Everything passes between devices by `transfer`, on CPUs and GPUs alike. `torch.cuda.nccl.broadcast` is no
substitute: in torch 2.11 and 2.13 it ignores its root, and sends the first GPU's tensor.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from dflash_train.config import RunConfig, TrainConfig
from dflash_train.devices import moved, transfer
from dflash_train.devices.compiling import Compiler
from dflash_train.devices.graphs import Recordings
from dflash_train.devices.placement import deal_evenly
from dflash_train.devices.processes import World
from dflash_train.devices.streams import Exchange
from dflash_train.drafter.model import joined_parts
from dflash_train.optimiser import muon

STATE_KINDS = ("weights", "exp_avg", "exp_avg_sq")


def learning_rate(train: TrainConfig, step: int, steps: int) -> float:
    """The rate at `step`, counted from 1: a linear rise, then a cosine that would reach 0 after the last."""
    warmup = math.ceil(train.warmup_fraction * steps)
    if step <= warmup:
        return train.learning_rate * step / warmup
    return train.learning_rate * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2


def adamw_update(
    gradient: Tensor,
    master: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    weight: Tensor | None,
    factors: Tensor,
    train: TrainConfig,
) -> None:
    """Compiled, this is one kernel that reads and writes each value once."""
    finite, scale, rate, correction1, correction2 = factors.unbind()
    gradient = gradient.float() * scale
    new_avg = train.beta1 * exp_avg + (1 - train.beta1) * gradient
    new_avg_sq = train.beta2 * exp_avg_sq + (1 - train.beta2) * gradient.square()
    direction = new_avg / correction1 / ((new_avg_sq / correction2).sqrt() + train.epsilon)
    new_master = master * (1 - rate * train.weight_decay) - rate * direction
    for state, new in ((master, new_master), (exp_avg, new_avg), (exp_avg_sq, new_avg_sq)):
        state.copy_(torch.where(finite > 0, new, state))
    if weight is not None:
        weight.copy_(master)


def _flat(tensor: Tensor) -> Tensor:
    # One shape for all, so one kernel; and a fixed last axis shows Triton that it may load 16 bytes at once.
    return tensor.view(-1, math.gcd(tensor.numel(), 16)).detach()


def shards(sizes: Mapping[str, int], devices: int) -> list[list[str]]:
    """The names that each of that many devices owns, largest first. Tensors are shared out whole."""
    owned: list[list[str]] = [[] for _ in range(devices)]
    for owner, name in deal_evenly(sizes, devices, sizes.__getitem__):
        owned[owner].append(name)
    return owned


class _Batch(NamedTuple):
    """Tensors of one owner that are updated by one call."""

    names: list[str]
    by_muon: bool


class ShardedAdamW:
    def __init__(
        self,
        run: RunConfig,
        weights: Mapping[str, Tensor],
        devices: Sequence[torch.device],
        dtype: torch.dtype,
        world: World,
        graphed: Container[torch.device] = (),
    ) -> None:
        """`devices` has one entry a replica, in the order that `step` gets their gradients.

        On `graphed` devices the gradients stay where they are from step to step, so the update is recorded.
        """
        self._train, self._world = run.train, world
        self._replica_devices = list(devices)
        self._devices = list(dict.fromkeys(devices))
        self._compilers = {device: Compiler(run.runtime, device) for device in self._devices}
        self._updates = torch.zeros((), dtype=torch.float64, device=devices[0])
        self._recordings = {device: Recordings(device) for device in self._devices if device in graphed}
        # As a Parameter it keeps its size when compiled.
        self._factors = {
            device: torch.nn.Parameter(torch.zeros(5, device=device), False) for device in self._devices
        }

        #: For each device, the weights that its replicas compute with.
        self.weights: dict[torch.device, dict[str, Tensor]] = {device: {} for device in self._devices}
        sizes = {name: weight.numel() for name, weight in weights.items()}
        self._owned = dict(zip(self._devices, shards(sizes, len(self._devices)), strict=True))
        owners = {name: owner for owner, names in self._owned.items() for name in names}
        # In an order that does not follow the devices, of which other processes may have another number.
        self._owners = {name: owners[name] for name in shards(sizes, 1)[0]}
        self._state: dict[str, list[Tensor]] = {}
        for name, owner in self._owners.items():
            master = weights[name].to(owner, torch.float32, copy=True)
            self._state[name] = [master, torch.zeros_like(master), torch.zeros_like(master)]
            for device in self._devices:
                is_master = device == owner and dtype == master.dtype
                self.weights[device][name] = master if is_master else master.to(device, dtype, copy=True)
        self._exchange = Exchange(self._devices)
        #: By source and owner, where the gradients of the owner's tensors arrive.
        self._inboxes = {
            (source, owner): [torch.empty_like(self.weights[owner][name]) for name in names]
            for owner, names in self._owned.items()
            for source in self._devices
            if source != owner
        }
        # The devices take turns, so that none waits for the host to queue all of another's work.
        turns = zip_longest(*(self._stages_of(device, weights) for device in self._devices))
        self._stages = [stage for stage in chain.from_iterable(turns) if stage]

    def _stages_of(self, owner: torch.device, weights: Mapping[str, Tensor]) -> list[list[_Batch]]:
        """An owner's update, cut where it sends what it has so far. A recording cannot be cut."""
        owned = {name: weight for name, weight in weights.items() if self._owners[name] == owner}
        matrices = list(muon.batches(owned)) if self._train.optimiser == "muon" else []
        batches = [_Batch(names, by_muon=True) for names in matrices]
        batches += [
            _Batch([name], by_muon=False)
            for name in self._owned[owner]
            if not any(name in names for names in matrices)
        ]
        return [batches] if owner in self._recordings else [[batch] for batch in batches]

    def step(
        self, gradients: Sequence[Mapping[str, Tensor]], loss: Tensor, weight: Tensor, rate: float
    ) -> Tensor:
        """Update from the replicas' `gradients` (which it overwrites) of the sum `loss`, divided by `weight`.

        Returns the gradient's norm before clipping. If that or the loss is not finite, nothing changes.
        """
        summed = self._sum(gradients)
        norm = self._world.leaders(self._norm(summed)) / weight
        finite = norm.isfinite() & loss.isfinite()
        self._updates += finite
        train = self._train
        scale = (train.clip_norm / (norm + 1e-6)).clamp(max=1) / weight
        corrections = [1 - beta**self._updates for beta in (train.beta1, train.beta2)]
        factors = torch.stack([finite, scale, torch.full_like(scale, rate), *corrections]).float()
        for device in self._devices:  # Before any update, which these copies would have to wait for.
            transfer(factors, self._factors[device])
        with self._exchange:
            for stage in self._stages:
                owner = self._owners[stage[0].names[0]]
                update = partial(self._update, owner, stage, summed)
                if owner in self._recordings:
                    self._recordings[owner].run(tuple(map(Tensor.data_ptr, summed.values())), update)
                else:
                    update()
                self._broadcast(owner, [name for batch in stage for name in batch.names])
        return norm

    @property
    def updates(self) -> int:
        """The steps that reached the weights."""
        return int(self._updates)

    def state(self, kind: str) -> dict[str, Tensor]:
        """Whole tensors by name, for one of `STATE_KINDS`, wherever they are held."""
        return {name: state[STATE_KINDS.index(kind)] for name, state in self._state.items()}

    def restore(self, states: Iterator[tuple[str, Mapping[str, Tensor]]], updates: int) -> None:
        self._updates.fill_(updates)
        for kind, tensors in states:
            for name, tensor in self.state(kind).items():
                tensor.copy_(tensors[name])
        for name, master in self.state("weights").items():
            self.weights[self._owners[name]][name].copy_(master)
        with self._exchange:
            for owner, names in self._owned.items():
                self._broadcast(owner, names)

    def _update(self, owner: torch.device, stage: Sequence[_Batch], summed: Mapping[str, Tensor]) -> None:
        for names, by_muon in stage:
            if by_muon:
                self._update_by_muon(names, summed, self._factors[owner])
                continue
            [name] = names
            state, new_weight = self._state[name], self.weights[owner][name]
            self._compilers[owner].run(
                adamw_update,
                *map(_flat, (summed[name], *state)),
                None if new_weight is state[0] else _flat(new_weight),
                self._factors[owner],
                self._train,
            )

    def _update_by_muon(self, names: Sequence[str], summed: Mapping[str, Tensor], factors: Tensor) -> None:
        masters, momenta = ([self._state[name][kind] for name in names] for kind in (0, 1))
        gradients, parts = [summed[name] for name in names], joined_parts(names[0])
        muon.muon_update(gradients, masters, momenta, parts, factors, self._train.weight_decay)
        weights = [self.weights[self._owners[name]][name] for name in names]
        if weights[0] is not masters[0]:
            torch._foreach_copy_(weights, masters)

    def _sum(self, gradients: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        per_device: dict[torch.device, Mapping[str, Tensor]] = {}
        for device, replica in zip(self._replica_devices, gradients, strict=True):
            if (first := per_device.setdefault(device, replica)) is not replica:
                torch._foreach_add_(*([part[name] for name in self._owners] for part in (first, replica)))
        with self._exchange:
            for source, part in per_device.items():
                for owner in self._exchange.others(source):
                    sent = (part[name] for name in self._owned[owner])
                    self._exchange.send(source, owner, zip(sent, self._inboxes[source, owner], strict=True))
        for (_, owner), arrived in self._inboxes.items():
            if arrived:
                torch._foreach_add_([per_device[owner][name] for name in self._owned[owner]], arrived)
        return {name: self._world.sum(per_device[owner][name]) for name, owner in self._owners.items()}

    def _norm(self, summed: Mapping[str, Tensor]) -> Tensor:
        norms = []
        for names in self._owned.values():
            if owned := [summed[name] for name in names]:
                norms.append(
                    moved(torch.stack(torch._foreach_norm(owned, 2, torch.float32)), self._devices[0])
                )
        # In float64 the order of the sum, which follows the sharding, does not show in the result.
        return torch.cat(norms).double().square().sum().sqrt().float()

    def _broadcast(self, owner: torch.device, names: Sequence[str]) -> None:
        for device in self._exchange.others(owner):
            pairs = ((self.weights[owner][name], self.weights[device][name]) for name in names)
            self._exchange.send(owner, device, pairs)
