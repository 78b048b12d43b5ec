"""A default dtype for one block of work. torch's own is a C++ global, so its effects are imitated.

Inside the block a function mode gives the block's dtype to the tensors that would have had torch's, and
`torch.get_default_dtype` reports it. The real default never changes, so other threads' tensors, compiles and
guards notice nothing, and nobody has to wait.
"""

import sys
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
_FACTORIES = (
    *(torch.empty, torch.empty_strided, torch.eye, torch.linspace, torch.logspace),
    *(torch.normal, torch.ones, torch.rand, torch.randn, torch.zeros),
)
_EXPLICIT = tuple(
    getattr(torch.Tensor, name)
    for name in ("float", "double", "half", "bfloat16", "cfloat", "cdouble", "type", "type_as")
)
_CONVERTERS = (
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    torch.full,
    torch.arange,
    torch.sparse_coo_tensor,
)
_COMPLEX = {torch.float16: torch.complex32, torch.float32: torch.complex64, torch.float64: torch.complex128}
# These note, once and for all, which object `torch.get_default_dtype` is.
_DYNAMOS_TABLES = ("torch._dynamo.trace_rules", "torch._dynamo.variables.torch")


class _Getter(ScopedGlobal):
    def get(self) -> Any:
        return self.shared if sys._getframe(2).f_globals.get("__name__") in _DYNAMOS_TABLES else super().get()


class DefaultDtype:
    def __init__(self, edits: Edits) -> None:
        self.value: scope.Scoped[torch.dtype | None] = scope.Scoped(None, self._on_change)
        self._constructor, self._modes = Edits(), dict[scope.Block, _Mode]()
        self._getter = _Getter(edits, torch, "get_default_dtype")

        def get_default_dtype() -> torch.dtype:
            # Dynamo cannot trace a scoped value, but it traces the mode.
            return torch.empty(0).dtype if torch.compiler.is_dynamo_compiling() else self.get()

        self._get_default_dtype = get_default_dtype

    def get(self) -> torch.dtype:
        return self.value.get() or _real_dtype()

    def begin(self, dtype: torch.dtype) -> tuple[scope.Block, Callable[[], None]]:
        block = scope.Block({self.value: dtype, self._getter: self._get_default_dtype})
        mode = self._modes[block] = _Mode(self.value, block, dtype)
        block.on_each_thread = mode.on_this_thread
        mode.add()

        def end() -> None:
            del self._modes[block]
            block.end()
            mode.dtype = None  # for threads that outlive the block
            mode.remove()

        return block, end

    def _on_change(self) -> None:
        def __init__(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            """`torch.Tensor(3, 4)` bypasses function modes, but Python calls `__init__` on its result."""
            dtype = type(tensor) is torch.Tensor and self.value.get()
            if dtype and not any(isinstance(arg, torch.Tensor) for arg in args):
                tensor.data = tensor.to(dtype)

        for block, mode in self._modes.copy().items():
            mode.dtype = block.values.get(self.value)
        if not self.value.blocks:
            self._constructor.undo()
        elif not self._constructor.mark():
            self._constructor.add(torch.Tensor, "__init__", __init__)


class _Mode(TorchFunctionMode):
    def __init__(self, value: scope.Scoped[Any], block: scope.Block, dtype: torch.dtype | None) -> None:
        self._value, self._block, self.dtype = value, block, dtype

    def add(self) -> None:
        """Go beneath the program's modes, which are popped by position. torch keeps the device's lowest."""
        with _mode_stack() as modes:
            lowest = [type(mode).__name__ == "DeviceContext" for mode in modes[:1]].count(True)
            modes.insert(lowest + sum(type(mode) is _Mode for mode in modes), self)

    def remove(self) -> None:
        with _mode_stack() as modes:
            modes[:] = [
                mode for mode in modes if type(mode) is not _Mode or (mode is not self and mode.dtype)
            ]

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        self.add()
        try:
            yield
        finally:
            self.remove()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, dtype = kwargs or {}, self.dtype
        if dtype in (None, _real_dtype()) or func in _EXPLICIT or _decides_dtype([*args, *kwargs.values()]):
            return func(*args, **kwargs)
        # asyncio tasks share their thread's modes.
        if not torch.compiler.is_dynamo_compiling() and self._value.holder() is not self._block:
            return func(*args, **kwargs)
        return _imitate(dtype, func, args, kwargs)


@contextmanager
def _mode_stack() -> Iterator[list[Any]]:
    """This thread's function modes, lowest first, as a list to edit."""
    count = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]
    try:
        yield modes
    finally:
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)


def _imitate(dtype: torch.dtype, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """Call `func`, none of whose arguments says what dtype a float result has."""
    if func in _FACTORIES:
        return func(*args, **{**kwargs, "dtype": dtype})
    result = func(*args, **kwargs)
    if not isinstance(result, torch.Tensor) or result.dtype is dtype:
        return result
    if result.dtype.is_complex and dtype in _COMPLEX:
        dtype = _COMPLEX[dtype]
    elif not result.dtype.is_floating_point:
        return result
    try:
        return _compute_in(dtype, func, args, kwargs)
    except (TypeError, RuntimeError):  # it takes no dtype, so its result's is not the default's doing
        return result


def _compute_in(dtype: torch.dtype, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """Repeat a call that made floats of numbers or integer tensors. Casting its result would round twice."""
    if func in _CONVERTERS or not any(isinstance(arg, torch.Tensor) for arg in args):
        return func(*args, **{**kwargs, "dtype": dtype})
    if func is torch.where:
        return func(args[0], *[torch.as_tensor(arg, dtype=dtype, device=args[0].device) for arg in args[1:]])
    return func(*[arg.to(dtype) if isinstance(arg, torch.Tensor) else arg for arg in args], **kwargs)


def _decides_dtype(arguments: Any) -> bool:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            decides = argument.dtype.is_floating_point or argument.dtype.is_complex or argument.is_quantized
        elif isinstance(argument, list | tuple):
            decides = _decides_dtype(argument)
        elif argument is None or type(argument) in (bool, int, float, str):
            decides = False
        else:  # `dtype=int` is a dtype too
            decides = isinstance(argument, torch.dtype | type) or hasattr(argument, "__array_interface__")
        if decides:
            return True
    return False
