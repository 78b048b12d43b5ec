"""The outputs of a CUDA graph are valid until the next step, and steps are counted for the process.

Any thread's compiled call or `cudagraph_mark_step_begin()` ends every other thread's step: "accessing tensor
output of CUDAGraphs that has been overwritten by a subsequent run". Here each thread counts its own.
"""

import itertools
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ..._core.slot import OwnObject, PerThread
from ..._editing.edits import Edits
from ..._editing.rewrite import Attribute, redirect
from ..._patch import Patch
from ..groundwork import PER_THREAD

patch = Patch(
    "cudagraph_steps", "a thread's CUDA graph outputs stay valid until its own next step", uses=PER_THREAD
)


@dataclass(slots=True)
class _Counters:
    generation: int = 0
    mark_step_counter: int = 0


_counters = OwnObject(PerThread(factory=_Counters))
_numbers = itertools.count(1)


class _Generation(int):
    """Dynamo adds one to its counter at each compiled call. This begins a new step for its thread."""

    __slots__ = ()

    def __add__(self, other: int) -> "_Generation":
        _counters.value.generation = step = _Generation(next(_numbers))
        return step


class _MarkStepBox:
    @property
    def mark_step_counter(self) -> int:
        return _counters.value.mark_step_counter

    @mark_step_counter.setter
    def mark_step_counter(self, count: int) -> None:
        _counters.value.mark_step_counter = count


@patch.step(
    "torch._inductor.cudagraph_trees: MarkStepBox.mark_step_counter CUDAGraphTreeManager.get_curr_generation "
    "CUDAGraphTreeManager.user_invoked_mark_step",
    "torch._dynamo.mutation_guard: GenerationTracker.generation GenerationTracker.clear",
)
def _counters_per_thread(edits: Edits, trees: ModuleType, mutation_guard: ModuleType) -> None:
    tracker = mutation_guard.GenerationTracker

    def count_as(kind: type[int]) -> None:
        tracker.generation = kind(tracker.generation)

    def clear(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapped(*args, **kwargs)
        count_as(_Generation)

    edits.on_undo(lambda: count_as(int))
    count_as(_Generation)
    edits.wrap(tracker if isinstance(tracker, type) else type(tracker), "clear", clear)
    edits.replace(trees, "MarkStepBox", _MarkStepBox())
    # Each replay calls these two, so they go past the property.
    own, manager = Attribute(_counters, "value"), trees.CUDAGraphTreeManager
    redirect(edits, manager.get_curr_generation, {"GenerationTracker": own, "MarkStepBox": own})
    redirect(edits, manager.user_invoked_mark_step, {"MarkStepBox": own})
