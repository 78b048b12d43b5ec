"""Programs and libraries save the default dtype or an init function, assign their own, and put it back.

Two threads that do so at once leave the process with half-precision or uninitialised weights for good. Here
each is a `Setting`, so such assignments reach everybody, as on stock, but never stick.

`scoped()` and the adapters go further: their `dtype_block` keeps the dtype from other threads altogether.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._core.attributes import own, properties_of
from ..._core.compile_lock import compile_lock
from ..._core.context import Block, here
from ..._core.locks import after_fork
from ..._core.slot import Slot, as_block
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import redirect, wrap_in_place
from ..._patch import Patch
from ..groundwork import LOCK, MODULE_GLOBALS, handover
from .dtype_mode import DtypeMode, has_other_torch_function, real_default, use_mode
from .setting import Setting

patch = Patch(
    "hand_swaps",
    "a default dtype or init function never sticks, and those of scoped() or a library cover only its block",
    uses=LOCK + MODULE_GLOBALS,
)

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

_modes: dict[Block, DtypeMode] = {}
_shown: dict[Block, None] = {}
"""Blocks that began before there was a second thread. They cover all, so theirs is the real default."""
_for_good, _while_needed = Edits(), Edits()  # protected by the lock on blocks


def _on_change() -> None:
    for block, mode in list(_modes.items()):
        mode.dtype = block.values.get(_dtype)
        if not block.is_open:
            del _modes[block]
    if not _modes:
        _while_needed.undo()
    elif not _while_needed.mark():
        _while_needed.add(torch.Tensor, "__init__", _construct)


_dtype: Slot[torch.dtype | None] = Slot(None, _on_change)


def begin_dtype_block(dtype: torch.dtype | None = None, owner: object = None) -> Block:
    """`torch.set_default_dtype` in this block changes only the block. It starts with the caller's default."""
    dtype = dtype or _dtype.get() or real_default.get()
    block = Block(owner=owner)
    if context.is_threaded():
        with context.lock:
            _modes[block] = DtypeMode(dtype)
            if not _for_good.mark():
                _keep_fast_paths()
    else:
        _shown[block] = None
    _assign_in(block, dtype)
    return block


def end_dtype_block(block: Block) -> None:
    block.end()
    _put_in_force(block)


@contextmanager
def dtype_block(dtype: torch.dtype | None = None) -> Iterator[None]:
    block = begin_dtype_block(dtype)
    try:
        yield
    finally:
        end_dtype_block(block)


def _assign_in(block: Block, dtype: torch.dtype) -> None:
    _dtype.set_in(block, dtype)
    _put_in_force(block)


def _put_in_force(block: Block) -> None:
    if block in _shown:
        with compile_lock:
            if not block.is_open:
                del _shown[block]
            _show_newest()
    _follow_blocks()


def _show_newest() -> None:
    real_default.show(next(reversed(_shown)).values.get(_dtype) if _shown else None)


def _forget_lost_threads() -> None:
    """One of them may have been showing its own dtype for a call."""
    if not compile_lock.held():
        _show_newest()


after_fork(_forget_lost_threads)


def _follow_blocks() -> None:
    """Give this thread the mode of the block that covers it."""
    in_use, mode = here().own, _callers_mode()
    if mode is not in_use.get(_dtype):  # Else leave the stack alone: Dynamo empties it while it traces.
        in_use[_dtype] = mode
        use_mode(mode)


def _callers_mode() -> DtypeMode | None:
    return _modes.get(block) if _modes and (block := _dtype.holder()) else None


