"""Globals that say what the current call is in the middle of: compiling, exporting, a dispatch mode.

Another thread's eager code believes them. `torch.compiler.is_compiling()` is true there, so libraries take
their tracing paths (transformers then mixes hidden states between threads), and flags that overlapping
blocks save and restore stay set for good. Here each thread has its own.
"""

import threading
from types import ModuleType

from .._patch import Patch
from .._primitives.edits import Edits
from .._primitives.module_globals import make_per_thread
from .._primitives.rewrite import Attribute, redirect

patch = Patch("mode_flags", "is_compiling(), is_exporting() and the dispatch-mode flags are per thread")


_SESSION_FLAGS = ("_is_compiling_flag", "_is_exporting_flag")
_compiler_flags: list[object] = []  # what make_per_thread returned for torch.compiler


@patch.step("torch.compiler")
def _compiler(edits: Edits, compiler: ModuleType) -> None:
    flags = ["_is_non_strict_tracing_flag"] if hasattr(compiler, "_is_non_strict_tracing_flag") else []
    if not hasattr(compiler, "_session_flags"):  # which keeps them per thread
        flags += _SESSION_FLAGS
    if flags:
        defaults, hot = dict.fromkeys(flags, False), ["is_compiling", "is_exporting"]
        _compiler_flags[:] = [make_per_thread(edits, compiler, defaults, hot=hot, on_demand=True)]


@patch.step("torch.compiler", "torch._export.utils")
def _export(edits: Edits, compiler: ModuleType, utils: ModuleType) -> None:
    if not hasattr(compiler, "_session_flags"):
        targets = {f"torch.compiler.{flag}": Attribute(_compiler_flags[0], flag) for flag in _SESSION_FLAGS}
        redirect(edits, utils._compiling_state_context.__wrapped__, targets)


@patch.step("torch.utils._python_dispatch")
def _dispatch_modes(edits: Edits, python_dispatch: ModuleType) -> None:
    flags = (
        "_is_in_torch_dispatch_mode",
        "_is_in_non_infra_torch_dispatch_mode",
        "_is_in_any_mode_without_ignore_compile_internals",
    )
    make_per_thread(edits, python_dispatch, dict.fromkeys(flags, False))


@patch.step("torch._ops")
def _pre_dispatch_modes(edits: Edits, ops: ModuleType) -> None:
    # Export's modes. Printing a tensor in another thread pops them, for one.
    make_per_thread(edits, ops, {"_mode_stack_state_for_pre_dispatch": ops._ModeStackStateForPreDispatch})


@patch.step("torch._library.fake_impl")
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


@patch.step("torch._dynamo.eval_frame")
def _in_compiled_module(edits: Edits, eval_frame: ModuleType) -> None:
    block = _InCompiledModule()
    redirect(edits, eval_frame._is_in_optimized_module, {"_in_optimized_module": Attribute(block, "inside")})
    edits.replace(eval_frame, "_set_in_optimized_module", lambda: block)


@patch.step("torch._dynamo.graph_bytecode_inputs", "torch._functorch._aot_autograd.runtime_wrappers")
def _graph_objects(edits: Edits, inputs: ModuleType, runtime_wrappers: ModuleType) -> None:
    # Each warm call puts the streams, events and opaque objects for its graph here; each compile clears it.
    name = "index_to_external_object_weakref"
    make_per_thread(edits, inputs, {name: type(getattr(inputs, name))}, importers=[runtime_wrappers])
