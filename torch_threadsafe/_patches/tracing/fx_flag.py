"""`torch.fx._symbolic_trace._is_fx_tracing_flag` is one global, set by every trace and so by every compile.

A compiled function called meanwhile on another thread raises "Detected that you are using FX to
symbolically trace a dynamo-optimized function".

The object in `sys.modules` becomes a wrapper that exposes the flag as a per-thread property. It keeps its
identity, only its class changes, so earlier importers hold the wrapper too. `Tracer.trace` and the
predicates, which use the global directly, are redirected to that property.
"""

from types import ModuleType

from ..._core.attributes import make_per_thread
from ..._editing.edits import Edits
from ..._patch import Patch
from ..groundwork import MODULE_GLOBALS, PER_THREAD

patch = Patch(
    "fx_flag",
    "one thread's FX trace does not make compiled calls raise in the others",
    uses=PER_THREAD + MODULE_GLOBALS,
)


@patch.step("torch.fx._symbolic_trace: _is_fx_tracing_flag", until="2.13")
def _flag(edits: Edits, symbolic_trace: ModuleType) -> None:
    make_per_thread(edits, symbolic_trace, {"_is_fx_tracing_flag": False}, hot=["is_fx_symbolic_tracing"])
