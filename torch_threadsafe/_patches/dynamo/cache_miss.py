"""The path of a cache miss, from top to bottom.

Dynamo's C++ looks each frame up in the cache of its function. If no entry's guards pass, it calls back into
Python, where Dynamo takes the compile lock and compiles. Six patches have something to do before that.
Each fills in its part of `cures`, and `_on_miss` alone decides their order.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any, NamedTuple

from ..._editing.edits import Edits, expect_parameters
from ..._patch import step


class Miss(NamedTuple):
    frame: Any
    callback: Any
    """The `CatchErrorsWrapper` of the `torch.compile` call that is running."""
    state: Any
    """What Dynamo keeps about the function from one compile to the next."""
    compile: Callable[[], Any]
    """Runs Dynamo's own callback, and returns its `ConvertFrameReturn`."""


class Cures:
    """What each patch does on a miss. As long as a patch is not applied, its part does nothing."""

    def __init__(self) -> None:
        self.keep_python_random_state: Callable[[], AbstractContextManager[None]] = nullcontext
        self.stop_reordering_the_cache: Callable[[], None] = lambda: None
        self.refuse_if_guards_are_skipped: Callable[[], None] = lambda: None
        self.answer_inside_fullgraph: Callable[[Miss], Any] = lambda miss: None
        self.answer_in_background: Callable[[Miss], Any] = lambda miss: None
        self.compile_once: Callable[[Miss], Any] = lambda miss: miss.compile()
        self.note_devices: Callable[[Any, Any], None] = lambda frame, result: None
        self.count_for_fullgraph: Callable[[Any], None] = lambda result: None


cures = Cures()


def _on_miss(miss: Miss, in_skipped_file: bool) -> Any:
    # The C++ rewinds Python's generator after every callback, even one that compiles nothing.
    with cures.keep_python_random_state():  # random_streams
        cures.stop_reordering_the_cache()  # warm_lookups
        if in_skipped_file:  # Dynamo answers these at once and without the lock, and so must we
            return miss.compile()
        cures.refuse_if_guards_are_skipped()  # stance
        if (answer := cures.answer_inside_fullgraph(miss)) is not None:  # fullgraph
            return answer
        if (answer := cures.answer_in_background(miss)) is not None:  # background: never waits for the lock
            return answer
        result = cures.compile_once(miss)  # compile_once: takes the lock, looks again, and only then compiles
        cures.note_devices(miss.frame, result)  # compile_once
        cures.count_for_fullgraph(result)  # fullgraph
        return result


@step(
    "cache_miss",
    "torch._dynamo.convert_frame: CatchErrorsWrapper.__call__ ConvertFrameReturn",
    "torch._dynamo.trace_rules: check",
    "torch._dynamo.decorators: _nonrecursive_disable_wrapper_code",
)
def intercept(edits: Edits, convert_frame: ModuleType, rules: ModuleType, decorators: ModuleType) -> None:
    dynamos_own = convert_frame.CatchErrorsWrapper.__call__
    expect_parameters(dynamos_own, "self", "frame", "cache_entry", "frame_state")
    check_takes_frame = "frame" in inspect.signature(rules.check).parameters

    @functools.wraps(dynamos_own)
    def __call__(self: Any, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        # Dynamo recognises disable(recursive=False) by the frame that called its own, and ours is now in
        # between. Answering here also spares every warm call of such a function the compile lock.
        if sys._getframe(1).f_code is decorators._nonrecursive_disable_wrapper_code:
            result = convert_frame.ConvertFrameReturn(apply_to_code=False)
            if not hasattr(self, "_handle_skip"):
                return result
            result.skip_reason = "tracing is non-recursively disabled for this frame"
            return self._handle_skip(result, frame)
        miss = Miss(
            frame, self, frame_state, functools.partial(dynamos_own, self, frame, cache_entry, frame_state)
        )
        return _on_miss(miss, rules.check(frame.f_code, **({"frame": frame} if check_takes_frame else {})))

    edits.replace(convert_frame.CatchErrorsWrapper, "__call__", __call__)