def _construct(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    """`torch.Tensor(3, 4)` passes no mode, but Python calls `__init__` on its result."""
    dtype = type(tensor) is torch.Tensor and _dtype.get()
    if dtype and tensor.dtype is not dtype and not any(isinstance(arg, torch.Tensor) for arg in args):
        is_data = len(args) == 1 and hasattr(args[0], "__len__") and not isinstance(args[0], torch.Size)
        tensor.data = (
            torch.tensor(args[0], dtype=dtype, device=tensor.device) if is_data else tensor.to(dtype)
        )


def _keep_fast_paths() -> None:
    for cls in (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder):
        redirect(_for_good, cls.forward, {"torch.overrides.has_torch_function": has_other_torch_function})


def _cover_backward(engine: Callable[..., Any]) -> Callable[..., Any]:
    """torch takes a mode off while it handles a call, and `backward()` is one."""
    if (mode := _callers_mode()) is None:
        return engine

    def run(*args: Any, **kwargs: Any) -> Any:
        was_on = mode in torch.overrides._get_current_function_mode_stack()
        try:
            use_mode(mode)
            return engine(*args, **kwargs)
        finally:
            use_mode(mode if was_on else None)

    return run


@patch.step(
    "torch: set_default_dtype get_default_dtype set_default_tensor_type",
    "torch._C: get_default_dtype _set_default_dtype",
    "torch._C: _len_torch_function_stack _pop_torch_function_stack _push_on_torch_function_stack",
    "torch._ops: OpOverload OpOverloadPacket",
    "torch.overrides: _get_current_function_mode_stack",
    needs=[handover.autograd],
)
def default_dtype(edits: Edits, root: ModuleType) -> None:
    setting, real = Setting(real_default.get, compile_lock), root._C.get_default_dtype

    @functools.wraps(real)
    def get_default_dtype() -> Any:
        if torch.compiler.is_dynamo_compiling():  # It cannot trace a slot, but it traces the mode.
            return torch.empty(0).dtype
        return _dtype.get() or setting.note_read(real_default.get())

    def set_default_dtype(original: Callable[[Any], None], /, dtype: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or not any(dtype is known for known in DTYPES):
            original(dtype)
        elif _dtype.blocks and (block := _dtype.holder()) is not None:
            _assign_in(block, dtype)
        elif not (compile_lock.held() and dtype is real_default.get()):  # as every compile does when it ends
            setting.assign(dtype, real_default.set)

    def set_default_tensor_type(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if (block := _dtype.holder()) is None:
            return original(*args, **kwargs)

        def change() -> Any:
            original(*args, **kwargs)
            return real()

        return _assign_in(block, real_default.call_under(block.values[_dtype], change))

    expect_parameters(root.set_default_dtype, "d")
    edits.replace(root, "get_default_dtype", get_default_dtype)
    real.__module__, home = root._C.__name__, real.__module__  # where pickle now finds it
    edits.on_undo(lambda: setattr(real, "__module__", home))
    wrap_in_place(edits, root.set_default_dtype, set_default_dtype)
    wrap_in_place(edits, root.set_default_tensor_type, set_default_tensor_type)
    handover.before_backward(edits, _cover_backward)
    context.on_new_blocks.append(_follow_blocks)
    edits.on_undo(lambda: context.on_new_blocks.remove(_follow_blocks))
    edits.on_undo(_for_good.undo)


@patch.step("torch._dynamo.variables.torch: constant_fold_functions", "torch._C: get_default_dtype")
def _constant_in_graphs(edits: Edits, variables: ModuleType) -> None:
    """Dynamo may have noted our getter in place of torch's. Not undone: it needs torch's afterwards too."""
    variables.constant_fold_functions.setdefault(torch._C.get_default_dtype)


def own_registration(edits: Edits, generator: Any) -> None:
    """For a `@contextmanager` that replaces the methods by which an `nn.Module` takes in tensors."""
    names = ("register_parameter", "register_buffer")
    redirect(edits, generator, {f"nn.Module.{name}": own(torch.nn.Module, name) for name in names})
    wrap_in_place(edits, generator, as_block)


@patch.step("torch.nn.init")
def _init_functions(edits: Edits, init: ModuleType) -> None:
    state = vars(init)

    class Assigning:
        """Has no `__get__`, so reading goes straight to the module's dict."""

        def __init__(self, name: str) -> None:
            self._name = name
            self._setting = Setting(lambda: state.get(name))

        def __set__(self, module: ModuleType, value: Any) -> None:
            self._setting.assign(value, functools.partial(state.__setitem__, self._name))

        def __delete__(self, module: ModuleType) -> None:
            del state[self._name]
            delattr(type(module), self._name)  # or reading the name would find this object

    # `uniform` and its like are the deprecated names of `uniform_`.
    for name in [name for name in state if name[0] != "_" and f"{name.rstrip('_')}_" in state]:
        properties_of(init).add(edits, name, Assigning(name), None)
