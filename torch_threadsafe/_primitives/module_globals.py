"""Makes the globals of a module per thread."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from .._patch import Unrecognised
from .edits import Edits
from .forks import ForkSafeLock
from .per_thread import PerThread, own_values
from .rewrite import Attribute, functions_of, redirect, uses
from .threads import other_threads

_class_lock = ForkSafeLock()  # protects the class of a module that has its properties on demand; a leaf


class _Global(PerThread[Any]):
    """Also knows which threads have left the default, so that readers can skip the look-up if none has."""

    def __init__(self, default: Any, on_change: Callable[[], None]) -> None:
        super().__init__(default)
        self.in_use: set[int] = set()
        self._on_change = on_change

    def set(self, value: Any) -> None:
        values = own_values()
        values[self] = value
        (self.in_use.discard if value is self._default else self.in_use.add)(id(values))
        self._on_change()


class PerThreadModule(ModuleType):
    """Base of the class that a module is given so that some of its globals are properties."""

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


def accept_in_dynamo(edits: Edits, symbolic_convert: ModuleType, builder: ModuleType) -> None:
    """Mend the two places where Dynamo knows a module by its exact type, and would break the graph."""
    istype = symbolic_convert.istype

    def istype_or_ours(value: object, allowed: Any) -> Any:
        if issubclass(type(value), PerThreadModule):
            value = torch  # any plain module
        return istype(value, allowed)

    def create(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and issubclass(type(args[-1]), PerThreadModule):
            return builder.PythonModuleVariable(args[-1])
        return wrapped(*args, **kwargs)

    edits.replace(symbolic_convert, "istype", istype_or_ours)
    edits.wrap(builder.SourcelessBuilder, "create", create)


def make_per_thread(
    edits: Edits,
    module: ModuleType,
    defaults: dict[str, Any],
    *,
    importers: Sequence[ModuleType] = (),
    hot: Sequence[str] = (),
    on_demand: bool = False,
) -> object:
    """Give each thread its own value of some globals of `module`.

    The module object exposes the globals as properties, and its own functions are redirected to these.

    Args:
        defaults: Maps each name to its first value, or to a class to call for one.
        importers: Modules that took the names with `from module import ...`. They are redirected too.
        hot: Read-only predicates on the path of a warm call. Dynamo must not trace into them.
        on_demand: For a module that warm calls reach into, where a class of its own slows every attribute
            access: it has one only while some thread has left a default. Code elsewhere that assigns the
            globals must then be redirected to the object that is returned.

    Returns:
        An object that has the properties at all times.
    """
    state, base = vars(module), type(module)
    if missing := [name for name in defaults if name not in state]:
        raise Unrecognised(f"{module.__name__} has no {', '.join(missing)}")

    def choose_class() -> None:
        if on_demand:
            with _class_lock:
                module.__class__ = wrapper if on_demand and any(c.in_use for c in flags.values()) else base

    def restore() -> None:
        nonlocal on_demand
        with _class_lock:
            on_demand, module.__class__ = False, base
        state.update({name: cell.get() for name, cell in flags.items()})

    flags = {
        n: _Global(default, choose_class) for n, default in defaults.items() if not isinstance(default, type)
    }
    cells: dict[str, PerThread[Any]] = {n: flags.get(n) or PerThread(factory=d) for n, d in defaults.items()}
    properties = {name: cell.as_property() for name, cell in cells.items()}
    bases = (base,) if issubclass(base, PerThreadModule) else (PerThreadModule, base)
    wrapper = type("PerThreadModule", bases, properties)

    edits.on_undo(restore)
    owner = wrapper(module.__name__) if on_demand else module
    if not on_demand:
        module.__class__ = wrapper
    alone = not other_threads()
    for name, cell in cells.items():
        if alone and state[name] is not defaults[name]:
            cell.set(state[name])  # it can only be this thread's
    state.update({name: defaults[name] for name in flags})

    for user in (module, *importers):
        for function in functions_of(user):
            if names := [name for name in defaults if name in vars(user) and uses(function, name)]:
                in_use = {name: flags[name].in_use for name in names if function.__name__ in hot}
                redirect(edits, function, {n: Attribute(owner, n, in_use.get(n)) for n in names})
    return owner
