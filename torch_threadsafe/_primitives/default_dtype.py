"""A default dtype for one thread. torch's own is a C++ global, so its effects are imitated."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .edits import Edits
from .lock import compile_lock
from .per_thread import PerThread

_shared_dtype = torch.get_default_dtype
_own_dtype: PerThread[torch.dtype | None] = PerThread(None)

# These always give the default dtype unless told otherwise. They are told, rather than cast afterwards,
# because casting would need the memory twice and draw other random numbers.
_FACTORIES = frozenset(
    getattr(torch, name)
    for name in ("empty", "empty_strided", "eye", "linspace", "logspace", "ones", "rand", "randn", "zeros")
)
_EXPLICIT = frozenset([torch.Tensor.float, torch.Tensor.double, torch.Tensor.type, torch.Tensor.type_as])


def _get_default_dtype() -> torch.dtype:
    return _own_dtype.get() or _shared_dtype()


def _decides_dtype(argument: object) -> bool:
    if isinstance(argument, torch.Tensor):
        return argument.is_floating_point() or argument.is_complex()
    return isinstance(argument, torch.dtype) or hasattr(argument, "__array_interface__") or argument is float


class _OwnDtype(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, dtype = kwargs or {}, _get_default_dtype()
        if func in _EXPLICIT or any(map(_decides_dtype, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if func in _FACTORIES:
            return func(*args, **kwargs | {"dtype": dtype})
        # Floats made from Python numbers or integer tensors: torch.tensor([0.5]), torch.arange(4) / 2.
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.dtype is _shared_dtype() and result.dtype is not dtype:
            return result.detach().to(dtype).requires_grad_(result.requires_grad)
        return result


def _init_tensor(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """`torch.Tensor(3, 4)` bypasses function modes, but Python calls `__init__` on its result."""
    dtype = _own_dtype.get()
    if dtype and type(tensor) is torch.Tensor and not any(isinstance(arg, torch.Tensor) for arg in args):
        tensor.data = tensor.to(dtype)


@contextmanager
def own_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Holds the compile lock: a compile meanwhile would trace the stand-ins, and guard on them."""
    with compile_lock, ExitStack() as stack:
        if dtype is not _get_default_dtype():
            edits = Edits()
            stack.callback(edits.undo)
            edits.add(torch.Tensor, "__init__", _init_tensor)
            edits.replace(torch, "get_default_dtype", _get_default_dtype)
            stack.enter_context(_own_dtype.holding(dtype))
            stack.enter_context(_OwnDtype())
        yield
