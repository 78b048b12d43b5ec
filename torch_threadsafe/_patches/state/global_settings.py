"""Determinism, matmul precision and the backends' flags are one for the process.

A compile saves some and puts them back. A setting that another thread chose meanwhile is lost, or the
compile, which saw both values, fails with "Global state changed while dynamo tracing". A graph is traced for
one set of values, so here a change waits for the compile in progress. Setting a value that holds does not.

Programs save and restore them by hand too, and two threads that do so at once leave one changed for good.
Here each is a `Setting`, so that it never sticks.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import redirect, wrap_in_place
from ..._patch import Patch
from ..groundwork import LOCK
from . import divided_flags
from .divided_flags import MATMUL_PRECISION, open_levels
from .setting import Setting

patch = Patch(
    "settings",
    "a process-wide setting is not reverted by a compile, and never sticks when threads restore it",
    uses=LOCK,
)

_Call = Callable[..., Any]
_UNREAD = object()


def _one_of_a_kind(value: Any) -> Any:
    return sys.intern(value) if type(value) is str else value


def _setting(read: _Call, waits: bool = True) -> Setting:
    def readable() -> Any:
        try:
            return _one_of_a_kind(read())
        except (RuntimeError, AttributeError):  # as after a mix of torch's older and newer precision flags
            return object()

    return Setting(readable, compile_lock if waits else None, sees_reads=True)


def _assign(setting: Setting, name: str, value: Any, write: _Call) -> None:
    """What a compile sets, it puts back."""
    if compile_lock.held():
        divided_flags.call(write, value) if open_levels else write(value)
    elif open_levels:
        setting = divided_flags.as_seen_here(setting, name)
        assign = functools.partial(setting.assign, _one_of_a_kind(value), write)
        divided_flags.alone(assign, guarded=setting.changing is compile_lock)
    else:
        setting.assign(_one_of_a_kind(value), write)


def _read(setting: Setting, read: _Call, *args: Any) -> Any:
    value = _UNREAD if open_levels else read(*args)
    if value is _UNREAD or open_levels:  # A block may have begun during the read.
        value = divided_flags.call(read, *args)
    return setting.note_read(value if type(value) is bool else _one_of_a_kind(value))


def _note_reads(edits: Edits, getter: _Call, setting: Setting) -> None:
    def get(original: _Call, /) -> Any:
        return original() if is_dynamo_compiling() else _read(setting, original)

    wrap_in_place(edits, getter, get)


@patch.step(
    "torch: use_deterministic_algorithms are_deterministic_algorithms_enabled",
    "torch._C: _get_deterministic_algorithms",
)
def _use_deterministic_algorithms(edits: Edits, root: ModuleType) -> None:
    setting = _setting(root._C._get_deterministic_algorithms)

    def use(original: _Call, /, mode: bool, warn_only: bool) -> None:
        if is_dynamo_compiling():
            original(mode, warn_only=warn_only)
            return
        warns = root.is_deterministic_algorithms_warn_only_enabled()
        with nullcontext() if warn_only is warns else compile_lock:
            _assign(
                setting,
                "determinism",
                mode,
                lambda on: original(on, warn_only=warn_only if on is mode else warns),
            )

    expect_parameters(root.use_deterministic_algorithms, "mode", "warn_only")
    wrap_in_place(edits, root.use_deterministic_algorithms, use)
    _note_reads(edits, root.are_deterministic_algorithms_enabled, setting)


@patch.step(
    "torch: set_float32_matmul_precision get_float32_matmul_precision",
    "torch._C: _get_float32_matmul_precision",
)
def _set_float32_matmul_precision(edits: Edits, root: ModuleType) -> None:
    setting = _setting(root._C._get_float32_matmul_precision)

    def choose(original: _Call, /, precision: str) -> None:
        if is_dynamo_compiling():
            original(precision)
        else:
            _assign(setting, MATMUL_PRECISION, precision, original)

    wrap_in_place(edits, root.set_float32_matmul_precision, choose)
    _note_reads(edits, root.get_float32_matmul_precision, setting)


def _name_of(owner: Any, attribute: str) -> str:
    """The one by which a block knows it. cuDNN's `allow_tf32` stands for the precisions of its operators."""
    if attribute not in ("allow_tf32", "fp32_precision"):
        return attribute
    backend, operator = vars(owner).get("backend"), vars(owner).get("op", "matmul")
    if operator == "matmul":
        return MATMUL_PRECISION
    return "torch.backends.cudnn.allow_tf32" if backend == "cuda" else attribute


