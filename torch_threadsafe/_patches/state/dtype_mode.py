"""Gives one thread a default dtype of its own, though torch's is a C++ global.

A function mode sees the thread's calls. Most do not depend on the default, as they have a float among their
tensors. Factories are told the dtype, and arithmetic gets its integers in it, which is torch's rule of type
promotion. Any other call that depends on the default runs under the real one, set for that call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._core.compile_lock import compile_lock

_get_real, _set_real = torch._C.get_default_dtype, torch._C._set_default_dtype
_Function = Callable[..., Any]


class RealDefault:
    """torch's global, which can show another dtype than the process's. The compile lock protects it."""

    def __init__(self) -> None:
        self._hidden: torch.dtype | None = None  # the process's, while another is shown
        self._changes = 0

    def get(self) -> torch.dtype:
        """The process's. It takes no lock."""
        while True:
            changes = self._changes
            dtype = self._hidden or _get_real()
            if changes == self._changes:
                return dtype

    def set(self, dtype: torch.dtype) -> None:
        if dtype is self.get():  # Only a change comes with the lock.
            return
        if self._hidden is None:
            _set_real(dtype)
        else:
            self._hidden = dtype

    def show(self, dtype: torch.dtype | None) -> None:
        """None shows the process's again."""
        self._hidden, self._changes = self.get(), self._changes + 1
        _set_real(dtype or self._hidden)
        self._hidden, self._changes = dtype and self._hidden, self._changes + 1

    def call(self, dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
        if dtype is _get_real() and (torch.compiler.is_dynamo_compiling() or dtype is self.get()):
            return func(*args, **kwargs)
        return self.call_under(dtype, func, *args, **kwargs)

    def call_under(self, dtype: torch.dtype, func: _Function, /, *args: Any, **kwargs: Any) -> Any:
        """Other threads see `dtype` meanwhile. A compile must not, so this waits for one."""
        with compile_lock:
            shown, hidden = _get_real(), self._hidden
            try:
                self.show(dtype)
                return func(*args, **kwargs)
            finally:
                try:  # Not `show`, whose call an interrupt could skip.
                    _set_real(shown)
                finally:
                    self._hidden, self._changes = hidden, self._changes + 1


real_default = RealDefault()


class DtypeMode(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        """None once its block has ended, which another thread may do."""

    def __torch_function__(self, func: _Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.dtype is None or kwargs.get("dtype") is not None:
            return func(*args, **kwargs)
        if (rule := _RULES.get(func)) is None:
            first = args[0] if args else kwargs.get("tensor")  # `nn.init` passes it by name
            if isinstance(first, Tensor) and first.dtype.is_floating_point and type(func) not in _OPERATORS:
                return func(*args, **kwargs)
            rule = _any_call
        return rule(self.dtype, func, args, kwargs)


def use_mode(mode: DtypeMode | None) -> None:
    """Make `mode` this thread's only one of its kind.

    It goes beneath the program's modes, which are popped by position. torch keeps the device's lowest.
    """
    with _mode_stack() as modes:
        modes[:] = [each for each in modes if type(each) is not DtypeMode]
        if mode is not None:
            modes.insert([type(each).__name__ for each in modes[:1]].count("DeviceContext"), mode)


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


def has_other_torch_function(arguments: Any) -> bool:
    """For the fast paths of attention, which any mode rules out. That would change their rounding."""
    if torch.compiler.is_dynamo_compiling() or not torch._C._len_torch_function_stack():
        return bool(torch.overrides.has_torch_function(arguments))
    with _mode_stack() as modes:
        others = any(type(mode) is not DtypeMode for mode in modes)
        answer = torch.overrides.has_torch_function(arguments)
    return bool(torch.overrides.has_torch_function(arguments) if others else answer)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)


def _flat(values: Any) -> list[Any]:
    return [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]


def _unchanged(dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _any_call(dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
    if isinstance(func, _OPERATORS) and not str(func).startswith("aten."):  # It can make any tensor.
        return real_default.call(dtype, func, args, kwargs)
    inputs = _flat([*args, *[value for name, value in kwargs.items() if name != "out"]])
    if any(_is_float(value) or isinstance(value, torch.dtype | type) for value in inputs):
        return func(*args, **kwargs)
    if not any(isinstance(value, float | complex) for value in inputs):
        # Integers alone. The default matters only if floats come of them, and then nothing was changed.
        try:
            result = func(*args, **kwargs)
            if not any(_is_float(value) for value in _flat([result])):
                return result
        except RuntimeError:
            pass
    return real_default.call(dtype, func, args, kwargs)


def _factory(dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
    return func(*args, **(kwargs if kwargs.get("out") is not None else {**kwargs, "dtype": dtype}))


def _real_factory(dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
    """Makes floats, unless it is given a complex number."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, complex) or (isinstance(value, Tensor) and value.dtype.is_complex):
            return real_default.call(dtype, func, args, kwargs)
    return _factory(dtype, func, args, kwargs)


def _number_factory(dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
    """Makes floats if it is given one."""
    values = (*args, *kwargs.values())
    if any(isinstance(value, float | complex) or _is_float(value) for value in values):
        return _real_factory(dtype, func, args, kwargs)
    return _any_call(dtype, func, args, kwargs)


def _normal(dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
    has_tensors = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
    return (_any_call if has_tensors else _factory)(dtype, func, args, kwargs)


def _converter(dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
    """Python's floats become the default dtype. Tensors and arrays keep theirs."""
    data = args[0] if args else None
    if isinstance(data, Tensor) or hasattr(data, "__array_interface__"):
        return func(*args, **kwargs)
    if not _is_float(result := func(*args, **kwargs)):
        return result
    leaves = [data]
    while any(type(leaf) in (list, tuple) for leaf in leaves):
        leaves = _flat(leaves)
    if all(type(leaf) in (float, int, bool) for leaf in leaves):
        return _factory(dtype, func, args, kwargs)
    return real_default.call(dtype, func, args, kwargs)


def _to_floats(dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
    """An operator that converts integers to the default dtype before it computes."""
    if args and _is_float(args[0]):
        return func(*args, **kwargs)
    operands_are_real = all(
        type(arg) in (int, float) or (type(arg) is Tensor and not _is_float(arg)) for arg in args
    )
    if args and not kwargs and operands_are_real and type(args[0]) is Tensor and not args[0].is_quantized:
        return func(args[0].to(dtype), *args[1:])
    return _any_call(dtype, func, args, kwargs)


def _arithmetic(dtype: torch.dtype, func: _Function, args: Any, kwargs: Any) -> Any:
    """One that does so if its other operand is a Python float. Some refuse booleans."""
    converts = len(args) == 2 and type(args[1]) is float and getattr(args[0], "dtype", None) is not torch.bool
    return (_to_floats if converts else _any_call)(dtype, func, args, kwargs)


def _named(names: str, *owners: Any) -> list[_Function]:
    return [getattr(owner, name) for name in names.split() for owner in owners if hasattr(owner, name)]


_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_BY_RULE: list[tuple[_Function, list[_Function]]] = [
    (_unchanged, _named("float double half bfloat16 cfloat cdouble type", Tensor)),
    (_factory, _named("empty empty_strided empty_permuted eye ones zeros rand randn", torch)),
    (_factory, _named("bartlett_window blackman_window hamming_window hann_window kaiser_window", torch)),
    (_factory, _named("fftfreq rfftfreq", torch.fft)),
    (_real_factory, _named("linspace logspace", torch)),
    (_number_factory, _named("arange full", torch)),
    (_normal, [torch.normal]),
    (_converter, _named("tensor as_tensor", torch)),
    (_to_floats, _named("div true_divide __truediv__ __rdiv__ reciprocal sqrt rsqrt", torch, Tensor)),
    (_to_floats, _named("exp log log2 log10 log1p sin cos tanh sigmoid", torch, Tensor)),
    (_arithmetic, _named("add sub mul pow __radd__ __rsub__ __rmul__ __pow__ __rpow__", torch, Tensor)),
    (real_default.call, _named("ldexp", torch, Tensor)),
]
_RULES = {function: rule for rule, functions in _BY_RULE for function in functions}
