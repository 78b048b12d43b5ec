"""Each cache hit moves its entry to the front of a C++ list that other threads may be walking.

A thread that had paused in a guard then misses an entry, so a warm function waits for the compile lock or is
compiled again. Here the reordering is switched off when a second thread misses the cache, and `compile_once`
finds its entry again. Until then it stays on, because it decides which graph runs where two would match.
"""

from types import ModuleType

from ..._core.context import here
from ..._editing.edits import Edits
from ..._patch import Patch
from ..groundwork import OUR_FRAMES
from ..groundwork.dynamo_support import C_EVAL_FRAME
from . import cache_miss

patch = Patch("warm_lookups", "a cache hit does not make another thread's lookup miss", uses=OUR_FRAMES)


# A torch that does not hand out its `_ExtraState` walks a snapshot of the list.
@patch.step(f"{C_EVAL_FRAME}: _set_lru_cache _ExtraState", until="2.15", needs=[cache_miss.intercept])
def _stop_reordering(edits: Edits, c_eval_frame: ModuleType) -> None:
    stopped, first = False, None

    def stop_in_company() -> None:
        nonlocal stopped, first
        first = first or here()
        if not stopped and here() is not first:
            stopped = True
            c_eval_frame._set_lru_cache(False)

    edits.replace(cache_miss.cures, "stop_reordering_the_cache", stop_in_company)
    edits.on_undo(lambda: stopped and c_eval_frame._set_lru_cache(True))