def _attributes(edits: Edits, cls: Any) -> None:
    """For a class whose `__getattr__` and `__setattr__` read and write flags that compiles depend on."""

    @functools.cache
    def setting_of(owner: Any, name: str) -> Setting:
        return _setting(lambda: get_real(owner, name))

    def get(original: _Call, /, self: Any, name: str) -> Any:
        if is_dynamo_compiling():
            return original(self, name)
        return _read(setting_of(self, name), original, self, name)

    def set_(original: _Call, /, self: Any, name: str, value: Any) -> None:
        if is_dynamo_compiling() or name in ("backend", "op"):
            original(self, name, value)
        else:
            _assign(
                setting_of(self, name), _name_of(self, name), value, functools.partial(original, self, name)
            )

    get_real = wrap_in_place(edits, cls.__getattr__, get)
    wrap_in_place(edits, cls.__setattr__, set_)


@patch.step("torch.backends.cuda: cuBLASModule.__setattr__", "torch.backends: _FP32Precision.__setattr__")
def _matmul_flags(edits: Edits, cuda: ModuleType, backends: ModuleType) -> None:
    for cls in (cuda.cuBLASModule, backends._FP32Precision):
        _attributes(edits, cls)


@patch.step("torch.backends: ContextProp cudnn mkldnn")
def _backend_flags(edits: Edits, backends: ModuleType) -> None:
    for module in (backends, backends.cudnn, backends.mkldnn):
        for name, flag in vars(type(module)).items():
            if type(flag) is backends.ContextProp:
                _as_setting(edits, flag, f"{module.__name__}.{name}")


def _as_setting(edits: Edits, flag: Any, name: str) -> None:
    read, write = flag.getter, flag.setter
    setting = _setting(read, waits=name.endswith(".fp32_precision"))

    def get() -> Any:
        return read() if is_dynamo_compiling() else _read(setting, read)

    def set_(value: Any) -> None:
        write(value) if is_dynamo_compiling() else _assign(setting, name, value, write)

    edits.replace(flag, "getter", get)
    edits.replace(flag, "setter", set_)


def _between_compiles(already_holds: Callable[..., bool]) -> Callable[..., None]:
    def change(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        with nullcontext() if already_holds(*args, *kwargs.values()) else compile_lock:
            original(*args, **kwargs)

    return change


@patch.step("torch: set_default_tensor_type")
def _set_default_tensor_type(edits: Edits, root: ModuleType) -> None:
    wrap_in_place(edits, root.set_default_tensor_type, _between_compiles(lambda _: False))


@patch.step("torch: set_deterministic_debug_mode get_deterministic_debug_mode")
def _set_deterministic_debug_mode(edits: Edits, root: ModuleType) -> None:
    change = _between_compiles(lambda mode: mode == root.get_deterministic_debug_mode())
    wrap_in_place(edits, root.set_deterministic_debug_mode, change)


@patch.step("torch: set_default_dtype _C._set_default_dtype _C.get_default_dtype")
def _set_default_dtype(edits: Edits, root: ModuleType) -> None:
    """Waits at the C function. With `hand_swaps` applied, the call does not get there: that waits itself."""
    change, real = _between_compiles(lambda dtype: dtype is real()), root._C.get_default_dtype
    setter = functools.partial(change, root._C._set_default_dtype)
    redirect(edits, root.set_default_dtype, {"_C._set_default_dtype": setter})
