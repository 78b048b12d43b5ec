"""All of accelerate's objects share three dicts: `PartialState`, `AcceleratorState` and `GradientState`.

Training runs in different threads, transformers' `Trainer` included, then accumulate over each other's number
of batches and drop optimiser steps. Each new `TrainingArguments` empties two of the dicts under all runs.

Here a thread that begins a run gets dicts of its own, unless it had begun the one before. They follow its
hand-overs, and the `Accelerator` takes them to whichever thread prepares a model with it.
"""

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._core import context
from .._core.context import Context, here
from .._core.locks import new_lock
from .._editing.edits import Edits
from .._editing.rewrite import wrap_in_place
from .._patch import NotNeeded, Patch
from .._patches.groundwork import SCOPES

patch = Patch(
    "accelerate_state", "training runs in different threads each have accelerate's state", uses=SCOPES
)

_Call = Callable[..., Any]
_CLASSES = ("PartialState", "AcceleratorState", "GradientState")
_PREPARING = ("prepare", "prepare_model", "prepare_optimizer", "prepare_scheduler", "prepare_data_loader")
_lock = new_lock()  # held while the dicts are filled, emptied or copied


class _Run:
    latest: "_Run"
    """For the threads that no run has reached."""

    def __init__(self, owner: Context, dicts: dict[str, dict[str, Any]]) -> None:
        self.owner, self.dicts = owner, dicts

    @staticmethod
    def of_caller() -> "_Run":
        return here().inherited.get(_Run) or _Run.latest

    def continue_here(self) -> "_Run":
        """Make this the caller's run, or a copy if it is another thread's."""
        caller, run = here(), self
        with _lock:
            if self.owner is not caller:
                run = _Run(caller, {name: shared.copy() for name, shared in self.dicts.items()})
                if gradients := run.dicts["GradientState"]:
                    gradients.update(plugin_kwargs=dict(gradients["plugin_kwargs"]))
            caller.inherited, _Run.latest = caller.inherited | {_Run: run}, run
        return run


class _CallersDict:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> dict[str, Any]:
        return _Run.of_caller().dicts[self._name]


@patch.step(
    f"accelerate.state: {' '.join(f'{name}._shared_state {name}._reset_state' for name in _CLASSES)}",
    f"accelerate.accelerator: {' '.join(f'Accelerator.{name}' for name in _PREPARING)}",
)
def _runs(edits: Edits, state: ModuleType, accelerator: ModuleType) -> None:
    classes = {name: getattr(state, name) for name in _CLASSES}
    if type(vars(state.PartialState)["_shared_state"]) is not dict:
        raise NotNeeded("this accelerate keeps its state per thread")
    _Run.latest = _Run(context.main, {name: cls._shared_state for name, cls in classes.items()})
    runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()

    def locked(original: _Call, /, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            return original(*args, **kwargs)

    def reset(original: _Call, /, **arguments: Any) -> Any:
        _Run.of_caller().continue_here()
        return locked(original, **arguments)

    def build(original: _Call, /, self: Any, **arguments: Any) -> Any:
        earlier = _Run.of_caller()
        runs[self] = run = earlier.continue_here()
        if run is not earlier:  # which may be half-way through an epoch
            run.dicts["GradientState"].clear()
        return original(self, **arguments)

    def prepare(original: _Call, /, self: Any, *args: Any, **kwargs: Any) -> Any:
        if (earlier := runs.get(self)) is not None and (run := earlier.continue_here()) is not earlier:
            runs[self] = run
            self.state.__dict__ = run.dicts["AcceleratorState"]
            for user in (self, *self._optimizers, *self._schedulers, *self._dataloaders):
                if "gradient_state" in vars(user):
                    user.gradient_state.__dict__ = run.dicts["GradientState"]
        return original(self, *args, **kwargs)

    for name, cls in classes.items():
        edits.replace(cls, "_shared_state", _CallersDict(name))
        wrap_in_place(edits, cls.__init__, locked)
        wrap_in_place(edits, cls._reset_state, reset)
    wrap_in_place(edits, accelerator.Accelerator.__init__, build)
    for name in _PREPARING:
        wrap_in_place(edits, getattr(accelerator.Accelerator, name), prepare)
