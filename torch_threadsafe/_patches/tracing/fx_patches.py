"""`Tracer.trace` replaces `nn.Module.__call__` and `__getattr__` for the whole process.

Other threads' modules then go through the tracer: they raise "NameError: module is not installed as a
submodule", return a Proxy, or add nodes to the trace. Here the replacements cover only the trace's work.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._core.attributes import make_per_thread, own_getattr, swapped
from ..._core.slot import PerThread
from ..._editing.edits import Edits
from ..._editing.rewrite import redirect, wrap_in_place
from ..._patch import Patch
from ..groundwork import MODULE_GLOBALS, SCOPES

patch = Patch(
    "fx_patches",
    "a trace's changes to nn.Module do not reach unrelated threads",
    uses=SCOPES + MODULE_GLOBALS,
)

# None outside a trace, else whether this thread's traces can all do without patches.
_passive: PerThread[bool | None] = PerThread(None)


@patch.step(
    "torch.fx._symbolic_trace: CURRENT_PATCHER _Patcher.patch_method _PatchedFnSetAttr.patch "
    "_PatchedFnSetAttr.revert"
)
def _methods(edits: Edits, symbolic_trace: ModuleType) -> None:
    make_per_thread(edits, symbolic_trace, {"CURRENT_PATCHER": None})
    redirect(edits, symbolic_trace._Patcher.patch_method, {"getattr": _getattr})
    wrap_in_place(edits, symbolic_trace._PatchedFnSetAttr.patch, _begin)
    wrap_in_place(edits, symbolic_trace._PatchedFnSetAttr.revert, _end)


def _begin(original: Callable[..., None], /, self: Any) -> None:
    if not (hasattr(self, "block") and self.block.is_open):  # FX can apply one twice
        self.block = swapped(self.frame_dict, self.fn_name, self.new_fn)


def _end(original: Callable[..., None], /, self: Any) -> None:
    self.block.end() if hasattr(self, "block") else original(self)  # else it began before install()


def _getattr(target: Any, name: str, *default: Any) -> Any:
    return getattr(target, name, *default) if default else own_getattr(target, name)


@patch.step(
    "torch.fx._symbolic_trace: Tracer.trace _Patcher.patch_method _patch_wrapped_functions",
    "torch.fx.experimental.proxy_tensor: PythonKeyTracer",
)
def _spare_compiles(edits: Edits, symbolic_trace: ModuleType, proxy_tensor: ModuleType) -> None:
    """Leave `nn.Module` and `torch.fx.wrap` functions unpatched while a compile traces.

    Warm functions can have guards on these. A dispatcher in their place fails such a guard, and the call
    would wait for the compile to end. Nothing is lost: a compile's tracer passes tensors, not proxies, and
    for tensors each of FX's replacements only calls the original.
    """
    passive_tracer = proxy_tensor.PythonKeyTracer

    def trace(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
        with _passive.holding(type(self) is passive_tracer and _passive.get() is not False):
            return original(self, *args, **kwargs)

    def unless_passive(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if _passive.get() else wrapped(*args, **kwargs)

    wrap_in_place(edits, symbolic_trace.Tracer.trace, trace)
    edits.wrap(symbolic_trace._Patcher, "patch_method", unless_passive)
    edits.wrap(symbolic_trace, "_patch_wrapped_functions", unless_passive)
