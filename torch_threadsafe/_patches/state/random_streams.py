"""A compile saves the state of the random generators and puts it back afterwards.

That hides the compiler's own draws, but it also rewinds what other threads drew meanwhile, so they get the
same numbers, and the same dropout masks, again. Nothing records who drew. So the state is put back only if
no other thread has run; otherwise the compiler's draws stay spent, which skips numbers but repeats none.
"""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch

from ..._patch import NotNeeded, Patch
from ..._primitives.edits import Edits
from ..._primitives.per_thread import PerThread
from ..._primitives.rewrite import redirect, uses, wrap_in_place
from ..._primitives.threads import Activity
from ..dynamo import cache_miss
from ..groundwork import PER_THREAD

patch = Patch("random_streams", "a compile does not rewind other threads' random numbers", uses=PER_THREAD)

_since_saved: PerThread[Activity | None] = PerThread(None)

WITHOUT_MODES = "torch._C: DisableTorchFunction _DisableTorchDispatch _DisableFuncTorch"


@contextmanager
def without_modes() -> Iterator[None]:
    """For looking at a generator's state, which is a real tensor, in the middle of a trace."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def _nobody_else_ran() -> bool:
    activity = _since_saved.get()
    return activity is None or not activity.others_ran()


def _careful_setter(module: Any) -> Callable[..., None]:
    def set_rng_state(state: torch.Tensor, *device: Any) -> None:
        with without_modes():
            moved = not torch.equal(state, module.get_rng_state(*device))
        if moved and _nobody_else_ran():  # in this order, so that a draw just before is noticed
            module.set_rng_state(state, *device)

    return set_rng_state


def _careful_setstate(state: Any) -> None:
    if random.getstate() != state and _nobody_else_ran():
        random.setstate(state)


def _careful_device_module(device_type: str) -> Any:
    module = torch.get_device_module(device_type)
    return SimpleNamespace(**vars(module) | {"set_rng_state": _careful_setter(module)})


def _setters(*names: str) -> dict[str, object]:
    return {f"torch.{name}.set_rng_state": _careful_setter(getattr(torch, name)) for name in names}


@patch.step("torch._dynamo.utils: preserve_rng_state.__wrapped__", WITHOUT_MODES)
def _backends(edits: Edits, utils: ModuleType) -> None:
    def watched(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        with _since_saved.holding(Activity()):
            yield from original(**arguments)

    preserve, targets = utils.preserve_rng_state.__wrapped__, _setters("random", "cuda", "xpu")
    if uses(preserve, "get_device_module"):
        targets["torch.get_device_module"] = _careful_device_module
    redirect(edits, preserve, targets)
    wrap_in_place(edits, preserve, watched)


@patch.step("torch._dynamo.convert_frame: trace_frame", WITHOUT_MODES)
def _dynamo(edits: Edits, convert_frame: ModuleType) -> None:
    def watched(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _since_saved.holding(Activity()):
            return wrapped(*args, **kwargs)

    # trace_frame is the wrapper that preserve_global_state made.
    targets = _setters("random", "cuda")
    if uses(convert_frame.trace_frame, "setstate"):
        targets["random.setstate"] = _careful_setstate
    redirect(edits, convert_frame.trace_frame, targets)
    edits.wrap(convert_frame, "trace_frame", watched)


@patch.step(
    "torch._dynamo.convert_frame: trace_frame", "random: Random.setstate", needs=[cache_miss.intercept]
)
def _python_generator(edits: Edits, convert_frame: ModuleType) -> None:
    """Dynamo's C++ saves Python's generator before each frame callback and calls `random.setstate` after it.

    We restore the generator ourselves, with care, and then have that one call ignored.
    """
    if uses(convert_frame.trace_frame, "setstate"):
        raise NotNeeded("this torch restores Python's generator from Python")
    edits.replace(cache_miss.cures, "keep_python_random_state", _restoring_python_state)
    wrap_in_place(edits, random.Random.setstate, _ignore_restore_from_cpp)


class _Callback(threading.local):
    """Where the frames below the last callback stood as it returned.

    C++ has no frame. So its call of `setstate` is the one whose calling frame has not moved on since then.
    """

    callers: frozenset[tuple[int, int]] = frozenset()


_callback = _Callback()
_CALLERS_KEPT = 8  # our own frames, and those of a stance, lie in between


@contextmanager
def _restoring_python_state() -> Iterator[None]:
    with _since_saved.holding(Activity()):
        state = random.getstate()
        try:
            yield
        finally:
            _callback.callers = frozenset()
            _careful_setstate(state)
            _callback.callers = frozenset(_positions(sys._getframe(1)))


def _positions(frame: FrameType | None) -> Iterator[tuple[int, int]]:
    for _ in range(_CALLERS_KEPT):
        if frame is not None:
            yield id(frame), frame.f_lasti
            frame = frame.f_back


def _ignore_restore_from_cpp(original: Callable[..., None], /, self: random.Random, state: Any) -> None:
    callers, _callback.callers = _callback.callers, frozenset()
    caller = sys._getframe(1).f_back
    if caller is None or (id(caller), caller.f_lasti) not in callers:
        original(self, state)
