"""Only Dynamo takes the compile lock; FX, export, AOTAutograd and Inductor can be entered without it.

They keep the state of the trace in progress in globals (the patcher, the decomposition table, the
deserializer, Inductor's class attributes). Overlapping runs raise "CURRENT_PATCHER is None" or
"_CURRENT_DESERIALIZER is already set", or record a different graph. Here every way in takes the lock.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from .._patch import Patch
from .._primitives.edits import Edits, expect_parameters
from .._primitives.lock import compile_lock, under_compile_lock
from .._primitives.rewrite import wrap_in_place

patch = Patch("tracing", "FX traces, exports and direct compiles take the compile lock")


def _locked(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with compile_lock:
        return original(*args, **kwargs)


def _lock_entries(module_name: str, *paths: str) -> None:
    @patch.step(module_name)
    def lock(edits: Edits, module: ModuleType) -> None:
        for path in paths:
            owner, _, name = path.rpartition(".")
            if owner:
                edits.wrap(getattr(module, owner), name, under_compile_lock)
            else:  # other modules hold it by name
                wrap_in_place(edits, getattr(module, name), _locked)


# A new Tracer notes which functions `math` holds, so it must not see another trace's wrappers there.
_lock_entries("torch.fx._symbolic_trace", "Tracer.__init__", "Tracer.trace")
_lock_entries("torch.fx.experimental.proxy_tensor", "_MakefxTracer.trace")
_lock_entries("torch.export._trace", "_export", "_export_for_training")
_lock_entries("torch.export.exported_program", "ExportedProgram.run_decompositions")
_lock_entries("torch._export.serde.serialize", "GraphModuleDeserializer.deserialize")
_lock_entries("torch._dynamo.convert_frame", "fullgraph_capture")
_lock_entries("torch._inductor.compile_fx", "compile_fx", "compile_fx_inner")
_lock_entries("torch._inductor.standalone_compile", "standalone_compile")
_lock_entries("torch.compiler._cache", "CacheArtifactManager.serialize")


@patch.step("torch._functorch.aot_autograd")
def _lock_aot_autograd(edits: Edits, aot_autograd: ModuleType) -> None:
    # Every AOTAutograd compile begins here, and lasts as long as the stack that it passes.
    def until_stack_closes(original: Callable[..., Any], /, stack: ExitStack, **arguments: Any) -> Any:
        stack.enter_context(compile_lock)
        return original(stack, **arguments)

    expect_parameters(aot_autograd.create_aot_state, "stack")
    wrap_in_place(edits, aot_autograd.create_aot_state, until_stack_closes)
