"""Each cache hit moves its entry to the front of a C++ list that other threads may be walking.

A walker that had paused in a guard then misses an entry, and a warm function is compiled again. Here the
reordering stops once a second thread makes a compiled call. Until then it stays on, because the order
decides which graph runs where two would match, and a program with one thread must keep its graphs.
"""

from threading import get_ident
from types import ModuleType
from typing import Any

from torch._C._dynamo import eval_frame as c_eval_frame

from .._patch import NotNeeded, Patch
from .._primitives.edits import Edits
from .._primitives.threads import Callers

patch = Patch("warm_lookups", "a cache hit does not make another thread's lookup miss")


@patch.step("torch._dynamo.eval_frame")
def _stop_reordering(edits: Edits, eval_frame: ModuleType) -> None:
    if not hasattr(c_eval_frame, "_ExtraState"):
        raise NotNeeded("this torch looks up entries in a snapshot of the cache")
    set_lru_cache = c_eval_frame._set_lru_cache  # type: ignore[attr-defined]
    callers = Callers(on_second=lambda: set_lru_cache(False))

    # Any function that each compiled call runs once, before its lookup, would do.
    wants_no_guards = eval_frame._is_skip_guard_eval_unsafe_stance

    def on_call() -> Any:
        if not callers.several and get_ident() != callers.only:
            callers.note()
        return wants_no_guards()

    edits.replace(eval_frame, "_is_skip_guard_eval_unsafe_stance", on_call)
    edits.on_undo(lambda: callers.several and set_lru_cache(True))
