"""Gives a fork to each place where torch saves a generator's state and puts it back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from ..._core.stream import Fork, forking
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from .seeding import cpu, patch


def _forked_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that saves the state first and restores it last."""
    fork = Fork()
    try:
        with forking.holding(fork):
            return function(*args, **kwargs)
    finally:
        fork.end()


def _block(original: Callable[..., Iterator[None]], /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """The same for the generator of a `@contextmanager`. Any thread may leave it."""
    fork, manager = Fork(), contextmanager(original)(*args, **kwargs)
    try:
        with forking.holding(fork):
            manager.__enter__()
        try:
            yield
        finally:
            fork.is_leaving = True
            with forking.holding(fork):
                manager.__exit__(None, None, None)
    finally:
        fork.end()


@patch.step("torch.random: fork_rng.__wrapped__", needs=[cpu])
def _fork_rng(edits: Edits, random: ModuleType) -> None:
    """A checkpoint recomputes in one of these, from the state that its forward pass saved."""
    wrap_in_place(edits, random.fork_rng.__wrapped__, _block)


@patch.step("torch._dynamo.utils: preserve_rng_state.__wrapped__", needs=[cpu])
def _backends(edits: Edits, utils: ModuleType) -> None:
    wrap_in_place(edits, utils.preserve_rng_state.__wrapped__, _block)


@patch.step("torch._dynamo.convert_frame: trace_frame", needs=[cpu])
def _dynamo(edits: Edits, convert_frame: ModuleType) -> None:
    """`trace_frame` is the wrapper that `preserve_global_state` made."""
    edits.wrap(
        convert_frame, "trace_frame", lambda wrapped, _, args, kwargs: _forked_call(wrapped, *args, **kwargs)
    )


@patch.step("torch._prims.rng_prims: run_with_rng_state.py_kernels", needs=[cpu])
def _compiled_checkpoint(edits: Edits, prims: ModuleType) -> None:
    """A compiled checkpoint repeats each draw through this."""
    for key in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA):
        wrap_in_place(edits, prims.run_with_rng_state.py_kernels[key], _forked_call)
