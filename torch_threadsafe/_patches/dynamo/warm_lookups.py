"""Each cache hit moves its entry to the front of a C++ list that other threads may be walking.

A thread that had paused in a guard then misses an entry, so a warm function waits for the compile lock or is
compiled again. Here the reordering is switched off at the first miss in a program that has other threads.
That is early enough: there was no compile to wait for before it, and `compile_once` finds the entry again.
A program with one thread keeps the reordering, because it decides which graph runs where two would match.
"""

from types import ModuleType

from ..._patch import Patch
from ..._primitives.edits import Edits
from ..._primitives.threads import other_threads
from ..groundwork import OUR_FRAMES
from ..groundwork.dynamo_support import C_EVAL_FRAME
from . import cache_miss

patch = Patch("warm_lookups", "a cache hit does not make another thread's lookup miss", uses=OUR_FRAMES)


# A torch that does not hand out its `_ExtraState` walks a snapshot of the list.
@patch.step(f"{C_EVAL_FRAME}: _set_lru_cache _ExtraState", until="2.15", needs=[cache_miss.intercept])
def _stop_reordering(edits: Edits, c_eval_frame: ModuleType) -> None:
    stopped = False

    def stop_in_company() -> None:
        nonlocal stopped
        if not stopped and other_threads():
            stopped = True
            c_eval_frame._set_lru_cache(False)

    edits.replace(cache_miss.cures, "stop_reordering_the_cache", stop_in_company)
    edits.on_undo(lambda: stopped and c_eval_frame._set_lru_cache(True))
