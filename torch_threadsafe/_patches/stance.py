"""`torch.compiler.set_stance` writes one global, whether it is called plainly or used as a `with` block.

One thread's "force_eager" block makes all threads eager, overlapping blocks leave it so for good, and under
another thread's `skip_guard_eval_unsafe` a call runs the wrong graph and returns wrong values. Here a block
or a decorator applies to its own thread, and a plain call to the whole process.
"""

import dis
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from .._patch import Patch
from .._primitives.edits import Edits
from .._primitives.forks import ForkSafeLock
from .._primitives.frames import Callback, in_skipped_file, wrap_frame_callback
from .._primitives.per_thread import PerThread
from .._primitives.rewrite import Attribute, redirect
from .._primitives.threads import in_backward, is_foreign, other_threads

patch = Patch("stance", "a set_stance() block applies to its own thread, a plain call to all")


class _Stances:
    """Stands in for the global stance while any thread has one of its own, and costs nothing otherwise."""

    def __init__(self, eval_frame: Any) -> None:
        self.shared = eval_frame._stance
        self.threads_with_own = 0
        self.own: PerThread[Any] = PerThread(None)
        self.lock = ForkSafeLock()  # protects these and the C flag; a leaf
        self.before_unsafe: Callable[[], None] = lambda: None
        self._eval_frame = eval_frame

    def __getattr__(self, name: str) -> Any:
        return getattr(self.current, name)

    @property
    def current(self) -> Any:
        return self.own.get() or self.shared

    @current.setter
    def current(self, stance: Any) -> None:
        self.change(own=stance)

    def change(self, own: Any, shared: Any = None) -> None:
        with self.lock:
            if own is not None and own.skip_guard_eval_unsafe:  # every stance begins as a thread's own
                self.before_unsafe()
            self.shared = shared or self.shared
            self.threads_with_own += (own is not None) - (self.own.get() is not None)
            self._eval_frame._stance = self  # first, so that no thread's own stance is ever missed
            self.own.set(own)
            if not self.threads_with_own:
                self._eval_frame._stance = self.shared


@patch.step("torch._dynamo", "torch._dynamo.eval_frame", "torch._dynamo.decorators")
def _scope_blocks(edits: Edits, dynamo: ModuleType, eval_frame: ModuleType, decorators: ModuleType) -> None:
    stances = _Stances(eval_frame)

    # set_stance takes effect when it is constructed, before it is known whether a block follows.
    def construct(wrapped: Any, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._outer, self._displaced, self._unused = stances.own.get(), None, None
        wrapped(*args, **kwargs)
        if self._outer is not None:
            return  # inside a block, and so over when that is
        if _ends_statement(sys._getframe(1)):
            self._displaced = stances.shared
            stances.change(own=None, shared=self.stance)
        else:
            self._unused = weakref.finalize(self, stances.change, None, self.stance)

    def becomes_block(self: Any) -> None:
        if getattr(self, "_unused", None):
            self._unused.detach()
        if getattr(self, "_displaced", None) and stances.shared is self.stance:
            stances.change(own=self.stance, shared=self._displaced)

    def enter(wrapped: Any, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        becomes_block(self)
        return wrapped(*args, **kwargs)

    def leave(wrapped: Any, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        becomes_block(self)
        result = wrapped(*args, **kwargs)
        if hasattr(self, "_outer"):
            stances.change(own=self._outer)
        else:  # made before install()
            stances.change(own=None, shared=self.prev)
        return result

    redirect(edits, eval_frame._set_stance, {"_stance": Attribute(stances, "current")})
    edits.on_undo(lambda: setattr(eval_frame, "_stance", stances.current))
    for name, wrapper in (
        ("__init__", construct),
        ("__enter__", enter),
        ("__exit__", leave),
        ("__call__", leave),
    ):
        edits.wrap(decorators.set_stance, name, wrapper)
    _skip_guards_only_if_all_agree(edits, eval_frame, stances)


def _ends_statement(frame: FrameType | None) -> bool:
    """Whether the value of the call that `frame` is making will just be dropped or stored."""
    while frame is not None:
        names = (dis.opname[op] for op in frame.f_code.co_code[frame.f_lasti + 2 :: 2])
        following = next(name for name in names if name not in ("CACHE", "EXTENDED_ARG"))
        if following != "RETURN_VALUE":
            return following.startswith(("POP_TOP", "STORE_", "PRINT_EXPR", "CALL_INTRINSIC_1"))
        frame = frame.f_back
    return True


class _GuardSkipping(threading.local):
    raised = False  # whether this thread last raised the flag, in case that is per thread


def _skip_guards_only_if_all_agree(edits: Edits, eval_frame: Any, stances: _Stances) -> None:
    """Each compiled call copies `skip_guard_eval_unsafe` into a C flag, which all threads' lookups read.

    Raise that flag only while it is right for every thread that makes compiled calls. A thread that asked
    and is refused has its guards checked, which is slower but never wrong. Calls pay for this only once some
    thread has taken the stance.
    """
    set_flag, wanted = eval_frame.set_skip_guard_eval_unsafe, eval_frame._is_skip_guard_eval_unsafe_stance
    here, raised, callers = _GuardSkipping(), False, set[int]()

    def on_call() -> bool:
        nonlocal raised
        skip: bool = wanted()
        with stances.lock:
            if len(callers) < 2 and not (in_backward() and is_foreign(threading.current_thread())):
                callers.add(threading.get_ident())
            agreed = skip and (len(callers) < 2 or not stances.threads_with_own)
            if agreed or raised or here.raised:
                raised = here.raised = agreed
                set_flag(agreed)
        return skip

    def take_over() -> None:
        if eval_frame._is_skip_guard_eval_unsafe_stance is wanted:
            callers.update(other_threads(), [threading.get_ident()])  # any may be inside a call already
            eval_frame._is_skip_guard_eval_unsafe_stance = on_call
            eval_frame.set_skip_guard_eval_unsafe = bool

    def hand_back() -> None:
        eval_frame._is_skip_guard_eval_unsafe_stance, eval_frame.set_skip_guard_eval_unsafe = wanted, set_flag
        set_flag(False)

    def on_miss(callback: Callback, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        if wanted() and not in_skipped_file(frame):
            raise RuntimeError(
                "Recompilation triggered with skip_guard_eval_unsafe stance. Warm the model up with all its "
                "inputs before taking this stance."
            )
        return callback(frame, cache_entry, frame_state)

    edits.on_undo(hand_back)
    wrap_frame_callback(edits, on_miss)
    stances.before_unsafe = take_over
    if wanted():
        take_over()
