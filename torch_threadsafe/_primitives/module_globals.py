"""Puts a scoped or per-thread value in the place of a module's global.

A global is reached in two ways, and both are covered. For `module.name`, the module is given a class on
which the name is a property. The module's own functions use the bare name, and are redirected to that
property.
"""

import importlib
from collections.abc import Callable, Collection, Sized
from types import ModuleType
from typing import Any

from . import scope
from .edits import Edits
from .per_thread import PerThread, this_thread
from .rewrite import Attribute, functions_of, names_in, redirect
from .threads import other_threads


class PerThreadModule(ModuleType):
    """Base of the class that a module is given so that some of its globals are properties."""

    def __getattr__(self, name: str) -> Any:
        # This only raises the usual error. It exists because Python 3.14 reads `module.name` straight from
        # the dict, past any property, unless the class has a look-up hook of its own. Taking the name out
        # of the dict would do too, but would break frames that began before install().
        return ModuleType.__getattribute__(self, name)

    def __reduce__(self) -> tuple[Any, ...]:  # picklers know a module by its exact type
        return importlib.import_module, (self.__name__,)


class _Properties:
    """The properties of one module.

    A class of its own slows every attribute access on a module. So a property can be "on demand": the module
    has the class only while someone's value differs from the one in its dict.
    """

    def __init__(self, module: ModuleType) -> None:
        self.module, self.base = module, type(module)
        self.cls = type("PerThreadModule", (PerThreadModule, self.base), {})
        self.stand_in = self.cls(module.__name__)  # has the properties at all times
        self.in_use: dict[str, Sized] = {}

    def add(self, edits: Edits, name: str, value: property, in_use: Sized | None) -> Attribute:
        """Returns the target for `redirect`. With `in_use`, the property is on demand."""

        def remove() -> None:
            del self.in_use[name]
            if in_use is None:  # else a frame that is still running may need it on the stand-in
                delattr(self.cls, name)
            self.choose_class()

        setattr(self.cls, name, value)
        self.in_use[name] = [True] if in_use is None else in_use
        edits.on_undo(remove)
        self.choose_class()
        return Attribute(self.module if in_use is None else self.stand_in, name)

    def choose_class(self) -> None:
        with scope.lock:
            wanted = self.cls if any(self.in_use.values()) else self.base
            if type(self.module) is not wanted:
                self.module.__class__ = wanted


_properties: dict[ModuleType, _Properties] = {}


def _properties_of(module: ModuleType) -> _Properties:
    return _properties.get(module) or _properties.setdefault(module, _Properties(module))


def redirect_users(
    edits: Edits, module: ModuleType, targets: dict[str, Attribute], hot: Collection[str] = ()
) -> None:
    """Redirect the globals in `targets` in all functions of `module`. Only `hot` ones keep `only_if`."""
    for function in functions_of(module):
        if used := {name: targets[name] for name in names_in(function).intersection(targets)}:
            plain = {name: target._replace(only_if=None) for name, target in used.items()}
            redirect(edits, function, used if function.__name__ in hot else plain)


class ScopedGlobal(scope.Scoped[Any]):
    """A scoped value whose process-wide value stays in the module's dict. Its property is on demand.

    Assigning it through `attribute` is a `swap`.
    """

    def __init__(self, edits: Edits, module: ModuleType, name: str) -> None:
        self._globals, self._name, properties = vars(module), name, _properties_of(module)
        super().__init__(self._globals[name], properties.choose_class)
        value = property(lambda _: self.get(), lambda _, value: self.swap(value))
        self.attribute = properties.add(edits, name, value, self.blocks)

    @property
    def shared(self) -> Any:
        return self._globals[self._name]

    @shared.setter
    def shared(self, value: Any) -> None:
        self._globals[self._name] = value


def make_scoped(
    edits: Edits, module: ModuleType, *names: str, hot: Collection[str] = ()
) -> list[ScopedGlobal]:
    """Make what is assigned to some globals of `module` hold only for the work that assigned it.

    Args:
        hot: Functions on the path of a warm call, which only read the globals.
    """
    settings = [ScopedGlobal(edits, module, name) for name in names]
    targets = {s.attribute.name: s.attribute._replace(only_if=s.blocks) for s in settings}
    redirect_users(edits, module, targets, hot)
    return settings


class _PerThreadFlag(PerThread[Any]):
    """Also knows which threads have left the default, so that readers can skip the look-up if none has."""

    def __init__(self, default: Any, on_change: Callable[[], None]) -> None:
        super().__init__(default)
        self.in_use: set[int] = set()
        self._on_change = on_change

    def set(self, value: Any) -> None:
        thread = this_thread()
        thread.values[self] = value
        (self.in_use.discard if value is self._default else self.in_use.add)(id(thread))
        self._on_change()


def make_per_thread(
    edits: Edits,
    module: ModuleType,
    defaults: dict[str, Any],
    *,
    hot: Collection[str] = (),
    on_demand: bool = False,
) -> dict[str, Attribute]:
    """Give each thread its own value of some globals of `module`.

    Args:
        defaults: Maps each name to its first value, or to a class to call for one.
        hot: Read-only predicates on the path of a warm call. Dynamo must not trace into them.
        on_demand: For a module that warm calls reach into. Code elsewhere that assigns the globals must
            then be redirected to the targets that are returned.
    """
    state, properties, alone = vars(module), _properties_of(module), not other_threads()
    cells: dict[str, PerThread[Any]] = {}
    targets = {}
    edits.on_undo(lambda: state.update({name: cell.get() for name, cell in cells.items() if name in flags}))
    flags = {name for name, default in defaults.items() if not isinstance(default, type)}
    for name, default in defaults.items():
        on_change = properties.choose_class if on_demand else lambda: None
        cell = _PerThreadFlag(default, on_change) if name in flags else PerThread(factory=default)
        cells[name], in_use = cell, getattr(cell, "in_use", None)
        value = property(cell.get, lambda _, value, cell=cell: cell.set(value))  # type: ignore[misc]
        target = properties.add(edits, name, value, in_use if on_demand else None)
        targets[name] = target._replace(only_if=in_use)
        if alone and state[name] is not default:
            cell.set(state[name])  # it can only be this thread's
        if name in flags:
            state[name] = default
    redirect_users(edits, module, targets, hot)
    return {name: target._replace(only_if=None) for name, target in targets.items()}
