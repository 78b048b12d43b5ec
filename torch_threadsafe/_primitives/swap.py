"""Owner dispatch: while a thread has swapped a function, the other threads still get the original.

The dispatcher is in place only as long as some thread has a swap, so it costs nothing otherwise.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch

from .forks import ForkSafeLock, after_fork
from .lock import compile_lock
from .rewrite import Attribute

_lock = ForkSafeLock()  # protects _swaps; a leaf
_swaps: dict[tuple[int, str], "_Swap"] = {}


class _Swap:
    """On a class this object is the dispatcher: a descriptor, which adds no frame to a call."""

    def __init__(self, target: Any, name: str) -> None:
        self.target, self.name = target, name
        self.inherited = name not in vars(target)
        self.original = inspect.getattr_static(target, name)
        self.as_read = getattr(target, name)
        self.by_thread: dict[int, Any] = {}
        self.for_dynamo = self.original

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self.by_thread.get(get_ident(), self.original)
        return function.__get__(instance, owner) if hasattr(function, "__get__") else function

    def put_in(self) -> None:
        @functools.wraps(self.original)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # it cannot trace get_ident()
                return self.for_dynamo(*args, **kwargs)
            return self.by_thread.get(get_ident(), self.original)(*args, **kwargs)

        setattr(self.target, self.name, self if isinstance(self.target, type) else dispatch)
        _swaps[id(self.target), self.name] = self

    def take_out_if_unused(self) -> None:
        if self.by_thread:
            return
        del _swaps[id(self.target), self.name]
        if self.inherited:
            delattr(self.target, self.name)
        else:
            setattr(self.target, self.name, self.original)


def own_getattr(target: Any, name: str) -> Any:
    """`getattr`, seeing through a dispatcher to what this thread would call."""
    with _lock:
        swap = _swaps.get((id(target), name))
        if swap is not None:
            return swap.by_thread.get(get_ident(), swap.as_read)
    return getattr(target, name)


def own_setattr(target: Any, name: str, value: Any) -> None:
    """`setattr` for this thread alone. Setting the original again ends the swap."""
    with _lock:
        swap = _swaps.get((id(target), name))
        if swap is None:
            swap = _Swap(target, name)
            swap.put_in()
        if value is swap.original or value is swap.as_read:
            swap.by_thread.pop(get_ident(), None)
        else:
            swap.by_thread[get_ident()] = value
        if compile_lock.held():  # then no other thread can be tracing
            swap.for_dynamo = swap.by_thread.get(get_ident(), swap.original)
        swap.take_out_if_unused()


@contextmanager
def swapped(target: Any, name: str, value: Any) -> Iterator[None]:
    previous = own_getattr(target, name)
    try:
        own_setattr(target, name, value)
        yield
    finally:
        own_setattr(target, name, previous)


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
    """For `redirect`: turns assignments to `target.name` into swaps for the assigning thread."""
    getattr(target, name)
    return Attribute(_Own(target, name), "value")


def _drop_swaps_of_lost_threads() -> None:
    for swap in list(_swaps.values()):
        swap.by_thread = {thread: f for thread, f in swap.by_thread.items() if thread == get_ident()}
        swap.take_out_if_unused()


after_fork(_drop_swaps_of_lost_threads)
