"""All threads seed, save and rewind the one generator that torch has for each device.

A seeded thread's numbers go to other threads. `fork_rng`, a checkpoint or a compile puts back an old state,
so that other threads draw the same numbers again, and a checkpoint recomputes with another dropout mask.
Here torch's functions that read or set a generator's state act on the caller's stream.
"""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._core.stream import Generator
from ..._editing.edits import Edits
from ..._editing.rewrite import functions_of, redirect, uses
from ..._patch import Patch
from ..cuda_graphs.capture import replays
from ..groundwork import SCOPES, draws
from ..groundwork.draws import Cpu, Cuda
from ..state import operators
from . import rnn_dropout

patch = Patch(
    "random_streams",
    "threads do not reseed or rewind each other's random numbers",
    uses=(*SCOPES, replays),
)


class _CallersGenerator:
    """Stands for a default generator, in the functions of `torch.random` and `torch.cuda.random`."""

    def __init__(self, generator: Generator) -> None:
        self._generator, self.get_state, self.set_state = generator, generator.save, generator.restore

    def initial_seed(self) -> Any:
        return self._generator.read(lambda real: real.initial_seed())

    def seed(self) -> Any:
        return self._generator.seed(lambda real: real.seed())

    def manual_seed(self, seed: int) -> Any:
        return self._generator.seed(lambda real: real.manual_seed(seed))


@patch.step("torch.random: default_generator get_rng_state set_rng_state", draws.DISPATCHER)
def cpu(edits: Edits, random: ModuleType) -> None:
    generator = Generator(random.default_generator, Cpu.lock, draws.intercept)
    edits.replace(Cpu, "generator", generator)
    edits.on_undo(generator.show)
    for function in functions_of(random):
        if uses(function, "default_generator"):
            redirect(edits, function, {"default_generator": _CallersGenerator(generator)})


def _before_fork() -> None:
    """A draw holds a mutex of torch's, which a child would never get. So wait for it, and stop the next."""
    generator = Cpu.generator
    try:
        if generator is not None and context.is_threaded():
            draws.intercept()
    finally:
        Cpu.lock.acquire()
    if generator is not None and context.is_threaded():
        generator.read(id)  # The child goes on from the forking thread's stream.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=Cpu.lock.release, after_in_child=Cpu.lock.release
    )


class _NotStarted:
    """Stands for a CUDA generator until CUDA starts."""

    def __init__(self, generator: Generator) -> None:
        self.manual_seed = self.set_state = generator.seed_later
        self._seed = torch.Generator().seed()

    def seed(self) -> None:
        self.manual_seed(self._seed)

    def initial_seed(self) -> int:
        return self._seed


class _CudaGenerators(dict[int, Generator]):
    def __missing__(self, device: int) -> Generator:
        return self.setdefault(device, rnn_dropout.CudaGenerator(device))

    def started(self, device: int) -> Generator:
        if (generator := self[device]).real is None:
            generator.real = rnn_dropout.Unnoticed(torch.cuda.default_generators[device])
        return generator

    def show(self) -> None:
        for device in self.keys() & range(len(torch.cuda.default_generators)):
            self.started(device).show()


class _CallersGenerators:
    """Stands for `torch.cuda.default_generators`."""

    def __init__(self, generators: _CudaGenerators) -> None:
        self._generators = generators

    def __getitem__(self, device: int) -> Any:
        if _is_starting() or draws.is_capturing():
            return torch.cuda.default_generators[device]
        if torch.cuda.is_initialized():
            return _CallersGenerator(self._generators.started(device))
        return _NotStarted(self._generators[device])


def _is_starting() -> bool:
    """Whether this thread is starting CUDA, and so runs the calls that torch had queued for then."""
    return hasattr(torch.cuda._tls, "is_initializing")


def _call_or_queue(call: Callable[[], None], **kind: bool) -> None:
    """torch queues a seeding until CUDA starts, and keeps only the last. Each thread must keep its own."""
    if not context.is_threaded():
        torch.cuda._lazy_call(call, **kind)
    elif torch.cuda.is_initialized() or torch.cuda.device_count():
        call()


def _current_device() -> int:
    """Without starting CUDA. Until it has started, no thread can have chosen another device."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() or _is_starting() else 0


@patch.step(
    "torch.cuda.random: _lazy_call current_device",
    "torch.cuda: default_generators _lazy_call _lazy_seed_tracker _tls",
    "torch: _cudnn_rnn _cudnn_init_dropout_state Generator.graphsafe_get_state",
    *operators.DISPATCHER,
    needs=[cpu],
)
def cuda(edits: Edits, random: ModuleType, root: ModuleType) -> None:
    generators, queued = _CudaGenerators(), root._lazy_seed_tracker.get_calls
    edits.replace(Cuda, "generator", generators.started)
    edits.replace(Cuda, "wrappers", rnn_dropout.WRAPPERS)
    edits.on_undo(generators.show)
    edits.add(root._lazy_seed_tracker, "get_calls", lambda: [*queued(), (generators.show, [__name__])])
    targets = {
        "torch.cuda.default_generators": _CallersGenerators(generators),
        "_lazy_call": _call_or_queue,
        "current_device": _current_device,
    }
    for function in functions_of(random):
        if uses(function, "default_generators"):
            redirect(
                edits, function, {n: new for n, new in targets.items() if uses(function, n.split(".")[-1])}
            )
