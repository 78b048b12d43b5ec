"""`torch.compiler.set_stance` writes one global, whether it is called plainly or used as a `with` block.

One thread's "force_eager" block makes all threads eager, and overlapping blocks leave it so for good. Under
another thread's `skip_guard_eval_unsafe`, a call runs the wrong graph and returns wrong values. Here the
stance is a scoped value: a block or a decorator covers its own work, and a plain call the whole process.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._core import context
from ..._core.context import Block, here
from ..._core.locks import new_lock
from ..._core.slot import Slot, run_as_block
from ..._editing.edits import Edits
from ..._editing.rewrite import Attribute, redirect, wrap_in_place
from ..._patch import NotNeeded, Patch
from ..dynamo import cache_miss
from ..dynamo.contexts import another_thread_is_in_a_compiled_call
from ..groundwork import SCOPES
from ..groundwork.dynamo_support import is_process_wide

patch = Patch("stance", "a set_stance() block covers its own work, a plain call the process", uses=SCOPES)


class _Stances:
    """Stands in for the global stance while any block is open. At other times warm calls pay nothing."""

    def __init__(self, eval_frame: Any) -> None:
        self.scoped: Slot[Any] = Slot(eval_frame._stance, self._publish)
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

    def publish(self, manager: Any) -> None:
        """Make the plain call that constructing `manager` is."""
        stance = manager.stance
        stance = _Unconfirmed(manager) if stance.skip_guard_eval_unsafe else copy.copy(stance)
        _published[manager] = self.scoped.holder(), stance
        self.current = stance

    def withdraw(self, manager: Any) -> None:
        """Take that call back, now that it turns out to be a block."""
        if (published := _published.get(manager)) is None:
            return
        with context.lock:
            # Other threads may have constructed theirs meanwhile, and noted this one as the one before.
            before = manager.prev
            while hasattr(before, "_withdrawn_for"):
                before = before._withdrawn_for
            published[1]._withdrawn_for = before
            self.scoped.set_in(published[0], before)

    def restore(self) -> None:
        self.scoped.on_change = lambda: None
        self.eval_frame._stance = self.scoped.shared


class _Unconfirmed:
    """A stance that skips guards, and may be about to turn out a block.

    That would give other threads wrong values. So their guards are checked until it is plainly none: until
    its result has been dropped, or its thread has handed over.
    """

    def __init__(self, manager: Any) -> None:
        self.stance, self.backend = manager.stance.stance, manager.stance.backend
        self._manager, self._context, self._made_at = weakref.ref(manager), here(), context.tick()

    @property
    def skip_guard_eval_unsafe(self) -> bool:
        return self._manager() is None or self._context is here() or self._context.sent_at > self._made_at


_installed: list[_Stances] = []
_published: weakref.WeakKeyDictionary[Any, tuple[Block | None, Any]] = weakref.WeakKeyDictionary()


@patch.step(
    "torch._dynamo.eval_frame: _stance _set_stance DynamoStance.skip_guard_eval_unsafe",
    "torch._dynamo.decorators: set_stance.__enter__ set_stance.__exit__ set_stance.__call__",
    "torch._dynamo.decorators: set_stance.clone",
)
def _blocks(edits: Edits, eval_frame: ModuleType, decorators: ModuleType) -> None:
    """`set_stance` takes effect as it is constructed. So it is a plain call, until it is entered."""
    stances, cls = _Stances(eval_frame), decorators.set_stance
    _installed[:] = [stances]
    edits.on_undo(stances.restore)
    redirect(edits, eval_frame._set_stance, {"_stance": Attribute(stances, "current")})

    def construct(wrapped: Any, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with context.lock:
            _without_effect(wrapped, args, kwargs)
            if here().recording is None:
                stances.publish(self)

    def clone(original: Callable[..., Any], /, self: Any) -> Any:
        """Each call of a decorated function enters one of these."""
        return _without_effect(original, (self,), {})

    def enter(wrapped: Any, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stances.withdraw(self)
        return wrapped(*args, **kwargs)

    def decorate(wrapped: Any, self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stances.withdraw(self)
        return _without_effect(wrapped, args, kwargs)

    run_as_block(edits, cls)
    for name, wrapper in (("__init__", construct), ("__enter__", enter), ("__call__", decorate)):
        edits.wrap(cls, name, wrapper)
    wrap_in_place(edits, cls.clone, clone)


def _without_effect(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with Block() as block:
        return block.record(functools.partial(function, *args, **kwargs))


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
    stances, lock, raised, callers = _installed[0], new_lock(), False, set[int]()

    def on_call() -> bool:
        nonlocal raised
        skip: bool = wanted()
        caller = here().ident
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
            callers.update([here().ident, *[0] * another_thread_is_in_a_compiled_call()])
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
