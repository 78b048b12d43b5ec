"""Dynamo's compile lock is a bare RLock, and its holder can wait for a thread that waits for it.

On a GPU: a thread traces `flex_attention`, which runs a backward pass on fake tensors and so waits for
autograd's device thread, while that thread waits for the lock to compile another thread's backward graph.
With imports: a module compiles something at import while a compile needs that module. Both hang for good.
Here the holder runs its backward passes itself, and lends the lock to what it waits for.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits
from ..._editing.rewrite import Through, redirect, wrap_in_place
from ..._patch import Patch
from ..groundwork import LOCK, handover
from ..groundwork.dynamo_support import share_lock
from ..imports import lend_to_importers

patch = Patch(
    "compile_lock",
    "the compile lock cannot deadlock with autograd's threads, an import or its holder's own work",
    uses=(*LOCK, lend_to_importers),
)


@patch.step("torch._dynamo.convert_frame: compile_lock", needs=[share_lock])
def _replace(edits: Edits, convert_frame: ModuleType) -> None:
    edits.replace(convert_frame, "compile_lock", compile_lock)


@patch.step("torch.autograd: set_multithreading_enabled", needs=[handover.autograd])
def _own_backward_passes(edits: Edits) -> None:
    def on_this_thread(engine: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.set_multithreading_enabled(False):
                return engine(*args, **kwargs)

        return run if compile_lock.held() else engine

    handover.before_backward(edits, on_this_thread)


@patch.step("threading: Condition.wait")
def _lend_in_waits(edits: Edits, threading: ModuleType) -> None:
    """Futures, queues and events all wait here, at a point where the condition's own lock is free."""
    redirect(edits, threading.Condition.wait, {"waiter.acquire": Through(compile_lock.lending_to_own_work)})


@patch.step("selectors: DefaultSelector.select")
def _lend_in_event_loops(edits: Edits, selectors: ModuleType) -> None:
    def select(original: Callable[..., Any], /, self: Any, timeout: float | None) -> Any:
        return compile_lock.lending_to_own_work(original)(self, timeout)

    wrap_in_place(edits, selectors.DefaultSelector.select, select)
