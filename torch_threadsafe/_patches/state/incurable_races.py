"""Races on state that lives in C++ and that Python cannot divide between threads.

They cannot be cured from here, but they can be noticed, so that they are not silent.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from ..._errors import ThreadSafetyWarning
from ..._patch import Patch, Unrecognised
from ..._primitives.edits import Edits
from ..._primitives.per_thread import ThreadState, this_thread
from ..._primitives.rewrite import functions_of, redirect, uses, wrap_in_place
from ..._primitives.threads import Activity
from ..groundwork import PER_THREAD, WITH_DYNAMO
from .random_streams import WITHOUT_MODES, without_modes

patch = Patch("limits", "warns when the program meets a race that has no cure", uses=PER_THREAD)

_CHECKPOINT = (
    "Activation checkpointing rewound a global random generator while other threads ran. If they draw from "
    "it too, they get repeated numbers and the recomputed dropout masks differ from the forward pass's, "
    "which gives wrong gradients. Draw from a torch.Generator per thread, or pass preserve_rng_state=False "
    "if the checkpointed code draws nothing."
)
_COMPILED_AUTOGRAD = (
    "This backward pass began while another thread had compiled autograd enabled, which it is for the whole "
    "process. The pass goes through it too, and two at once raise or crash. Run backward passes on one "
    "thread only, or leave compiled autograd off."
)


@patch.step(
    "torch._dynamo.compiled_autograd: _enable.__wrapped__", "torch.autograd.graph: _engine_run_backward"
)
def _compiled_autograd(edits: Edits, compiled_autograd: ModuleType, graph: ModuleType) -> None:
    enabled_by: list[ThreadState] = []

    def enable(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        enabled_by.append(thread := this_thread())
        try:
            yield from original(**arguments)
        finally:
            enabled_by.remove(thread)

    def watch_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if enabled_by and any(thread is not this_thread() for thread in enabled_by.copy()):
            warnings.warn(_COMPILED_AUTOGRAD, ThreadSafetyWarning, stacklevel=1)
        return original(*args, **kwargs)

    wrap_in_place(edits, compiled_autograd._enable.__wrapped__, enable)
    wrap_in_place(edits, graph._engine_run_backward, watch_backward)


@patch.step("torch.utils.checkpoint", WITHOUT_MODES, WITH_DYNAMO)
def _checkpoint(edits: Edits, checkpoint: ModuleType) -> None:
    functions = [function for function in functions_of(checkpoint) if uses(function, "fork_rng")]
    if not functions:
        raise Unrecognised("torch.utils.checkpoint does not use fork_rng")
    for function in functions:
        redirect(edits, function, {"torch.random.fork_rng": _watched_fork})


@contextmanager
def _watched_fork(devices: Any, enabled: bool, device_type: str) -> Iterator[None]:
    with torch.random.fork_rng(devices=devices, enabled=enabled, device_type=device_type):
        if not enabled or torch.compiler.is_compiling():
            yield
            return
        activity, before = Activity(), _states(devices, device_type)
        try:
            yield
        finally:  # a recomputation that has all it needs ends with an exception
            if activity.others_ran() and _differ(before, _states(devices, device_type)):
                warnings.warn(_CHECKPOINT, ThreadSafetyWarning, stacklevel=1)


def _states(devices: Any, device_type: str) -> list[torch.Tensor]:
    on_devices = [torch.get_device_module(device_type).get_rng_state(device) for device in devices]
    return [torch.get_rng_state(), *on_devices]


def _differ(these: list[torch.Tensor], those: list[torch.Tensor]) -> bool:
    with without_modes():
        return not all(map(torch.equal, these, those))
