"""Tools that measure a program take in other threads' work, or break on it.

- Of two profilers that record at once, one raises, or the process crashes. Here recordings take turns.
- `FlopCounterMode` names modules through hooks on every module in the process, so other threads' modules
  get rows and counts. Here those hooks fire only for the work of their block.
"""

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._core.context import Block, here
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._patch import NotNeeded, Patch
from ..cuda_graphs.turns import header_mentions
from ..groundwork import SCOPES
from .sole_use import SoleUse

patch = Patch("measuring", "a profiler or FlopCounterMode measures its own work", uses=SCOPES)


@patch.step("torch.autograd.profiler: profile._prepare_trace profile.__exit__")
def _profilers(edits: Edits, profiler: ModuleType) -> None:
    """The turn covers a recording and its warm-up, and not the steps that a schedule skips."""
    if header_mentions("torch/csrc/profiler/orchestration/observer.h", "getTLS("):  # came with the mend
        raise NotNeeded("this torch lets profilers overlap")
    use, prepared = SoleUse(), weakref.WeakSet[Any]()

    def prepare(original: Callable[..., Any], /, self: Any) -> None:
        original(self) if self in prepared else use.enter(original, self=self)
        prepared.add(self)

    def stop(original: Callable[..., Any], /, self: Any, **arguments: Any) -> Any:
        try:
            return original(self, **arguments)
        finally:
            if self in prepared:
                prepared.discard(self)
                use.release()

    wrap_in_place(edits, profiler.profile._prepare_trace, prepare)
    wrap_in_place(edits, profiler.profile.__exit__, stop)


@patch.step("torch.utils.module_tracker: ModuleTracker._fw_pre_hook ModuleTracker._fw_post_hook")
def _module_trackers(edits: Edits, module_tracker: ModuleType) -> None:
    blocks: weakref.WeakKeyDictionary[Any, Block] = weakref.WeakKeyDictionary()

    def enter(original: Callable[..., Any], /, self: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            blocks[self] = Block()
        return original(self)

    def leave(original: Callable[..., Any], /, self: Any, *exception: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and self in blocks:
            blocks[self].end()
        return original(self, *exception)

    def hook(original: Callable[..., None], /, self: Any, **arguments: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or self not in blocks or blocks[self] in here().in_force():
            original(self, **arguments)

    cls = module_tracker.ModuleTracker
    wrap_in_place(edits, cls.__enter__, enter)
    wrap_in_place(edits, cls.__exit__, leave)
    for method in (cls._fw_pre_hook, cls._fw_post_hook):
        wrap_in_place(edits, method, hook)
