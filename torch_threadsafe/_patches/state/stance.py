"""`torch.compiler.set_stance` writes one global, whether it is called plainly or used as a `with` block.

One thread's "force_eager" block makes all threads eager, and overlapping blocks leave it so for good. Under
another thread's `skip_guard_eval_unsafe`, a call runs the wrong graph and returns wrong values. Here the
stance is a scoped value: a block or a decorator covers its own work, and a plain call the whole process.
"""

import copy
import dis
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from ..._patch import NotNeeded, Patch
from ..._primitives import scope
from ..._primitives.edits import Edits
from ..._primitives.forks import ForkSafeLock
from ..._primitives.per_thread import this_thread
from ..._primitives.rewrite import Attribute, redirect
from ..._primitives.threads import is_process_wide, other_threads
from ..dynamo import cache_miss
from ..groundwork import SCOPES

patch = Patch("stance", "a set_stance() block covers its own work, a plain call the process", uses=SCOPES)


class _Stances:
    """Stands in for the global stance while any block is open. At other times warm calls pay nothing."""

    def __init__(self, eval_frame: Any) -> None:
        self.scoped: scope.Scoped[Any] = scope.Scoped(eval_frame._stance, self._publish)
        self.before_unsafe: Callable[[], None] = lambda: None
        self.eval_frame = eval_frame

    def __getattr__(self, name: str) -> Any:
        return getattr(self.scoped.get(), name)

    @property
    def current(self) -> Any:
        return self.scoped.get()

    @current.setter
    def current(self, stance: Any) -> None:
        if stance.skip_guard_eval_unsafe:
            self.before_unsafe()
        self.scoped.set(stance)

    def _publish(self) -> None:
        self.eval_frame._stance = self if self.scoped.blocks else self.scoped.shared

    def withdraw(self, manager: Any) -> None:
        """Take back the plain call that constructing `manager` was, now that it turns out to be a block."""
        if (made_in := getattr(manager, "_made_in", None)) is _NOWHERE:
            return
        with scope.lock:
            # Other threads may have constructed theirs meanwhile, and noted this one as the one before.
            before = manager.prev
            while hasattr(before, "_withdrawn_for"):
                before = before._withdrawn_for
            withdrawn, manager.stance = manager.stance, copy.copy(manager.stance)
            withdrawn._withdrawn_for = before
            self.scoped.set_in(made_in, before)

    def restore(self) -> None:
        self.scoped.on_change = lambda: None
        self.eval_frame._stance = self.scoped.shared


_NOWHERE: Any = ...  # unlike a new object, it stays itself when a set_stance is copied
_installed: list[_Stances] = []


@patch.step(
    "torch._dynamo.eval_frame: _stance _set_stance DynamoStance.skip_guard_eval_unsafe",
    "torch._dynamo.decorators: set_stance.__enter__ set_stance.__exit__ set_stance.__call__",
)
def _blocks(edits: Edits, eval_frame: ModuleType, decorators: ModuleType) -> None:
    """`set_stance` takes effect as it is constructed. So it is a plain call, until it is entered."""
    stances, cls = _Stances(eval_frame), decorators.set_stance
    _installed[:] = [stances]
    edits.on_undo(stances.restore)
    redirect(edits, eval_frame._set_stance, {"_stance": Attribute(stances, "current")})

    def construct(wrapped: Any, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if _result_goes_to_with(sys._getframe(1)):  # then other threads need not see it even for an instant
            self._made_in = _NOWHERE
            _without_effect(wrapped, args, kwargs)
        else:
            self._made_in = stances.scoped.holder()
            wrapped(*args, **kwargs)

    def enter(wrapped: Any, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stances.withdraw(self)
        return wrapped(*args, **kwargs)

    def decorate(wrapped: Any, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stances.withdraw(self)
        return _without_effect(wrapped, args, kwargs)

    scope.run_as_block(edits, cls)
    for name, wrapper in (("__init__", construct), ("__enter__", enter), ("__call__", decorate)):
        edits.wrap(cls, name, wrapper)


def _without_effect(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with scope.Block() as block:
        return block.record(functools.partial(function, *args, **kwargs))


def _result_goes_to_with(frame: FrameType | None) -> bool:
    """Whether the very next thing that happens to the result of `frame`'s call is that it is entered."""
    while frame is not None:
        code = frame.f_code.co_code[frame.f_lasti + 2 : frame.f_lasti + 24 : 2]
        following = [dis.opname[op] for op in code if dis.opname[op] != "CACHE"]
        if following[:1] != ["RETURN_VALUE"]:
            return following[:1] == ["BEFORE_WITH"] or following[:2] == ["COPY", "LOAD_SPECIAL"]
        frame = frame.f_back
    return False


@patch.step(
    "torch._dynamo.eval_frame: set_skip_guard_eval_unsafe _is_skip_guard_eval_unsafe_stance",
    needs=[_blocks, cache_miss.intercept],
)
def _skipped_guards(edits: Edits, eval_frame: Any) -> None:
    """Each compiled call copies `skip_guard_eval_unsafe` into a C flag, which all threads' lookups read.

    Raise that flag only while it is right for every thread that makes compiled calls. A thread that asked
    and is refused has its guards checked, which is slower but never wrong. Calls pay for this only once some
    thread has taken the stance.
    """
    set_flag, wanted = eval_frame.set_skip_guard_eval_unsafe, eval_frame._is_skip_guard_eval_unsafe_stance
    if not is_process_wide(set_flag, True, False):
        raise NotNeeded("this torch keeps the flag per thread")
    stances, lock, raised, callers = _installed[0], ForkSafeLock(), False, set[int]()

    def on_call() -> bool:
        nonlocal raised
        skip: bool = wanted()
        caller = this_thread().ident
        with lock:  # a leaf
            if len(callers) < 2:
                callers.add(caller)
            agreed = skip and (len(callers) < 2 or not stances.scoped.blocks)
            if agreed or raised:
                raised = agreed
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

    def refuse() -> None:
        if wanted():  # the C++ raises this itself, but only if the flag is up
            raise RuntimeError(
                "Recompilation triggered with skip_guard_eval_unsafe stance. This usually means that you "
                "have not warmed up your model with enough inputs such that you can guarantee no more "
                "recompilations."
            )

    edits.on_undo(hand_back)
    edits.replace(cache_miss.cures, "refuse_if_guards_are_skipped", refuse)
    stances.before_unsafe = take_over
    if wanted():
        take_over()
