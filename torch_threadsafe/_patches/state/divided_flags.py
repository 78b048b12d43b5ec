"""Blocks for the C++ flags that choose a kernel: those of cuDNN, oneDNN and NNPACK, and TF32.

A block sets the real flags, as on stock torch. An operator that reads them, or a getter, first swaps out the
blocks that do not cover its caller. Callers that need different flags take turns. Where threads only take
turns, every block covers every caller, so nothing is ever swapped.

Dynamo's guards read cuBLAS's precision too. It is swapped under the compile lock, and put back before that is
released, so a compile sees one value from start to end.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import torch

from ..._core import context
from ..._core.compile_lock import compile_lock
from ..._core.context import Block, here
from ..._core.locks import after_fork
from ..._core.slot import PerThread, Slot
from ..._core.turns import Turns
from ..groundwork.draws import is_capturing
from .operators import intercept
from .setting import Setting, SettingInBlock

_T = TypeVar("_T")

LAYERS = (
    *("convolution", "_convolution", "convolution_backward", "mkldnn_convolution", "cudnn_convolution"),
    *("_batch_norm_impl_index", "_batch_norm_with_update", "ctc_loss", "grid_sampler"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "_cudnn_rnn_backward", "mkldnn_rnn_layer_backward"),
)
"""The operators that choose a backend."""

PRODUCTS = (
    *("mm", "bmm", "mv", "dot", "_addmm_activation", "gelu", "gelu_", "gelu_backward"),
    *(name + end for name in ("addmm", "baddbmm", "addbmm", "addmv") for end in ("", "_")),
    *("_scaled_dot_product_flash_attention_for_cpu_backward", "_scaled_dot_product_flash_attention_for_cpu"),
)
"""Those that ask for a precision, or whether oneDNN is on."""

MATMUL_PRECISION = "matmul precision"
"""The name of each of the settings for it."""


class Flags(NamedTuple):
    """Some of the real flags. `write` takes what `read` gave."""

    read: Callable[[], tuple[Any, ...]]
    write: Callable[..., object]
    names: frozenset[str] = frozenset()
    """The public settings among them, such as "torch.backends.cudnn.enabled"."""


def flags_of(backend: ModuleType) -> Flags:
    """Those that the `flags()` of `backend` sets."""
    if backend is torch.backends.nnpack:
        return Flags(lambda: (torch._C._get_nnpack_enabled(),), backend.set_flags)
    unchanged = [None] * len(backend.set_flags.__defaults__)
    names = [f"{backend.__name__}.{name[1:]}" for name in inspect.signature(backend.set_flags).parameters]
    return Flags(functools.partial(backend.set_flags, *unchanged), backend.set_flags, frozenset(names))


class _Level:
    """An open block.

    Args:
        guarded: Whether it may change what Dynamo's guards read.
        rests: Whether the real flags are its own between calls, for code that reads them directly.
    """

    def __init__(self, flags: tuple[Flags, ...], guarded: bool, rests: bool) -> None:
        self.flags, self.guarded, self.rests = flags, guarded, rests
        self.other_side: list[tuple[Any, ...]] = []
        """While it is swapped in, the values outside it. Otherwise its own."""
        self.was_swapped = False
        self.settings: dict[Setting, Setting] = {}

    def read(self) -> list[tuple[Any, ...]]:
        return [each.read() for each in self.flags]

    def write(self, values: list[tuple[Any, ...]]) -> None:
        for each, own in zip(self.flags, values, strict=True):
            each.write(*own)


_Stack = tuple[_Level, ...]  # outermost first
_levels: Slot[Any] = Slot(None)
_turns = Turns()
open_levels: set[_Level] = set()
"""Each from before it changes a flag until it has restored it."""
_has_turn: PerThread[bool] = PerThread(False)


class _Real:
    """Which blocks the real flags reflect. Protected by the lock on blocks."""

    stack: _Stack = ()
    swap: tuple[_Level, list[Any], list[Any], _Stack] | None = None
    """The one under way. After an interrupt or a fork, the next caller finishes it."""

    @classmethod
    def become(cls, wanted: _Stack) -> None:
        with context.lock:
            while cls.swap or cls.stack != wanted:
                if cls.swap is None:
                    depth = len(cls.stack)
                    inwards = cls.stack == wanted[:depth]
                    level = wanted[depth] if inwards else cls.stack[-1]
                    after = wanted[: depth + 1] if inwards else cls.stack[:-1]
                    cls.swap = level, level.other_side, level.read(), after
                level, values, kept, after = cls.swap
                level.write(values)
                level.other_side, level.was_swapped, cls.stack, cls.swap = kept, True, after, None


def _among(blocks: Any) -> _Stack:
    return tuple([level for block in blocks if (level := block.values.get(_levels))])


def _resting() -> _Stack:
    return tuple([level for level in _among(tuple(_levels.blocks)) if level.rests])


def _rest() -> None:
    with context.lock:
        if _turns.is_idle():
            _Real.become(_resting())


after_fork(_rest)


def _any_is_guarded() -> bool:
    return any(level.guarded for level in _among(tuple(_levels.blocks)))


def _own() -> _Stack:
    return _among(reversed(here().blocks))


def as_seen_here(setting: Setting, name: str) -> Setting:
    """`setting`, unless one of the caller's blocks has a value of its own for it."""
    for level in _among(here().blocks):
        if any(name in each.names for each in level.flags):
            return level.settings.setdefault(setting, SettingInBlock(setting))
    return setting


