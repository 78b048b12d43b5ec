"""`functional_call` and export put other tensors into the very module that they are given, for a while.

Other threads compute with those tensors, or save them in a checkpoint. Two calls that overlap restore each
other's, and the module loses its own weights for good. Here, once there has been a second thread, the
module's dicts of parameters and buffers are views: the block works on copies, and others on the originals.

Compiled code reads a dict's storage directly. So a block that calls compiled code gets its copies put into
the module itself, as on stock torch, and such blocks take turns.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ..._core import context
from ..._core.context import Block
from ..._core.locks import new_lock
from ..._core.slot import Slot
from ..._core.turns import Turns
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import SCOPES

patch = Patch(
    "functional_call", "the tensors that functional_call or export put in a module are their own", uses=SCOPES
)

_ABSENT = object()


class _View(dict[str, Any]):
    """Takes the place of one of a module's dicts. Its own storage mirrors the original, for compiled code."""

    def __init__(self, attributes: dict[str, Any], name: str) -> None:
        self.attributes, self.name, self.original, self.users = attributes, name, attributes[name], 0
        dict.__init__(self, self.original)

    def current(self) -> dict[str, Any]:
        return _call.get().copies.get(id(self), self.original)  # type: ignore[no-any-return]

    def show(self, what: dict[str, Any]) -> None:
        self.attributes[self.name] = what

    def __setitem__(self, key: str, value: Any) -> None:
        if (current := self.current()) is self.original:
            dict.__setitem__(self, key, value)
        current[key] = value

    def __delitem__(self, key: str) -> None:
        if (current := self.current()) is self.original:
            dict.__delitem__(self, key)
        del current[key]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.original), (list(self.items()),)


def _reading(name: str) -> Callable[..., Any]:
    def method(self: _View, *args: Any) -> Any:
        if is_dynamo_compiling():
            return getattr(super(_View, self), name)(*args)
        return getattr(_call.get().copies.get(id(self), self.original), name)(*args)

    return method


_SPECIAL = ("__getitem__", "__iter__", "__reversed__", "__len__", "__contains__", "__or__")
for _name in (*_SPECIAL, "get", "keys", "values", "items", "copy"):
    setattr(_View, _name, _reading(_name))
for _name in ("pop", "popitem", "clear", "update", "setdefault", "_MutableMapping__marker"):
    setattr(_View, _name, getattr(MutableMapping, _name))  # unlike dict's, these go through the methods above


class _Call:
    """The copies that one block works on."""

    def __init__(self, outer: "_Call | None") -> None:
        self.outer = outer
        self.shown: ExitStack | None = None
        self.copies: dict[int, dict[str, Any]] = dict(outer.copies) if outer else {}
        """By the id of the view, with those of the blocks round this one."""
        self._own: list[tuple[_View, dict[str, Any]]] = []  # each with what it held at first

    def copy_from(self, modules: list[torch.nn.Module]) -> None:
        with _lock:
            for attributes in map(vars, modules):
                for name in ("_parameters", "_buffers"):
                    if (view := _views.get(key := (id(attributes), name))) is None:
                        if not (isinstance(stored := attributes.get(name), dict) and stored):
                            continue
                        view = attributes[name] = _views[key] = _View(attributes, name)
                    view.users += 1
                    before = self.copies.get(id(view), view.original).copy()
                    self.copies[id(view)] = before.copy()
                    self._own.append((view, before))
        if any(
            view.attributes[view.name] is not view for view, _ in self._own
        ):  # Another's copies are shown.
            self.show()

    def show(self) -> None:
        """Put the copies into the module itself, until the block ends."""
        if self.shown is not None or self.outer is None:
            return
        self.outer.show()
        self.shown = ExitStack()
        for view, _ in sorted(self._own, key=lambda own: id(own[0])):
            with _lock:  # The block round this one has its turn, so those inside it take turns of their own.
                turns = vars(self.outer if id(view) in self.outer.copies else view).setdefault(
                    "turns", Turns()
                )
            self.shown.callback(turns.enter(object()).leave)
            self.shown.callback(view.show, self.outer.copies.get(id(view), view))
            view.show(self.copies[id(view)])

    def end(self) -> None:
        """torch has restored what it replaced. What else the block has assigned is meant to last."""
        if self.shown is not None:
            self.shown.close()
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
_NO_CALL = _Call(None)
_call = Slot(_NO_CALL)


def _on_copies(swapping: Iterator[None], module: torch.nn.Module) -> Iterator[None]:
    call = _Call(_call.get())
    try:
        call.copy_from(list(module.modules()))
        with Block({_call: call}):
            if torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:  # after a graph break
                call.show()
            yield from swapping
    finally:
        call.end()


@patch.step(
    "torch.nn.utils.stateless: _reparametrize_module.__wrapped__",
    "torch._C: _dynamo.eval_frame.get_eval_frame_callback",
)
def _views_of_weights(edits: Edits, stateless: ModuleType) -> None:
    def reparametrize(original: Callable[..., Iterator[None]], /, module: Any, **arguments: Any) -> Any:
        swapping = original(module, **arguments)
        if is_dynamo_compiling() or not arguments["parameters_and_buffers"]:
            return swapping
        return _on_copies(swapping, module) if context.is_threaded() else swapping

    expect_parameters(stateless._reparametrize_module.__wrapped__, "module", "parameters_and_buffers")
    wrap_in_place(edits, stateless._reparametrize_module.__wrapped__, reparametrize)


@patch.step("torch._dynamo.eval_frame: _callback_from_stance")
def _compiled_calls(edits: Edits, eval_frame: Any) -> None:
    """Every compiled call passes through this function. It is replaced only while there are blocks."""
    original = eval_frame._callback_from_stance

    def show_copies(callback: Any) -> Any:
        if callback is not None:
            _call.get().show()
        return original(callback)

    def refresh() -> None:
        eval_frame._callback_from_stance = show_copies if _call.blocks else original

    edits.on_undo(lambda: setattr(eval_frame, "_callback_from_stance", original))
    edits.replace(_call, "on_change", refresh)
    refresh()
