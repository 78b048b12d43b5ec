"""A compile also saves the state of Python's `random` and puts it back, over other threads' draws.

That is meant to hide the compiler's own draws. Once there has been a second thread, the compiler here draws
from a copy, and nothing is put back.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from ..._core import context
from ..._core.attributes import swapped
from ..._core.slot import PerThread
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import redirect, uses, wrap_in_place
from ..._patch import NotNeeded
from ..dynamo import cache_miss
from .seeding import patch

_GLOBAL: random.Random = random._inst  # type: ignore[attr-defined]
_FUNCTIONS = [name for name in random.__all__ if getattr(getattr(random, name), "__self__", None) is _GLOBAL]

_copy: PerThread[random.Random | None] = PerThread(None)  # during a compile beside other threads


@contextmanager
def _compiling() -> Iterator[bool]:
    """Yield whether the compiler has a copy."""
    copy = None
    if context.is_threaded():
        copy = random.Random(0)
        copy.setstate(_GLOBAL.getstate())
    with _copy.holding(copy):
        yield copy is not None


@patch.step("torch._dynamo.output_graph: OutputGraph.call_user_compiler")
def _python_in_backends(edits: Edits, output_graph: ModuleType) -> None:
    """Not while Dynamo traces: it knows the functions of `random` by their identity."""

    def call(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as swaps:
            for name in _FUNCTIONS if (copy := _copy.get()) else ():
                swaps.enter_context(swapped(random, name, getattr(copy, name)))
            return wrapped(*args, **kwargs)

    edits.wrap(output_graph.OutputGraph, "call_user_compiler", call)


@patch.step("torch._dynamo.variables.user_defined: call_random_fn")
def _python_examples(edits: Edits, user_defined: ModuleType) -> None:
    """Dynamo calls a traced function of `random` for an example of its result, and notes it for run time."""

    def call(original: Callable[..., Any], /, tx: Any, fn: Any, **rest: Any) -> Any:
        if not ((copy := _copy.get()) and getattr(fn, "__self__", None) is _GLOBAL):
            return original(tx, fn, **rest)
        if _GLOBAL in tx.output.side_effects:  # Dynamo then follows the state itself, and calls nothing
            return original(tx, fn, **rest)
        stand_in = getattr(copy, fn.__name__)
        result, calls = original(tx, stand_in, **rest), tx.output.random_calls
        calls[:] = [(fn if noted is stand_in else noted, *arguments) for noted, *arguments in calls]
        return result

    expect_parameters(user_defined.call_random_fn, "tx", "fn")
    wrap_in_place(edits, user_defined.call_random_fn, call)


@patch.step("torch._dynamo.convert_frame: trace_frame")
def _python_restored_in_python(edits: Edits, convert_frame: ModuleType) -> None:
    if not uses(convert_frame.trace_frame, "setstate"):
        raise NotNeeded("this torch restores Python's generator from C++")

    def trace(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _compiling():
            return wrapped(*args, **kwargs)

    def restore(state: Any) -> None:
        (_copy.get() or _GLOBAL).setstate(state)

    redirect(edits, convert_frame.trace_frame, {"random.setstate": restore})
    edits.wrap(convert_frame, "trace_frame", trace)


@patch.step(
    "torch._dynamo.convert_frame: trace_frame",
    "random: Random.getstate Random.setstate",
    needs=[cache_miss.intercept],
)
def _python_generator(edits: Edits, convert_frame: ModuleType) -> None:
    """Dynamo's C++ saves the state before each frame callback and calls `random.setstate` after it."""
    if uses(convert_frame.trace_frame, "setstate"):
        raise NotNeeded("this torch restores Python's generator from Python")
    edits.replace(cache_miss.cures, "keep_python_random_state", _callback_with_a_copy)
    wrap_in_place(edits, random.Random.getstate, _note_saved_state)
    wrap_in_place(edits, random.Random.setstate, _ignore_restore_from_cpp)


class _States(threading.local):
    saved: Any = None
    """What `random.getstate()` last gave this thread. As a callback begins, the C++ has just asked."""
    ignored: Any = None


_states = _States()


@contextmanager
def _callback_with_a_copy() -> Iterator[None]:
    saved_by_cpp, _states.saved = _states.saved, None
    with _compiling() as has_copy:
        try:
            yield
        finally:
            _states.ignored = saved_by_cpp if has_copy else None


def _note_saved_state(original: Callable[..., Any], /, self: random.Random) -> Any:
    state = original(self)
    if self is _GLOBAL:
        _states.saved = state
    return state


def _ignore_restore_from_cpp(original: Callable[..., None], /, self: random.Random, state: Any) -> None:
    ignored, _states.ignored = _states.ignored, None
    if state is not ignored or state is None:
        original(self, state)
