"""A frame as it was when it missed the cache, with its thread's settings, kept for the worker to compile."""

import operator
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch

from ..._core.context import Block, here

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_DEEPEST = 8
_AUTOCAST_DEVICES = ("cpu", "cuda")


def variant(frame: Any) -> Hashable:
    """Tells most calls that need different graphs apart, cheaply. Guards have the last word."""
    with torch._C.DisableTorchFunction():
        values = tuple(_describe(value, 3) for value in frame.f_locals.values())
    return values, torch.is_grad_enabled(), tuple(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))


def _describe(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _CONSTANTS:
        return kind, value
    if issubclass(kind, torch.Tensor):
        return value.dtype, value.device, value.requires_grad, None if value.is_nested else value.shape
    if issubclass(kind, torch.nn.Module):
        return id(value), vars(value).get("training")
    if kind in (tuple, list, dict) and depth:
        return tuple(_describe(item, depth - 1) for item in list(value.items() if kind is dict else value))
    return kind


class _Copier:
    """Copies what a call may go on to change: containers, plain objects, and a tensor's shape and flags.

    Modules and parameters are shared, and so is every tensor's data, which compiling does not read.
    """

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}  # by the id of the original
        self._originals: list[Any] = []  # keeps those ids from being used again

    def __call__(self, value: Any, depth: int = _DEEPEST) -> Any:
        kind = type(value)
        if id(value) in self.copies:
            return self.copies[id(value)]
        if kind in _CONSTANTS or not depth:
            return value
        if kind is torch.Tensor and value.layout is torch.strided and not value.is_nested:
            return self._note(value, _stand_in(value))
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            items = [self(item, depth - 1) for item in value]
            return value if all(map(operator.is_, items, value)) else tuple.__new__(kind, items)
        if kind in (list, set):
            made = self._note(value, value.copy())
            if kind is list:
                made[:] = [self(item, depth - 1) for item in made]
            return made
        if kind in (dict, OrderedDict):
            made = self._note(value, value.copy())
            made.update({key: self(item, depth - 1) for key, item in made.items()})
            return made
        if _is_plain(value):
            made = self._note(value, object.__new__(kind))
            vars(made).update({name: self(item, depth - 1) for name, item in vars(value).copy().items()})
            return made
        return value

    def _note(self, original: Any, made: Any) -> Any:
        self.copies[id(original)] = made
        self._originals.append(original)
        return made


def _is_plain(value: Any) -> bool:
    """Whether all its state is in its `__dict__`, and a copy can come and go without its code running."""
    kind: Any = type(value)
    special = (
        callable(value)
        or hasattr(kind, "__del__")
        or any(vars(base).get("__slots__") for base in kind.__mro__)
    )
    return kind.__new__ is object.__new__ and not special and kind.__dictoffset__ != 0


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        made = tensor.detach().requires_grad_(tensor.requires_grad)
        if not tensor.is_leaf:  # a leaf could not be changed in place
            made = made.clone()
        elif tensor.requires_grad:
            made.grad = tensor.grad
    vars(made).update(vars(tensor))  # torch._dynamo.mark_dynamic and its like
    return made


class KeptFrame:
    """Made on the thread that missed, before that thread runs the frame."""

    def __init__(self, frame: Any) -> None:
        names = ("f_code", "f_globals", "f_builtins", "f_lasti", "f_lineno", "closure")
        self._fields = {name: getattr(frame, name) for name in names}
        self._originals = dict(frame.f_locals)
        self._copier = _Copier()
        with torch._C.DisableTorchFunction():
            # Dynamo reads a free variable from its cell, so its guard must see the same object.
            self._copies = {
                name: value if name in frame.f_code.co_freevars else self._copier(value)
                for name, value in self._originals.items()
            }
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._autocast = [
            (d, torch.get_autocast_dtype(d), torch.is_autocast_enabled(d)) for d in _AUTOCAST_DEVICES
        ]
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._modes = torch.overrides._get_current_function_mode_stack()
        self._scoped = {
            setting: value
            for block in reversed(here().in_force())
            for setting, value in block.values.copy().items()
        }

    @property
    def copies(self) -> dict[int, Any]:
        """Each copy, by the id of its original."""
        return self._copier.copies

    def frame(self, *, copied: bool) -> Any:
        """What Dynamo's callback takes."""
        values = dict(self._copies if copied else self._originals)
        for name, cell in zip(self._fields["f_code"].co_freevars, self._fields["closure"] or (), strict=True):
            with suppress(ValueError):  # an empty cell
                values[name] = cell.cell_contents
        return SimpleNamespace(f_locals=values, f_back=None, **self._fields)

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Those of the thread that missed. Its blocks count even if they have ended since."""
        if self._device is not None:
            torch.cuda.set_device(self._device)
        with ExitStack() as stack:
            stack.enter_context(Block(self._scoped))
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self._grad))
            torch.set_autocast_cache_enabled(self._autocast_cache)
            for device, dtype, enabled in self._autocast:
                torch.set_autocast_dtype(device, dtype)
                torch.set_autocast_enabled(device, enabled)
            for mode in self._modes:  # not entered, which could change their own state
                torch.overrides._push_mode(mode)
                stack.callback(torch.overrides._pop_mode)
            yield
