"""A default dtype for one block of work. torch's own is a C++ global, so its effects are imitated.

Inside the block, `torch.get_default_dtype` and `torch.set_default_dtype` read and assign a scoped value, and
a function mode gives that dtype to the tensors that would have had torch's. Other threads still find torch's
own functions under these names, so their compiles and guards notice nothing, and nobody has to wait.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..._primitives import scope
from ..._primitives.edits import Edits
from ..._primitives.module_globals import ScopedGlobal

_real_dtype = torch.get_default_dtype

# These are told the dtype at once. A first try without it would spend random numbers, or much memory.
_FACTORIES = frozenset(
    getattr(torch, name)
    for name in (
        "empty",
        "empty_strided",
        "eye",
        "linspace",
        "logspace",
        "normal",
        "ones",
        "rand",
        "randn",
        "zeros",
    )
)
_EXPLICIT = frozenset([torch.Tensor.float, torch.Tensor.double, torch.Tensor.type, torch.Tensor.type_as])
_CONVERTERS = frozenset([torch.tensor, torch.as_tensor, torch.asarray, torch.full, torch.arange])


class DefaultDtype:
    def __init__(self, edits: Edits) -> None:
        self._dtype: scope.Scoped[torch.dtype | None] = scope.Scoped(None, self._watch_constructor)
        self._constructor = Edits()
        self._accessors: dict[scope.Scoped[Any], Any] = {
            ScopedGlobal(edits, torch, "get_default_dtype"): self._get,
            ScopedGlobal(edits, torch, "set_default_dtype"): self._set,
        }

    @contextmanager
    def block(self) -> Iterator[None]:
        """Until the end of this block, setting the default dtype affects only the work that it covers."""
        with scope.Block({self._dtype: self._get(), **self._accessors}) as block, _Mode(self._get, block):
            block.on_each_thread = lambda: _Mode(self._get, block)
            yield

    def _get(self) -> torch.dtype:
        return self._dtype.get() or _real_dtype()

    def _set(self, dtype: torch.dtype, /) -> None:
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError("only floating-point types are supported as the default type")
        self._dtype.set_in(self._dtype.holder(), dtype)

    def _watch_constructor(self) -> None:
        """`torch.Tensor(3, 4)` bypasses function modes, but Python calls `__init__` on its result."""

        def __init__(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            dtype = type(tensor) is torch.Tensor and self._dtype.get()
            if dtype and not any(isinstance(arg, torch.Tensor) for arg in args):
                tensor.data = tensor.to(dtype)

        if not self._dtype.blocks:
            self._constructor.undo()
        elif not self._constructor.mark():
            self._constructor.add(torch.Tensor, "__init__", __init__)


class _Mode(TorchFunctionMode):
    def __init__(self, get_dtype: Callable[[], torch.dtype], block: scope.Block) -> None:
        self._get_dtype, self._block = get_dtype, block

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._block.is_open:  # on a thread that has outlived the block
            return func(*args, **kwargs)
        dtype = self._get_dtype()
        if dtype is _real_dtype() or func in _EXPLICIT or _decides_dtype([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        if func in _FACTORIES:
            return func(*args, **kwargs | {"dtype": dtype})
        result = func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or result.dtype is not _real_dtype():
            return result
        try:
            return _compute_in(dtype, func, args, kwargs)
        except (TypeError, RuntimeError):  # it takes no dtype, so its result's is not the default's doing
            return result


def _compute_in(dtype: torch.dtype, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """Repeat a call that made floats of numbers or integer tensors. Casting its result would round twice."""
    if func is torch.where:
        mask, *choices = args
        return func(mask, *(torch.as_tensor(choice, dtype=dtype, device=mask.device) for choice in choices))
    if func in _CONVERTERS or not any(isinstance(arg, torch.Tensor) for arg in args):
        return func(*args, **kwargs | {"dtype": dtype})
    return func(*(arg.to(dtype) if isinstance(arg, torch.Tensor) else arg for arg in args), **kwargs)


def _decides_dtype(argument: object) -> bool:
    if isinstance(argument, torch.Tensor):
        return argument.is_floating_point() or argument.is_complex()
    if isinstance(argument, list | tuple):
        return any(map(_decides_dtype, argument))
    return isinstance(argument, torch.dtype) or hasattr(argument, "__array_interface__") or argument is float
