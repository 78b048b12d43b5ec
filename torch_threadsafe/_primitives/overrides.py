"""Makes a compiler option's `user_override` per thread, for a torch that has it as a plain attribute.

Warm calls read options, and most options are never overridden. So the property that looks up the thread's
value is on a subclass, which an option's entry is given at its first override.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils._config_module import _UNSET_SENTINEL as _UNSET
from torch.utils._config_module import _ConfigEntry

from .edits import Edits
from .per_thread import PerThread, own_values


class _OverriddenEntry(_ConfigEntry):
    user_override = property(
        lambda entry: entry._per_thread.get(), lambda entry, value: entry._per_thread.set(value)
    )


_overridden: list[Any] = []  # they keep their cells across uninstall(), as compiled functions do


def make_overrides_per_thread(edits: Edits, config_class: type) -> None:
    edits.on_undo(lambda: _set_classes(_ConfigEntry))
    edits.add(_ConfigEntry, "__setattr__", _set_attribute)
    edits.replace(config_class, "_make_closure_patcher", _make_closure_patcher)
    _set_classes(_OverriddenEntry)


def _set_classes(cls: type) -> None:
    for entry in _overridden:
        entry.__class__ = cls


def _set_attribute(entry: Any, name: str, value: Any) -> None:
    if name == "user_override":
        _cell(entry).set(value)
    else:
        object.__setattr__(entry, name, value)


def _cell(entry: Any) -> Any:
    if type(entry) is not _OverriddenEntry:  # two threads may both come here, and get the same cell
        vars(entry).setdefault("_per_thread", PerThread(_UNSET))
        _overridden.append(entry)
        entry.__class__ = _OverriddenEntry
    return entry._per_thread


def _make_closure_patcher(config: Any, **changes: Any) -> Callable[[], Callable[[], None]]:
    """How `dynamic=` is applied on each warm call. Going through the entries would be noticeably slower."""
    overrides = {_cell(config._config[name]): value for name, value in changes.items()}

    def change() -> Callable[[], None]:
        values, earlier = own_values(), {}
        for cell in overrides:
            earlier[cell] = values.get(cell, _UNSET)
        values.update(overrides)
        return functools.partial(values.update, earlier)

    return change
