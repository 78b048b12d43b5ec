"""Globals that say what the current call is in the middle of: compiling, exporting, a dispatch mode.

Another thread's eager code believes them. `torch.compiler.is_compiling()` is true there, so libraries take
their tracing paths (transformers then mixes hidden states between threads), and flags that overlapping
blocks save and restore stay set for good. They describe state that torch keeps per thread, so here they are
per thread too.
"""

import threading
from types import ModuleType
from typing import Any

from ..._core.attributes import make_per_thread, redirect_users
from ..._core.slot import OwnObject, PerThread
from ..._editing.edits import Edits
from ..._editing.rewrite import Attribute, redirect
from ..._patch import Patch
from ..groundwork import MODULE_GLOBALS, PER_THREAD

patch = Patch(
    "mode_flags",
    "is_compiling(), is_exporting() and the dispatch-mode flags are per thread",
    uses=PER_THREAD + MODULE_GLOBALS,
)

_SESSION_FLAGS = ("_is_compiling_flag", "_is_exporting_flag")
_DISPATCH_FLAGS = (
    "_is_in_torch_dispatch_mode",
    "_is_in_non_infra_torch_dispatch_mode",
    "_is_in_any_mode_without_ignore_compile_internals",
)


@patch.step(
    f"torch.compiler: {' '.join(_SESSION_FLAGS)}",
    "torch._export.utils: _compiling_state_context.__wrapped__",
    until="2.15",
)
def _compiling(edits: Edits, compiler: ModuleType, utils: ModuleType) -> None:
    defaults, hot = dict.fromkeys(_SESSION_FLAGS, False), ["is_compiling", "is_exporting"]
    flags = make_per_thread(edits, compiler, defaults, hot=hot, on_demand=True)
    targets = {f"torch.compiler.{name}": target for name, target in flags.items()}
    redirect(edits, utils._compiling_state_context.__wrapped__, targets)


@patch.step("torch.compiler: _is_non_strict_tracing_flag", since="2.12", until="2.15")
def _non_strict_tracing(edits: Edits, compiler: ModuleType) -> None:
    make_per_thread(edits, compiler, {"_is_non_strict_tracing_flag": False}, on_demand=True)


@patch.step(f"torch.utils._python_dispatch: {' '.join(_DISPATCH_FLAGS)}")
def _dispatch_modes(edits: Edits, python_dispatch: ModuleType) -> None:
    make_per_thread(edits, python_dispatch, dict.fromkeys(_DISPATCH_FLAGS, False))


@patch.step("torch._ops: _mode_stack_state_for_pre_dispatch _ModeStackStateForPreDispatch")
def _pre_dispatch_modes(edits: Edits, ops: ModuleType) -> None:
    # Export's modes. Printing a tensor in another thread pops them, for one.
    make_per_thread(edits, ops, {"_mode_stack_state_for_pre_dispatch": ops._ModeStackStateForPreDispatch})


@patch.step("torch._library.fake_impl: global_ctx_getter get_none")
def _fake_kernel_context(edits: Edits, fake_impl: ModuleType) -> None:
    make_per_thread(edits, fake_impl, {"global_ctx_getter": fake_impl.get_none})


class _InCompiledModule(threading.local):
    """Entered by every call of a compiled module, so it is a plain counter rather than a property."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1

    @property
    def inside(self) -> bool:
        return self.depth > 0


@patch.step("torch._dynamo.eval_frame: _in_optimized_module _is_in_optimized_module _set_in_optimized_module")
def _in_compiled_module(edits: Edits, eval_frame: ModuleType) -> None:
    block = _InCompiledModule()
    redirect(edits, eval_frame._is_in_optimized_module, {"_in_optimized_module": Attribute(block, "inside")})
    edits.replace(eval_frame, "_set_in_optimized_module", lambda: block)


_GRAPH_OBJECTS = "index_to_external_object_weakref"


@patch.step(
    f"torch._dynamo.graph_bytecode_inputs: {_GRAPH_OBJECTS}",
    "torch._functorch._aot_autograd.runtime_wrappers",
)
def _graph_objects(edits: Edits, inputs: ModuleType, runtime_wrappers: ModuleType) -> None:
    """Each warm call puts its graph's streams, events and opaque objects here; each compile clears it."""
    own: OwnObject[Any] = OwnObject(PerThread(factory=type(getattr(inputs, _GRAPH_OBJECTS))))
    for module in (inputs, runtime_wrappers):
        redirect_users(edits, module, {_GRAPH_OBJECTS: Attribute(own, "value")})
