"""Replaces a function for one block of work, while everybody else still gets the original.

The attribute holds a dispatcher, which looks up a scoped value at each call. It is in place only while some
block has replaced the function, so it costs nothing otherwise.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import scope
from .edits import Edits
from .lock import compile_lock
from .rewrite import Attribute

_swaps: dict[tuple[int, str], "_Swap"] = {}  # protected by the lock on scopes


class _Swap:
    """On a class this object is the dispatcher: a descriptor, which adds no frame to a call."""

    def __init__(self, target: Any, name: str) -> None:
        self.target, self.name = target, name
        self.inherited = name not in vars(target)
        self.original = inspect.getattr_static(target, name)
        self.as_read = getattr(target, name)  # differs for a static or class method
        self.function = scope.Scoped(self.original, self._take_out_if_unused)
        self.for_dynamo = self.original

        @functools.wraps(self.original)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # it cannot trace the look-up
                return self.for_dynamo(*args, **kwargs)
            return self.function.get()(*args, **kwargs)

        setattr(target, name, self if isinstance(target, type) else dispatch)
        _swaps[id(target), name] = self

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self.function.get()
        return function.__get__(instance, owner) if hasattr(function, "__get__") else function

    def _take_out_if_unused(self) -> None:
        if self.function.blocks:
            return
        del _swaps[id(self.target), self.name]
        if self.inherited:
            delattr(self.target, self.name)
        else:
            setattr(self.target, self.name, self.original)


def share(edits: Edits, target: Any, name: str, watched: Any) -> None:
    """Keep replacements of `target.name` in the scoped value that `watched` has for it already."""
    _swaps[id(target), name] = watched
    edits.on_undo(lambda: _swaps.pop((id(target), name)))


def own_getattr(target: Any, name: str) -> Any:
    """`getattr`, seeing through a dispatcher to what the caller would call."""
    with scope.lock:
        if (swap := _swaps.get((id(target), name))) is not None:
            function = swap.function.get()
            return swap.as_read if function is swap.original else function
    return getattr(target, name)


def own_setattr(target: Any, name: str, value: Any) -> None:
    """`setattr` for the caller and the work that it hands out, until it sets the earlier value again."""
    with scope.lock:
        swap = _swaps.get((id(target), name)) or _Swap(target, name)
        swap.function.swap(swap.original if value is swap.as_read else value)
        if compile_lock.held():  # then no other thread can be tracing
            swap.for_dynamo = swap.function.get()


def own_restore(target: Any, name: str, value: Any) -> None:
    """`own_setattr` for the end of a replacement, which may have begun before install()."""
    with scope.lock:
        (own_setattr if (id(target), name) in _swaps else setattr)(target, name, value)


@contextmanager
def swapped(target: Any, name: str, value: Any) -> Iterator[None]:
    previous = own_getattr(target, name)
    own_setattr(target, name, value)
    try:
        yield
    finally:
        own_restore(target, name, previous)


class _Own:
    def __init__(self, target: Any, name: str) -> None:
        self._target, self._name = target, name

    @property
    def value(self) -> Any:
        return own_getattr(self._target, self._name)

    @value.setter
    def value(self, value: Any) -> None:
        own_setattr(self._target, self._name, value)


def own(target: Any, name: str) -> Attribute:
    """For `redirect`: turns reading and assigning `target.name` into `own_getattr` and `own_setattr`."""
    getattr(target, name)
    return Attribute(_Own(target, name), "value")
