"""Lets a block put other tensors into a module, while other threads go on seeing the module's own.

For as long as there is such a block, the module's dicts of parameters and buffers are views: the block works
on copies, and others on the originals. Dynamo's guards read a dict's storage from C++, so those on a module
that has had views first ask for the caller's dict. Guards that were built before fail on a view.
"""

import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

import torch

from ..._core import context
from ..._core.compile_lock import compile_lock
from ..._core.context import Block
from ..._core.locks import new_lock
from ..._core.slot import Slot
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import step

_ABSENT = object()
_DICTS = ("_parameters", "_buffers")


class _View(dict[str, Any]):
    """Takes the place of one of a module's dicts. Its own storage stays empty, and so matches no guard."""

    def __init__(self, attributes: dict[str, Any], name: str) -> None:
        self.attributes, self.name, self.original, self.users = attributes, name, attributes[name], 0

    def __eq__(self, other: object) -> Any:
        return _own(self) == _own(other)

    def __ne__(self, other: object) -> Any:
        return _own(self) != _own(other)

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        _own(self).update(other)
        return self

    def update(self, /, *args: Any, **kwargs: Any) -> None:
        _own(self).update(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.original), (list(self.items()),)


def is_view(value: Any) -> bool:
    return type(value) is _View


def _own(value: Any) -> Any:
    """For a view, the dict that the caller works on."""
    return _call.get().copies.get(id(value), value.original) if type(value) is _View else value


def _forwarding(name: str) -> Callable[..., Any]:
    def method(self: _View, *args: Any) -> Any:
        return getattr(_call.get().copies.get(id(self), self.original), name)(*args)

    return method


for _name in ("getitem", "setitem", "delitem", "iter", "reversed", "len", "contains", "or", "ror", "repr"):
    setattr(_View, f"__{_name}__", _forwarding(f"__{_name}__"))
for _name in ("get", "keys", "values", "items", "copy", "pop", "popitem", "clear", "setdefault"):
    setattr(_View, _name, _forwarding(_name))


class _Call:
    """The copies that one block works on."""

    def __init__(self, outer: "_Call | None") -> None:
        self.copies: dict[int, dict[str, Any]] = dict(outer.copies) if outer else {}
        """By the id of the view, with those of the blocks round this one."""
        self._own: list[tuple[_View, dict[str, Any]]] = []  # each with what it held at first

    def copy_from(self, modules: list[torch.nn.Module]) -> None:
        with _lock:
            for attributes in map(vars, modules):
                for name in _DICTS:
                    if (view := _views.get(key := (id(attributes), name))) is None:
                        if not (isinstance(stored := attributes.get(name), dict) and stored):
                            continue
                        view = attributes[name] = _views[key] = _View(attributes, name)
                    view.users += 1
                    before = self.copies.get(id(view), view.original).copy()
                    self.copies[id(view)] = before.copy()
                    self._own.append((view, before))

    def end(self) -> None:
        """torch has restored what it replaced. What else the block has assigned is meant to last."""
        with _lock:
            for view, before in self._own:
                copy = self.copies[id(view)]
                for name in before | copy:
                    if name not in copy:
                        view.pop(name, None)
                    elif copy[name] is not before.get(name, _ABSENT):
                        view[name] = copy[name]
                view.users -= 1
                if not view.users:
                    key = id(view.attributes), view.name
                    view.attributes[view.name] = view.original  # No call follows, so no interrupt can either.
                    del _views[key]


_lock = new_lock()  # a leaf, which protects the views
_views: dict[tuple[int, str], _View] = {}
_call = Slot(_Call(None))
_building_guards = new_lock()
_viewed: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
"""By the id of each dict that a view may replace at any moment."""


def _is_viewed(value: Any) -> bool:
    return is_view(value) or id(value) in _viewed


def _announce(modules: list[torch.nn.Module]) -> None:
    """Guards that are being built would fail their first check if a view came unannounced."""
    for module in modules:
        for stored in map(vars(module).get, _DICTS):
            original = stored.original if type(stored) is _View else stored
            if original and id(original) not in _viewed:
                with _building_guards:
                    _viewed[id(original)] = module


def on_copies(
    original: Callable[..., Iterator[None]], module: torch.nn.Module, arguments: dict[str, Any]
) -> Iterator[None]:
    """Call the generator function of `_reparametrize_module`, so that it swaps tensors in copies."""
    swapping = original(module, **arguments)
    if arguments["parameters_and_buffers"] and context.is_threaded():
        return _as_call(swapping, module)
    return swapping


def _as_call(swapping: Iterator[None], module: torch.nn.Module) -> Iterator[None]:
    call, modules = _Call(_call.get()), list(module.modules())
    if not compile_lock.held():  # Nobody else builds guards during a trace, and later ones stay fast.
        _announce(modules)
    try:
        call.copy_from(modules)
        with Block({_call: call}):
            yield from swapping
    finally:
        call.end()


@step(
    "module_views",
    "torch._dynamo.variables.builder: VariableBuilder.__call__",
    "torch._dynamo.guards: CheckFunctionManager.__init__ should_optimize_getattr_on_nn_module "
    "GuardBuilder.get GuardBuilder.get_guard_manager_from_source GuardBuilder.get_guard_manager_type",
)
def in_dynamo(edits: Edits, variables: ModuleType, guards: ModuleType) -> None:
    """Dynamo traces and guards the caller's own dict, and never meets a view."""

    def variable(original: Callable[..., Any], /, self: Any, value: Any, **arguments: Any) -> Any:
        return original(self, _own(value), **arguments)

    def build(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        with _building_guards:
            original(*args, **kwargs)

    def reads_storage(original: Callable[[Any], bool], /, value: Any) -> bool:
        return original(value) and not any(_is_viewed(vars(value).get(name)) for name in _DICTS)

    def value_of(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _own(original(*args, **kwargs))

    def manager(original: Callable[..., Any], /, self: Any, source: Any) -> Any:
        if not (source.name and _is_viewed(stored(self, source))):
            return original(self, source)
        value, ordered = self.get(source), self.key_order_guarded_dict_ids
        kind = self.get_guard_manager_type(source, value)
        self.key_order_guarded_dict_ids = ordered - {id(value)}  # The order is checked behind the view.
        try:
            return original(self, source).lambda_manager(_own, source.name, value, kind)
        finally:
            self.key_order_guarded_dict_ids = ordered

    expect_parameters(variables.VariableBuilder.__call__, "self", "value")
    expect_parameters(guards.should_optimize_getattr_on_nn_module, "value")
    expect_parameters(guards.GuardBuilder.get_guard_manager_from_source, "self", "source")
    wrap_in_place(edits, variables.VariableBuilder.__call__, variable)
    wrap_in_place(edits, guards.CheckFunctionManager.__init__, build)
    wrap_in_place(edits, guards.should_optimize_getattr_on_nn_module, reads_storage)
    stored = wrap_in_place(edits, guards.GuardBuilder.get, value_of)
    wrap_in_place(edits, guards.GuardBuilder.get_guard_manager_from_source, manager)
