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
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._core.context import Block
from ..._core.slot import Slot
from ..._core.turns import Turns
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import redirect, wrap_in_place
from ..._patch import Patch
from ..groundwork import SCOPES, WITH_DYNAMO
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

    @contextmanager
    def block(self, *lasting: str) -> Iterator[None]:
        """For code that changes the choice and restores it. What it leaves of `lasting` outlasts it."""
        with context.lock:
            if context.is_threaded():
                intercept(torch.ops.aten.scaled_dot_product_attention.default, _attend)
            if self.choice.shared is None:
                self.choice.shared = {getter: getattr(torch._C, getter)() for getter in self._setters}
            block, before = Block({self.choice: self.choice.get()}), [*map(self._get, lasting)]
        try:
            yield
        finally:
            after = [*map(self._get, lasting)]
            block.end()
            for getter, old, new in zip(lasting, before, after, strict=True):
                if new != old:
                    self._set(getter, new)

    def block_of_a_graph(self) -> AbstractContextManager[None]:
        """A graph sets the choice with plain calls, and goes back to the one that it was traced under."""
        return self.block(*self._setters)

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
        with flags.block(_ORDER):  # torch restores the order of the enabled backends only
            yield from original(**arguments)

    for function in (attention._cur_sdpa_kernel_backends, attention._sdpa_kernel):
        redirect(edits, function, {"torch._C": flags})
    for name in _BACKENDS:
        _use_flags(edits, cuda, flags, name)
    wrap_in_place(edits, attention.sdpa_kernel.__wrapped__, sdpa_kernel)
    _installed[:] = [flags]
    edits.on_undo(_installed.clear)


@patch.step(
    "torch._dynamo.variables.ctx_manager: SDPAKernelVariable.enter",
    "torch._dynamo.output_graph: OutputGraph.add_cleanup_hook",
    needs=[_backends],
)
def _while_traced(edits: Edits, managers: ModuleType) -> None:
    def enter(original: Callable[..., Any], /, self: Any, tx: Any) -> Any:
        tx.output.add_cleanup_hook((block := ExitStack()).close)  # It runs after Dynamo's own restoring.
        block.enter_context(flags.block_of_a_graph())
        return original(self, tx)

    flags = _installed[0]
    expect_parameters(managers.SDPAKernelVariable.enter, "self", "tx")
    wrap_in_place(edits, managers.SDPAKernelVariable.enter, enter)


@patch.step(
    "torch.fx.graph_module: _method_from_src",
    "torch.fx.interpreter: Interpreter.run",
    "torch.nn.attention: _sdpa_kernel",
    WITH_DYNAMO,
    needs=[_backends],
)
def _in_graphs(edits: Edits, graph_module: ModuleType, fx: ModuleType, attention: ModuleType) -> None:
    """Dynamo's graph is run as generated code, or node by node if a backend traces it again."""

    def generate(original: Callable[..., Any], /, **arguments: Any) -> Any:
        method = original(**arguments)
        return _in_own_block(method) if "_sdpa_kernel" in method.__code__.co_names else method

    def run(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(self, *args, **kwargs)
        chooses = self.graph.find_nodes(op="call_function", target=attention._sdpa_kernel, sort=False)
        return (_in_own_block(original) if chooses else original)(self, *args, **kwargs)

    wrap_in_place(edits, graph_module._method_from_src, generate)
    wrap_in_place(edits, fx.Interpreter.run, run)


def _in_own_block(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not (_installed and context.is_threaded()):
            return function(*args, **kwargs)
        with _installed[0].block_of_a_graph():
            return function(*args, **kwargs)

    return run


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
