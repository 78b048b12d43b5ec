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
from ..._primitives.rewrite import functions_of, redirect, uses, wrap_in_place
from ..._primitives.threads import Activity
from ..groundwork import OUR_FRAMES, WITH_DYNAMO
from .random_streams import WITHOUT_MODES, without_modes

patch = Patch("limits", "warns when the program meets a race that has no cure", uses=OUR_FRAMES)

_EXPORT = (
    "Other threads ran during torch.export, which switches off cuDNN, oneDNN and NNPACK for the whole "
    "process. Meanwhile their operators used other kernels, which are slower and may round differently. "
    "Export also puts fake tensors into the module, which a compiled call of that same module can pick up. "
    "Export before the threads start, or in another process."
)
_CHECKPOINT = (
    "Activation checkpointing rewound a global random generator while other threads ran. If they draw from "
    "it too, they get repeated numbers and the recomputed dropout masks differ from the forward pass's, "
    "which gives wrong gradients. Draw from a torch.Generator per thread, or pass preserve_rng_state=False "
    "if the checkpointed code draws nothing."
)
_COMPILED_AUTOGRAD = (
    "Other threads ran while compiled autograd was enabled, which it is for the whole process. Their "
    "backward passes go through it too, and two at once raise or crash. Run backward passes on one thread "
    "only, or leave compiled autograd off."
)


def _warn_if_others_run(edits: Edits, context_manager: Any, message: str) -> None:
    def watched(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        activity = Activity()
        try:
            yield from original(**arguments)
        finally:  # an error may be the race's doing
            if activity.others_ran():
                warnings.warn(message, ThreadSafetyWarning, stacklevel=1)

    wrap_in_place(edits, context_manager.__wrapped__, watched)


@patch.step("torch.export._trace: _ignore_backend_decomps.__wrapped__")
def _export(edits: Edits, trace: ModuleType) -> None:
    _warn_if_others_run(edits, trace._ignore_backend_decomps, _EXPORT)


@patch.step("torch._dynamo.compiled_autograd: _enable.__wrapped__")
def _compiled_autograd(edits: Edits, compiled_autograd: ModuleType) -> None:
    _warn_if_others_run(edits, compiled_autograd._enable, _COMPILED_AUTOGRAD)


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
