"""Makes a function of a module or class scoped, for code that replaces it by plain assignment.

`swap` needs the assigning code to be rewritten. Here the assignment itself is caught, by a data descriptor on
the type of its target, so the code can be anybody's. While no block has replaced the function, the target's
dict holds the function itself.

The type of `nn.Module` is `type`, and Python lets no class change that. A metaclass would not do anyway,
since it conflicts with `ABCMeta` in users' classes. So the descriptor goes into the dict of `type`, where it
leaves every other class behaving as before.
"""

import functools
import gc
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from .._patch import Unrecognised
from . import scope, swap
from .edits import Edits
from .hand_written import HandSwapped
from .module_globals import PerThreadModule

_ABSENT: Any = object()


class _Watched:
    """One function. `swap` uses it too, in place of a dispatcher of its own."""

    original = as_read = _ABSENT

    def __init__(self, edits: Edits, target: Any, name: str, on_change: Callable[[], object]) -> None:
        self.function = scope.Scoped(vars(target)[name], on_change)
        self.for_dynamo = self.function.shared
        self.assign = HandSwapped(
            self.function, self.function.get, self._publish, self._begin, frozenset([name, "setattr"])
        ).assign
        swap.share(edits, target, name, self)

    def _publish(self, value: Any) -> None:
        self.function.set_in(None, value)

    def _begin(self, value: Any) -> tuple[scope.Block, Callable[[], None]]:
        block = scope.Block({self.function: value})
        return block, block.end


def watch_functions(edits: Edits, module: ModuleType, names: Iterable[str]) -> None:
    class Watched(PerThreadModule):
        pass

    def watch(name: str) -> None:
        def assign(_: object, value: Any) -> None:
            watched.assign(value)

        def delete(_: object) -> None:
            del vars(module)[name]

        def refresh() -> None:
            vars(module)[name] = watched.function.shared
            setattr(Watched, name, in_use if watched.function.blocks else at_rest)

        # Without a `__get__`, reading goes straight to the module's dict.
        at_rest = type("Setter", (), {"__set__": staticmethod(assign), "__delete__": staticmethod(delete)})()
        in_use = property(lambda _: watched.function.get(), assign, delete)
        watched = _Watched(edits, module, name, refresh)
        refresh()

    if type(module) is not ModuleType:
        raise Unrecognised(f"{module.__name__} is a {type(module).__name__}")
    for name in names:
        watch(name)
    module.__class__ = Watched
    edits.on_undo(lambda: setattr(module, "__class__", ModuleType))


def watch_method(edits: Edits, cls: type, name: str) -> None:
    @functools.wraps(vars(cls)[name])
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # it cannot trace the look-up
            return watched.function.shared(*args, **kwargs)
        return watched.function.get()(*args, **kwargs)

    def refresh() -> None:
        _store(cls, name, dispatch if watched.function.blocks else watched.function.shared)

    class OnEveryClass:
        def __get__(self, owner: type | None, _: object = None) -> Any:
            for base in getattr(owner, "__mro__", ()):
                if (value := vars(base).get(name, _ABSENT)) is not _ABSENT:
                    value = watched.function.get() if value is dispatch else value
                    bind = getattr(type(value), "__get__", None)
                    return bind(value, None, owner) if bind else value
            raise AttributeError(f"type object {(owner or type).__name__!r} has no attribute {name!r}")

        def __set__(self, owner: type, value: Any) -> None:
            if owner is cls and value is not dispatch:
                watched.assign(value)
            else:
                _store(owner, name, value)

        def __delete__(self, owner: type) -> None:
            if name not in vars(owner):
                raise AttributeError(f"type object {owner.__name__!r} has no attribute {name!r}")
            _store(owner, name, _ABSENT)

    def remove() -> None:
        del _dict_of(type)[name]
        _forget_look_ups(cls)
        setattr(cls, name, watched.function.shared)

    if name in vars(type):
        raise Unrecognised(f"type.{name} exists already")
    watched = _Watched(edits, cls, name, refresh)
    _dict_of(type)[name] = _descriptors[name] = OnEveryClass()
    _forget_look_ups(cls)
    edits.on_undo(remove)


_descriptors: dict[str, object] = {}  # Python's caches refer to them without owning them


def _dict_of(cls: type) -> dict[str, Any]:
    """The dict that `vars(cls)` is a read-only view of."""
    return gc.get_referents(vars(cls))[0]  # type: ignore[no-any-return]


def _store(cls: type, name: str, value: Any) -> None:
    """What `setattr` would do without the descriptor."""
    previous = vars(cls).get(name)  # has to outlive the caches that refer to it
    if value is _ABSENT:
        del _dict_of(cls)[name]
    else:
        _dict_of(cls)[name] = value
    _invalidate(cls)
    del previous


def _invalidate(cls: type) -> None:
    """Any assignment makes Python forget what it has cached about a class and its subclasses."""
    type.__setattr__(cls, "__doc__", vars(cls).get("__doc__"))


def _forget_look_ups(cls: type) -> None:
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    _invalidate(cls)