def call(function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """Call `function` while the real flags are the caller's."""
    own, work = _own(), functools.partial(function, *args, **kwargs)
    # A thread that C++ started may be working for an operator that has the turn, as OpenMP's do.
    if _has_turn.get() or (context.local.context is None and context.find_caller() is None and not own):
        return work()
    if _levels.blocks and _any_is_guarded() and own != (resting := _resting()):
        if not (compile_lock.held() or is_capturing()):
            return alone(work)
        own = resting  # A graph will be used wherever its guards pass, so it gets the precision they see.
    return _in_turn(own, own, work)


def alone(work: Callable[[], _T], guarded: bool = False) -> _T:
    """The same with no other caller beside it, for `work` that changes the flags."""
    with compile_lock if guarded or _any_is_guarded() else nullcontext():
        return _in_turn(object(), _own(), work)


def _in_turn(key: object, wanted: _Stack, work: Callable[[], _T]) -> _T:
    def run() -> _T:
        nested = _has_turn.get()
        try:
            _has_turn.set(True)
            if _Real.stack != wanted or _Real.swap:
                _Real.become(wanted)
            return work()
        finally:
            _has_turn.set(nested)
            if key is not wanted:
                _Real.become(_own() if nested else _resting())

    try:
        return _turns.run(key, run)
    finally:
        if open_levels:
            _rest()


@contextmanager
def block(
    manager: AbstractContextManager[Any],
    flags: tuple[Flags, ...],
    operators: tuple[str, ...],
    *,
    guarded: bool = False,
    rests: bool = True,
) -> Iterator[None]:
    """Run `manager`, which sets `flags` and restores them, so that `operators` obey it in its block alone."""
    level = _Level(flags, guarded, rests or not context.is_threaded())

    def enter() -> None:
        with context.lock:
            if context.is_threaded():
                _intercept(operators)
            level.other_side = level.read()
            _Real.stack += (level,)
            manager.__enter__()
            _levels.set_in(covering, level)

    def leave() -> None:
        with context.lock:
            if _Real.stack[-1:] == (level,) and not level.was_swapped:
                _Real.stack = _Real.stack[:-1]
                manager.__exit__(None, None, None)
            else:  # What it would restore may be another block's, or have been assigned since.
                _Real.become(())
                values = level.read()
                manager.__exit__(None, None, None)
                level.write(values)
            covering.end()

    with Block() as covering:
        try:
            open_levels.add(level)
            alone(enter, guarded)
            try:
                yield
            finally:
                alone(leave)
        finally:
            open_levels.discard(level)


@functools.cache
def _intercept(names: tuple[str, ...]) -> None:
    for name in names:
        packet = getattr(torch.ops.aten, name)
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if torch._C._dispatch_has_kernel(operator.name()):  # not TorchScript's own
                intercept(operator, call)


def _matmul_precision() -> tuple[Any, ...]:
    """torch has one older setting and two newer ones. It refuses to give the first while they disagree."""
    newer = [torch._C._get_fp32_precision_getter(backend, "matmul") for backend in ("cuda", "mkldnn")]
    _set_newer_precisions("ieee", "ieee")
    older = torch._C._get_float32_matmul_precision()
    _set_newer_precisions(*newer)
    return older, *newer


def _set_matmul_precision(older: str, *newer: str) -> None:
    torch._C._set_float32_matmul_precision(older)
    _set_newer_precisions(*newer)


def _set_newer_precisions(*values: str) -> None:
    """A value that is inherited from `torch.backends.fp32_precision` stays so."""
    for backend, value in zip(("cuda", "mkldnn"), values, strict=True):
        torch._C._set_fp32_precision_setter(backend, "matmul", "none")
        if torch._C._get_fp32_precision_getter(backend, "matmul") != value:
            torch._C._set_fp32_precision_setter(backend, "matmul", value)


def precision_block(precision: str) -> AbstractContextManager[None]:
    """The block for which torch has no `with` statement."""

    @contextmanager
    def choose() -> Iterator[None]:
        before = _matmul_precision()
        torch._C._set_float32_matmul_precision(precision)
        yield
        _set_matmul_precision(*before)

    flags = Flags(_matmul_precision, _set_matmul_precision, frozenset([MATMUL_PRECISION]))
    return block(choose(), (flags,), LAYERS + PRODUCTS, guarded=True, rests=False)
