"""Each cache hit moves its entry to the front of a C++ list that other threads may be walking.

A walker that had paused in a guard then misses an entry, and a warm function waits for the compile lock or
is compiled again. Here the reordering stops at the first miss in a program that has other threads: that is
before any compile that a warm call could wait for, and `compile_once` makes up for the miss itself. Until
then it stays on, because the order decides which graph runs where two would match.
"""

from types import ModuleType
from typing import Any

from torch._C._dynamo import eval_frame as c_eval_frame

from .._patch import NotNeeded, Patch
from .._primitives.edits import Edits
from .._primitives.frames import Callback, wrap_frame_callback
from .._primitives.threads import other_threads

patch = Patch("warm_lookups", "a cache hit does not make another thread's lookup miss")


@patch.step("torch._dynamo")
def _stop_reordering(edits: Edits, dynamo: ModuleType) -> None:
    if not hasattr(c_eval_frame, "_ExtraState"):
        raise NotNeeded("this torch looks up entries in a snapshot of the cache")
    set_lru_cache = c_eval_frame._set_lru_cache  # type: ignore[attr-defined]
    stopped = False

    def on_miss(callback: Callback, *args: Any) -> Any:
        nonlocal stopped
        if not stopped and other_threads():
            stopped = True
            set_lru_cache(False)
        return callback(*args)

    wrap_frame_callback(edits, on_miss)
    edits.on_undo(lambda: stopped and set_lru_cache(True))
