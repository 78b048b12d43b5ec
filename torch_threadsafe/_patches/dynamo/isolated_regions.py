"""A call of an `isolate_recompiles=True` function names its part of the cache in a C global.

Each call saves and restores it. After calls that overlap it names the wrong part, so warm functions are
compiled again. Here each thread keeps its own in Python. The C look-up can still be in another thread's part,
but then `compile_once` finds the graph in the right one.
"""

import threading
from types import ModuleType
from typing import Any

from ..._editing.edits import Edits
from ..._patch import NotNeeded, Patch
from ..groundwork import OUR_FRAMES
from ..groundwork.dynamo_support import is_process_wide

patch = Patch("isolated_regions", "overlapping isolate_recompiles calls stay warm", uses=OUR_FRAMES)

_SHARED = -1


class _Region(threading.local):
    number = _SHARED


@patch.step(
    "torch._dynamo.eval_frame: set_eval_frame_isolate_recompiles_id _next_isolate_recompiles_id",
    "torch._dynamo.convert_frame: get_eval_frame_isolate_recompiles_id",
    since="2.13",
    until="2.15",
)
def _own_region(edits: Edits, eval_frame: Any, convert_frame: ModuleType) -> None:
    set_in_c, numbers = (
        eval_frame.set_eval_frame_isolate_recompiles_id,
        eval_frame._next_isolate_recompiles_id,
    )
    if not is_process_wide(set_in_c, _SHARED - 1, _SHARED):
        raise NotNeeded("this torch keeps the region per thread")
    region, taken_over = _Region(), Edits()

    def set_region(number: int) -> int:
        previous, region.number = region.number, number
        set_in_c(number)
        return previous

    def take_over() -> None:
        if not taken_over.mark():
            taken_over.replace(eval_frame, "set_eval_frame_isolate_recompiles_id", set_region)
            taken_over.replace(convert_frame, "get_eval_frame_isolate_recompiles_id", lambda: region.number)

    def numbered(number: int) -> int:
        take_over()  # so warm calls pay nothing in a program that isolates no function
        return number

    edits.on_undo(taken_over.undo)
    if repr(numbers) != "count(0)":
        take_over()
    edits.replace(eval_frame, "_next_isolate_recompiles_id", map(numbered, numbers))
