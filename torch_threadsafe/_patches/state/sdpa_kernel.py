"""`sdpa_kernel` saves the process-wide choice of attention backends, sets it, and restores it.

Other threads' attention is restricted too, and fails with "No available kernel". Overlapping blocks restore
each other's choice, so that flash attention, say, stays disabled for good. Here the choice is a scoped value.

torch reads its C++ flags inside the operator. They normally hold the newest block's choice. Once a block
begins in a process that has had a second thread, the operator sets them to its caller's, and calls that need
different choices take turns.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._core.context import Block
from ..._core.slot import Slot
from ..._core.turns import Turns
from ..._editing.edits import Edits
from ..._editing.rewrite import redirect, wrap_in_place
from ..._patch import Patch
from ..groundwork import SCOPES
from .operators import DISPATCHER, intercept

patch = Patch("sdpa_kernel", "an sdpa_kernel() block chooses the backends for its own work", uses=SCOPES)

_Choice = dict[str, Any]  # by the name of the getter in torch._C
_ORDER = "_get_sdp_priority_order"
_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")


class _Flags:
    """Stands in for `torch._C` in the functions that read and set the choice."""

    def __init__(self, backends: list[str]) -> None:
        self._setters = {f"_get_{name}_sdp_enabled": f"_set_sdp_use_{name}" for name in backends}
        self._setters[_ORDER] = "_set_sdp_priority_order"
        for getter, setter in self._setters.items():
            setattr(self, getter, functools.partial(self._get, getter))
            setattr(self, setter, functools.partial(self._set, getter))
        # Its `shared` is None for as long as the real flags are the process's own choice.
        self.choice: Slot[_Choice | None] = Slot(None, self._rest)
        self.turns = Turns()
        self._written: _Choice | None = None  # protected by the lock on blocks, as the real flags are

    def own_choice(self, choosing: Iterator[Any]) -> Iterator[Any]:
        """Run the generator of `sdpa_kernel` as a block."""
        with context.lock:
            if context.is_threaded():
                intercept(torch.ops.aten.scaled_dot_product_attention.default, _attend)
            if self.choice.shared is None:
                self.choice.shared = {getter: getattr(torch._C, getter)() for getter in self._setters}
            block, before = Block({self.choice: self.choice.get()}), self._get(_ORDER)
        try:
            yield from choosing
        finally:
            order = self._get(_ORDER)
            block.end()
            if order != before:  # torch restores the order of the enabled backends only
                self._set(_ORDER, order)

    def _get(self, getter: str) -> Any:
        with context.lock:
            choice = self.choice.get()
            return copy.copy(choice[getter]) if choice else getattr(torch._C, getter)()

    def _set(self, getter: str, value: Any) -> None:
        with context.lock:
            choice = self.choice.get()
            if choice and isinstance(value, type(choice[getter])):
                self.choice.set_in(self.choice.holder(), choice | {getter: value})
            else:  # torch's setter raises its own error for a bad value
                getattr(torch._C, self._setters[getter])(value)

    def call(self, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        choice = self.choice.get()
        try:
            return self.turns.run(choice, self._call_with, choice, operator, args, kwargs)
        finally:
            if self._written is not None:
                self._rest()

    def _call_with(self, choice: _Choice | None, operator: Any, args: Any, kwargs: Any) -> Any:
        if self.choice.shared is not None:
            self._write(choice)
        return operator(*args, **kwargs)

    def _write(self, choice: _Choice | None) -> None:
        with context.lock:
            if (choice := choice or self.choice.shared) is not None and choice is not self._written:
                for getter, value in choice.items():
                    getattr(torch._C, self._setters[getter])(value)
                self._written = choice

    def _rest(self) -> None:
        """Between calls the flags are what stock torch would have, for code that reads them directly."""
        with context.lock:
            if self.turns.is_idle():
                newest = next(reversed(self.choice.blocks), None)
                self._write(newest.values.get(self.choice) if newest else None)
                if newest is None:
                    self.choice.shared = self._written = None


_installed: list[_Flags] = []


def _attend(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _installed[0].call(run, *args, **kwargs) if _installed else run(*args, **kwargs)


def _use_flags(edits: Edits, cuda: ModuleType, flags: _Flags, backend: str) -> None:
    getter, setter = getattr(flags, f"_get_{backend}_sdp_enabled"), getattr(flags, f"_set_sdp_use_{backend}")

    def is_enabled(original: Callable[[], bool], /) -> Any:
        return original() if torch.compiler.is_dynamo_compiling() else getter()

    def enable(original: Callable[[bool], None], /, enabled: bool) -> Any:
        return original(enabled) if torch.compiler.is_dynamo_compiling() else setter(enabled)

    wrap_in_place(edits, getattr(cuda, f"{backend}_sdp_enabled"), is_enabled)
    wrap_in_place(edits, getattr(cuda, f"enable_{backend}_sdp"), enable)


@patch.step(
    "torch.nn.attention: sdpa_kernel.__wrapped__ _cur_sdpa_kernel_backends _sdpa_kernel _backend_names",
    "torch.backends.cuda: " + " ".join(f"{name}_sdp_enabled enable_{name}_sdp" for name in _BACKENDS),
    "torch._C: _get_sdp_priority_order _set_sdp_priority_order",
    *DISPATCHER,
)
def _backends(edits: Edits, attention: ModuleType, cuda: ModuleType) -> None:
    flags = _Flags(list(attention._backend_names))

    def sdpa_kernel(original: Callable[..., Iterator[Any]], /, **arguments: Any) -> Iterator[Any]:
        return flags.own_choice(original(**arguments))

    for function in (attention._cur_sdpa_kernel_backends, attention._sdpa_kernel):
        redirect(edits, function, {"torch._C": flags})
    for name in _BACKENDS:
        _use_flags(edits, cuda, flags, name)
    wrap_in_place(edits, attention.sdpa_kernel.__wrapped__, sdpa_kernel)
    _installed[:] = [flags]
    edits.on_undo(_installed.clear)


class _ScopedVariable(Slot[Any]):
    """Has the methods of a context variable. The real one cannot be reset on another thread."""

    def set(self, value: Any) -> Block:  # type: ignore[override]
        return Block({self: value})

    def reset(self, block: Block) -> None:
        block.end()


@patch.step(
    "torch.nn.attention: sdpa_kernel.__wrapped__ _sdpa_kernel_uses_priority _is_sdp_priority_order_active",
    since="2.15",
)
def _priority_flag(edits: Edits, attention: ModuleType) -> None:
    targets = {"_sdpa_kernel_uses_priority": _ScopedVariable(False)}
    for function in (attention.sdpa_kernel.__wrapped__, attention._is_sdp_priority_order_active):
        redirect(edits, function, targets)
