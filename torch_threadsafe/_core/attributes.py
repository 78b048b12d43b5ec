"""Puts a slot in the place of an attribute of a module or a class.

- A module's global becomes a property of a class that the module is given. That serves `module.name`. The
  module's own functions use the bare name, and are redirected to the property.
- A function that code replaces for a while gives way to a dispatcher, which looks the slot up at each call.

Most are in place only while some block holds a value, and cost nothing otherwise.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Collection, Sized
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .._editing.edits import Edits
from .._editing.rewrite import Attribute, functions_of, names_in, redirect, wrap_in_place
from . import context
from .compile_lock import compile_lock
from .context import Block, here
from .slot import PerThread, Slot, as_block


class ModuleWithSlots(ModuleType):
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
        self.cls = type(ModuleWithSlots.__name__, (ModuleWithSlots, self.base), {})
        self.stand_in = self.cls(module.__name__)  # has the properties at all times
        self.in_use: dict[str, Sized] = {}

    def add(self, edits: Edits, name: str, descriptor: object, in_use: Sized | None) -> Attribute:
        """Returns the target for `redirect`. With `in_use`, the property is on demand."""

        def remove() -> None:
            self.in_use.pop(name, None)
            if in_use is None and name in vars(
                self.cls
            ):  # else a frame that is still running may need it on the stand-in
                delattr(self.cls, name)
            self.choose_class()

        setattr(self.cls, name, descriptor)
        self.in_use[name] = [True] if in_use is None else in_use
        edits.on_undo(remove)
        self.choose_class()
        return Attribute(self.module if in_use is None else self.stand_in, name)

    def choose_class(self) -> None:
        with context.lock:
            wanted = self.cls if any(self.in_use.values()) else self.base
            if type(self.module) is not wanted:
                self.module.__class__ = wanted


properties_of = functools.cache(_Properties)


def redirect_users(
    edits: Edits, module: ModuleType, targets: dict[str, Attribute], hot: Collection[str] = ()
) -> None:
    """Redirect the globals in `targets` in all functions of `module`. Only `hot` ones keep `only_if`."""
    for function in functions_of(module):
        if used := {name: targets[name] for name in names_in(function).intersection(targets)}:
            plain = {name: target._replace(only_if=None) for name, target in used.items()}
            redirect(edits, function, used if function.__name__ in hot else plain)


class Global(Slot[Any]):
    """A slot whose process-wide value stays in a module's dict. Assigning through `attribute` is a `swap`."""

    def __init__(self, edits: Edits, module: ModuleType, name: str) -> None:
        self._globals, self._name, properties = vars(module), name, properties_of(module)
        super().__init__(self._globals[name], properties.choose_class)
        properties.add(edits, name, property(lambda _: self.get(), lambda _, new: self.set(new)), self.blocks)
        # Also an attribute of a module, which Dynamo reads and guards on without tracing the look-up.
        swapping = property(lambda _: self.get(), lambda _, new: self.swap(new))
        self.attribute = properties.add(edits, f"_swap_{name}", swapping, self.blocks)

    @property
    def shared(self) -> Any:
        return self._globals[self._name]

    @shared.setter
    def shared(self, value: Any) -> None:
        self._globals[self._name] = value


def make_scoped(edits: Edits, module: ModuleType, *names: str, hot: Collection[str] = ()) -> list[Global]:
    """Make what the functions of `module` assign to some of its globals a block.

    Args:
        hot: Functions on the path of a warm call, which only read the globals.
    """
    slots = {name: Global(edits, module, name) for name in names}
    targets = {name: slot.attribute._replace(only_if=slot.blocks) for name, slot in slots.items()}
    redirect_users(edits, module, targets, hot)
    return list(slots.values())


