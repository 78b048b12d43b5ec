"""Gives a fork to each place where torch saves a generator's state and puts it back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from ..._core.stream import forked_block, forked_call
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from .seeding import cpu, patch


def _block(original: Callable[..., Iterator[None]], /, *args: Any, **kwargs: Any) -> Iterator[None]:
    return forked_block(contextmanager(original)(*args, **kwargs))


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
        convert_frame, "trace_frame", lambda wrapped, _, args, kwargs: forked_call(wrapped, *args, **kwargs)
    )


@patch.step("torch._prims.rng_prims: run_with_rng_state.py_kernels", needs=[cpu])
def _compiled_checkpoint(edits: Edits, prims: ModuleType) -> None:
    """A compiled checkpoint repeats each draw through this."""
    for key in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA):
        wrap_in_place(edits, prims.run_with_rng_state.py_kernels[key], forked_call)
