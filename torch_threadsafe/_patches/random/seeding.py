"""Points torch's functions that read or set a generator's state at the caller's stream."""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._primitives.edits import Edits
from ..._primitives.rewrite import functions_of, redirect, uses
from ..._primitives.work import MAIN, this_work
from ..groundwork import draws
from . import streams
from .streams import patch


class _CallersGenerator:
    """Stands for a default generator, in the functions of `torch.random` and `torch.cuda.random`."""

    def __init__(self, device: int) -> None:
        self._device = device

    def get_state(self) -> torch.Tensor:
        return streams.save(self._device)

    def initial_seed(self) -> Any:
        with draws.turns(self._device).lock:
            streams.current(self._device).load()
            return draws.generator(self._device).initial_seed()

    def seed(self) -> Any:
        with streams.seeding(self._device):
            return draws.generator(self._device).seed()

    def manual_seed(self, seed: int) -> Any:
        with streams.seeding(self._device) as stream:
            if stream.is_loaded():
                return draws.generator(self._device).manual_seed(seed)
            stream.state = seed
            return None

    def set_state(self, state: torch.Tensor) -> None:
        with streams.seeding(self._device) as stream:
            if stream.is_loaded():
                draws.generator(self._device).set_state(state)
                streams.follow_trail(stream, state)
            else:
                stream.state = state


@patch.step(
    "torch.random: default_generator get_rng_state set_rng_state",
    draws.DISPATCHER,
)
def cpu(edits: Edits, random: ModuleType) -> None:
    _use_streams(edits, draws.on_cpu)
    for function in functions_of(random):
        if uses(function, "default_generator"):
            redirect(edits, function, {"default_generator": _CallersGenerator(draws.CPU)})


def _use_streams(edits: Edits, turns: draws.DrawTurns) -> None:
    edits.replace(turns, "before", streams.before_draw)
    edits.on_undo(draws.kernels.remove)


class _Queued(threading.local):
    """Whether this thread is starting CUDA, and running a call that the main thread had queued for then."""

    running = False


_queued = _Queued()


class _CudaGenerators:
    def __getitem__(self, device: int) -> Any:
        if _queued.running:
            return torch.cuda.default_generators[device]
        if torch.cuda.is_initialized():
            torch.cuda.default_generators[device]  # for torch's own error, if there is no such device
        return _CallersGenerator(device)


def _call_or_queue(call: Callable[[], None], **kind: bool) -> None:
    """torch queues a seeding until CUDA starts, and keeps only the last. Other work must keep its own."""

    def queued() -> None:
        if torch.cuda.is_initialized():
            return call()
        _queued.running = True
        try:
            return call()
        finally:
            _queued.running = False

    if torch.cuda.is_initialized():
        call()
    elif this_work() is not MAIN and not uses(call, "seed"):  # a seed by chance takes a real generator
        if torch.cuda.device_count():
            call()
    else:
        streams.note_queued_seeding()
        torch.cuda._lazy_call(queued, **kind)


def _current_device() -> int:
    """Without starting CUDA. Until it has started, no thread can have chosen another device."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() or _queued.running else 0


@patch.step(
    "torch.cuda.random: _lazy_call current_device", "torch.cuda: default_generators _lazy_call", needs=[cpu]
)
def cuda(edits: Edits, random: ModuleType) -> None:
    _use_streams(edits, draws.on_cuda)
    for function in functions_of(random):
        targets = {
            "torch.cuda.default_generators": _CudaGenerators(),
            "_lazy_call": _call_or_queue,
            "current_device": _current_device,
        }
        if uses(function, "default_generators"):
            redirect(
                edits,
                function,
                {name: new for name, new in targets.items() if uses(function, name.split(".")[-1])},
            )
