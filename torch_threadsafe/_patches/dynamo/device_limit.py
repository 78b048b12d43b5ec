"""A graph is for one device, and `recompile_limit` counts the graphs of all devices together.

So threads that each run a copy of a model on a GPU of their own use it up between them: on eight GPUs, every
second shape runs eagerly. Here a call counts only the graphs for the devices of its arguments, as it would
alone. `accumulated_recompile_limit` still counts all.
"""

from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._core.attributes import swapped
from ..._editing.edits import Edits, expect_parameters
from . import cache_miss
from .compile_once import patch


def devices_of(frame: Any) -> set[torch.device]:
    """Those of the tensors among the arguments, and in the plain containers among them."""
    values = list(frame.f_locals.values())
    for value in tuple(values):
        if type(value) in (tuple, list, dict):
            values += value.values() if type(value) is dict else value
    with torch._C.DisableTorchFunction():
        return {value.device for value in values if issubclass(type(value), torch.Tensor)}


@patch.step(
    "torch._dynamo.convert_frame: compute_cache_size",
    "torch._dynamo.cache_size: _has_same_id_matched_objs",
    "torch._dynamo.cache_size: CacheSizeRelevantForFrame.num_cache_entries_with_same_id_matched_objs",
    "torch._C: DisableTorchFunction",
    needs=[cache_miss.intercept],
)
def _limit_for_each_device(edits: Edits, convert_frame: ModuleType, cache_size: ModuleType) -> None:
    has_same_objects = cache_size._has_same_id_matched_objs

    def note(frame: Any, result: Any) -> None:
        if result.guarded_code is not None:
            result.guarded_code.guard_manager._threadsafe_devices = devices_of(frame)

    def counts(frame: Any, entry: Any) -> bool:
        own = devices_of(frame)
        theirs = getattr(entry.guard_manager, "_threadsafe_devices", own)
        return theirs == own and has_same_objects(frame, entry)

    def compute(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        size = wrapped(*args, **kwargs)
        if size.num_cache_entries_with_same_id_matched_objs and context.is_threaded():
            with swapped(cache_size, "_has_same_id_matched_objs", counts):
                own = wrapped(*args, **kwargs).num_cache_entries_with_same_id_matched_objs
            # Never none, so that it is still a recompile for the logs and for `error_on_recompile`.
            size.num_cache_entries_with_same_id_matched_objs = max(own, 1)
        return size

    expect_parameters(has_same_objects, "frame", "cache_entry")
    edits.replace(cache_miss.cures, "note_devices", note)
    edits.wrap(convert_frame, "compute_cache_size", compute)