class _PerThreadFlag(PerThread[Any]):
    """Also knows which threads have left the default, so that readers can skip the look-up if none has."""

    def __init__(self, default: Any, on_change: Callable[[], None]) -> None:
        super().__init__(default)
        self.in_use: set[int] = set()
        self._on_change = on_change

    def set(self, value: Any) -> None:
        super().set(value)
        (self.in_use.discard if value is self._default else self.in_use.add)(id(here()))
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
    state, properties = vars(module), properties_of(module)
    slots: dict[str, PerThread[Any]] = {}
    targets = {}
    edits.on_undo(lambda: state.update({name: slot.get() for name, slot in slots.items() if name in flags}))
    flags = {name for name, default in defaults.items() if not isinstance(default, type)}
    for name, default in defaults.items():
        on_change = properties.choose_class if on_demand else lambda: None
        slot = _PerThreadFlag(default, on_change) if name in flags else PerThread(factory=default)
        slots[name], in_use = slot, getattr(slot, "in_use", None)
        value = property(slot.get, lambda _, value, slot=slot: slot.set(value))  # type: ignore[misc]
        target = properties.add(edits, name, value, in_use if on_demand else None)
        targets[name] = target._replace(only_if=in_use)
        if state[name] is not default and (not context.is_threaded() or compile_lock.held()):
            slot.set(state[name])  # it can only be this thread's
        if name in flags:
            state[name] = default
    redirect_users(edits, module, targets, hot)
    return {name: target._replace(only_if=None) for name, target in targets.items()}


class _Function(Slot[Any]):
    """A function that some block has replaced. On a class this is the dispatcher: it adds no frame."""

    def __init__(self, target: Any, name: str) -> None:
        super().__init__(inspect.getattr_static(target, name), self._refresh)
        self._target, self._name, self._inherited = target, name, name not in vars(target)
        self.as_read = getattr(target, name)  # differs for a static or class method
        self.for_dynamo = self.shared

        @functools.wraps(self.shared)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # it cannot trace the look-up
                return self.for_dynamo(*args, **kwargs)
            return self.get()(*args, **kwargs)

        self.dispatcher = self if isinstance(target, type) else dispatch
        vars(dispatch)["_threadsafe_slot"] = self
        self._write(self.dispatcher)

    @staticmethod
    def at(target: Any, name: str) -> "_Function | None":
        found = vars(target).get(name)
        slot = found if type(found) is _Function else getattr(found, "_threadsafe_slot", None)
        return slot if slot is not None and slot.dispatcher is found and slot.blocks else None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self.get()
        return function.__get__(instance, owner) if hasattr(function, "__get__") else function

    def _write(self, value: Any) -> None:
        if isinstance(self._target, ModuleType):  # past the module's class, to which this is no assignment
            vars(self._target)[self._name] = value
        else:
            setattr(self._target, self._name, value)

    def _refresh(self) -> None:
        if compile_lock.held():  # then no other thread can be tracing
            self.for_dynamo = self.get()
        if self.blocks:
            return
        if not self._inherited:
            self._write(self.shared)
        elif self._name in vars(self._target):
            delattr(self._target, self._name)


def own_getattr(target: Any, name: str) -> Any:
    """`getattr`, seeing through a dispatcher to what the caller would call."""
    with context.lock:
        if (slot := _Function.at(target, name)) is None:
            return getattr(target, name)
        return slot.as_read if (function := slot.get()) is slot.shared else function


def own_setattr(target: Any, name: str, value: Any) -> None:
    """`setattr` for code that a block records, or that runs in a `swapped` block for the same name."""
    with context.lock:
        slot = _Function.at(target, name) or _Function(target, name)
        slot.set(slot.shared if value is slot.as_read else value)


def swapped(target: Any, name: str, value: Any) -> Block:
    """Begin a block in which `target.name` is `value`."""
    with context.lock:
        return Block({_Function.at(target, name) or _Function(target, name): value})


class _OwnValue(NamedTuple):
    target: Any
    name: str

    @property
    def value(self) -> Any:
        return own_getattr(self.target, self.name)

    @value.setter
    def value(self, value: Any) -> None:
        own_setattr(self.target, self.name, value)


def own(target: Any, name: str) -> Attribute:
    """For `redirect`: turns reading and assigning `target.name` into `own_getattr` and `own_setattr`."""
    getattr(target, name)
    return Attribute(_OwnValue(target, name), "value")


def own_block(edits: Edits, manager: Any, targets: dict[str, Any]) -> None:
    """Make a `@contextmanager` a block, which holds what it assigns through the `redirect` to `targets`."""
    redirect(edits, manager.__wrapped__, targets)
    wrap_in_place(edits, manager.__wrapped__, as_block)
