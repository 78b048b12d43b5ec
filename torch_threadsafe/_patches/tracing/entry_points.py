"""Only Dynamo takes the compile lock; FX, export, AOTAutograd and Inductor can be entered without it.

They keep the state of the trace in progress in globals (the patcher, the decomposition table, the
deserializer, Inductor's class attributes). Overlapping runs raise "CURRENT_PATCHER is None" or
"_CURRENT_DESERIALIZER is already set", or record a different graph. Here every way in takes the lock.
"""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import LOCK

patch = Patch("tracing", "FX traces, exports and direct compiles take the compile lock", uses=LOCK)

ENTRY_POINTS = {
    # A new Tracer notes which functions `math` holds, so it must not see another trace's wrappers there.
    "new_tracer": "torch.fx._symbolic_trace:Tracer.__init__",
    "trace": "torch.fx._symbolic_trace:Tracer.trace",
    "make_fx": "torch.fx.experimental.proxy_tensor:_MakefxTracer.trace",
    # The gradient of an eager torch.cond, and its like, would join whichever make_fx is in progress.
    "subgraph": "torch._higher_order_ops.utils:materialize_as_graph",
    "subgraph_tracer": "torch._higher_order_ops.utils:_maybe_reenter_make_fx",
    "export": "torch.export._trace:_export",
    "export_for_training": "torch.export._trace:_export_for_training",
    "decompositions": "torch.export.exported_program:ExportedProgram.run_decompositions",
    "export_load": "torch._export.serde.serialize:GraphModuleDeserializer.deserialize",
    "fullgraph_capture": "torch._dynamo.convert_frame:fullgraph_capture",
    "inductor": "torch._inductor.compile_fx:compile_fx",
    "inductor_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "standalone_compile": "torch._inductor.standalone_compile:standalone_compile",
    "cache_artifacts": "torch.compiler._cache:CacheArtifactManager.serialize",
}


def _locked(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with compile_lock:
        result = original(*args, **kwargs)
    compile_lock.outlast_lender()
    return result


def _lock(name: str, target: str) -> None:
    @patch.step(target, name=name)
    def apply(edits: Edits, module: ModuleType) -> None:
        wrap_in_place(edits, operator.attrgetter(target.partition(":")[2])(module), _locked)


for _name, _target in ENTRY_POINTS.items():
    _lock(_name, _target)


@patch.step("torch._functorch.aot_autograd: create_aot_state")
def _aot_autograd(edits: Edits, aot_autograd: ModuleType) -> None:
    # Every AOTAutograd compile begins here, and lasts as long as the stack that it passes.
    def until_stack_closes(original: Callable[..., Any], /, stack: ExitStack, **arguments: Any) -> Any:
        compile_lock.__enter__()
        stack.callback(compile_lock.release)
        return original(stack, **arguments)

    expect_parameters(aot_autograd.create_aot_state, "stack")
    wrap_in_place(edits, aot_autograd.create_aot_state, until_stack_closes)
