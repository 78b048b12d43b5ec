"""`functional_call` and export put other tensors into the very module that they are given, for a while.

Other threads compute with those tensors, or save them in a checkpoint. Two calls that overlap restore each
other's, and the module loses its own weights for good. Here, beside other threads, the module's dicts of
parameters and buffers are views: the block works on copies, and everybody else on the originals.

Compiled code reads a dict's storage directly. So a block that calls compiled code gets its copies put into
the module itself, as on stock torch, and such blocks take turns.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from ..._patch import Patch
from ..._primitives import scope
from ..._primitives.edits import Edits, expect_parameters
from ..._primitives.lock import compile_lock
from ..._primitives.rewrite import wrap_in_place
from ..._primitives.threads import other_threads
from ..._primitives.turns import Turns
from ..groundwork import SCOPES

patch = Patch(
    "functional_call", "the tensors that functional_call or export put in a module are their own", uses=SCOPES
)

_ABSENT = object()


class _View(dict[str, Any]):
    """Takes the place of one of a module's dicts. Its own storage mirrors the original, for compiled code."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.original = vars(module)[name]
        self.place, self.users, self.turns = (vars(module), name), 0, Turns()
        dict.__init__(self, self.original)

    def current(self) -> dict[str, Any]:
        call = _call.get()
        while call is not None and id(self) not in call.copies:
            call = call.outer
        return self.original if call is None else call.copies[id(self)][1]

    def show(self, what: dict[str, Any]) -> None:
        self.place[0][self.place[1]] = what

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
        if torch.compiler.is_dynamo_compiling():
            return getattr(super(_View, self), name)(*args)
        return getattr(self.current(), name)(*args)

    return method


for _name in [
    "__getitem__",
    "__iter__",
    "__reversed__",
    "__len__",
    "__contains__",
    "__or__",
    "get",
    "keys",
    "values",
    "items",
    "copy",
]:
    setattr(_View, _name, _reading(_name))
for _name in ("pop", "popitem", "clear", "update", "setdefault", "_MutableMapping__marker"):
    setattr(_View, _name, getattr(MutableMapping, _name))  # unlike dict's, these go through the methods above


class _Call:
    """The copies that one block works on."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.outer, self.undo, self.shown = _call.get(), ExitStack(), False
        self.copies: dict[int, tuple[_View, dict[str, Any], dict[str, Any]]] = {}
        places = [(each, name) for each in module.modules() for name in ("_parameters", "_buffers")]
        with scope.lock:
            for each, name in places:
                view = _views.get((id(vars(each)), name))
                if view is None and isinstance(stored := vars(each).get(name), dict) and stored:
                    view = _views[id(vars(each)), name] = _View(each, name)
                    view.show(view)
                if view is not None:
                    view.users += 1
                    self.copies[id(view)] = view, view.current().copy(), view.current().copy()

    def show(self) -> None:
        """Put the copies into the module itself, until the block ends."""
        if self.outer is not None:
            self.outer.show()
        if self.shown:
            return
        self.shown = True
        for _, (view, copy, _) in sorted(self.copies.items()):
            if not compile_lock.held():  # whoever has the turn may be waiting to compile
                self.undo.callback(view.turns.leave, view.turns.enter(object()))
            self.undo.callback(self._hide, view)
            view.show(copy)

    def _hide(self, view: _View) -> None:
        call = self.outer
        while call is not None and id(view) not in call.copies:
            call = call.outer
        view.show(view if call is None else call.copies[id(view)][1])

    def end(self) -> None:
        """torch has restored what it replaced. What else the block has assigned is meant to last."""
        self.undo.close()
        with scope.lock:
            for view, copy, before in self.copies.values():
                for key in before | copy:
                    if key not in copy:
                        view.pop(key, None)
                    elif copy[key] is not before.get(key, _ABSENT):
                        view[key] = copy[key]
                view.users -= 1
                if not view.users:
                    del _views[id(view.place[0]), view.place[1]]
                    view.show(view.original)


_views: dict[tuple[int, str], _View] = {}  # protected by the lock on scopes
_call: scope.Scoped[_Call | None] = scope.Scoped(None)


def _on_copies(swapping: Iterator[None], module: torch.nn.Module) -> Iterator[None]:
    call = _Call(module)
    try:
        with scope.Block({_call: call}):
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
        if torch.compiler.is_dynamo_compiling() or not arguments["parameters_and_buffers"]:
            return swapping
        return _on_copies(swapping, module) if _call.blocks or other_threads() else swapping

    expect_parameters(stateless._reparametrize_module.__wrapped__, "module", "parameters_and_buffers")
    wrap_in_place(edits, stateless._reparametrize_module.__wrapped__, reparametrize)


@patch.step("torch._dynamo.eval_frame: _callback_from_stance")
def _compiled_calls(edits: Edits, eval_frame: Any) -> None:
    """Every compiled call passes through this function. It is replaced only while there are blocks."""
    original = eval_frame._callback_from_stance

    def show_copies(callback: Any) -> Any:
        if callback is not None and (call := _call.get()) is not None:
            call.show()
        return original(callback)

    def refresh() -> None:
        eval_frame._callback_from_stance = show_copies if _call.blocks else original

    edits.on_undo(lambda: setattr(eval_frame, "_callback_from_stance", original))
    edits.replace(_call, "on_change", refresh)
    refresh()
