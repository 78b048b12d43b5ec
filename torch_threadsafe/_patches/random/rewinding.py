"""Gives a fork to each place where torch saves a generator's state and puts it back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from ..._primitives.edits import Edits
from ..._primitives.rewrite import wrap_in_place
from . import seeding
from .streams import forked, leaving_trails, patch

_NEEDS = [seeding.cpu]


def _forked_block(original: Callable[..., Iterator[None]], /, *args: Any, **kwargs: Any) -> Iterator[None]:
    with forked() as fork, contextmanager(original)(*args, **kwargs):
        fork.is_saving = False  # what it has not saved by now, it will not put back
        yield


def _forked_call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with forked():
        return original(*args, **kwargs)


def _call_with_trails(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with leaving_trails():
        return original(*args, **kwargs)


@patch.step("torch.random: fork_rng.__wrapped__", needs=_NEEDS)
def _fork_rng(edits: Edits, random: ModuleType) -> None:
    wrap_in_place(edits, random.fork_rng.__wrapped__, _forked_block)


@patch.step("torch._dynamo.utils: preserve_rng_state.__wrapped__", needs=_NEEDS)
def _backends(edits: Edits, utils: ModuleType) -> None:
    wrap_in_place(edits, utils.preserve_rng_state.__wrapped__, _forked_block)


@patch.step("torch._dynamo.convert_frame: trace_frame", needs=_NEEDS)
def _dynamo(edits: Edits, convert_frame: ModuleType) -> None:
    """`trace_frame` is the wrapper that `preserve_global_state` made."""
    edits.wrap(
        convert_frame, "trace_frame", lambda wrapped, _, args, kwargs: _forked_call(wrapped, *args, **kwargs)
    )


@patch.step("torch.utils.checkpoint: _checkpoint_without_reentrant_generator", needs=[_fork_rng])
def _checkpoint(edits: Edits, checkpoint: ModuleType) -> None:
    """The forward pass runs while this generator is suspended."""

    def with_trails(original: Callable[..., Iterator[None]], /, *args: Any, **kwargs: Any) -> Iterator[None]:
        with leaving_trails():
            yield from original(*args, **kwargs)

    name = "_checkpoint_without_reentrant_generator"
    wrap_in_place(edits, getattr(checkpoint, f"{name}_impl", None) or getattr(checkpoint, name), with_trails)


@patch.step("torch.utils.checkpoint: CheckpointFunction.forward", needs=[_fork_rng])
def _reentrant_checkpoint(edits: Edits, checkpoint: ModuleType) -> None:
    wrap_in_place(edits, checkpoint.CheckpointFunction.forward, _call_with_trails)


@patch.step(
    "torch._prims.rng_prims: run_and_save_rng_state.py_kernels run_with_rng_state.py_kernels", needs=_NEEDS
)
def _compiled_checkpoint(edits: Edits, prims: ModuleType) -> None:
    """A compiled checkpoint runs each draw through the first of these, and again through the second."""
    for key in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA):
        wrap_in_place(edits, prims.run_and_save_rng_state.py_kernels[key], _call_with_trails)
        wrap_in_place(edits, prims.run_with_rng_state.py_kernels[key], _forked_call)
