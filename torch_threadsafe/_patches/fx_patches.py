"""`Tracer.trace` replaces `nn.Module.__call__` and `__getattr__` for the whole process.

Other threads' modules then go through the tracer: they raise "NameError: module is not installed as a
submodule", return a Proxy, or add nodes to the trace. Here the replacements apply to the tracing thread.
"""

from types import ModuleType
from typing import Any

from .._patch import Patch
from .._primitives.edits import Edits
from .._primitives.module_globals import make_per_thread
from .._primitives.per_thread import PerThread
from .._primitives.rewrite import redirect
from .._primitives.swap import own_getattr, own_setattr

patch = Patch("fx_patches", "a trace's changes to nn.Module reach only the tracing thread")

# None outside a trace, else whether this thread's traces can all do without patches.
_passive: PerThread[bool | None] = PerThread(None)


@patch.step("torch.fx._symbolic_trace")
def _dispatch_on_owner(edits: Edits, symbolic_trace: ModuleType) -> None:
    make_per_thread(edits, symbolic_trace, {"CURRENT_PATCHER": None})
    redirect(edits, symbolic_trace._Patcher.patch_method, {"getattr": _getattr})
    for method in (symbolic_trace._PatchedFnSetAttr.patch, symbolic_trace._PatchedFnSetAttr.revert):
        redirect(edits, method, {"setattr": own_setattr})


def _getattr(target: Any, name: str, *default: Any) -> Any:
    return getattr(target, name, *default) if default else own_getattr(target, name)


@patch.step("torch.fx._symbolic_trace", "torch.fx.experimental.proxy_tensor")
def _spare_compiles(edits: Edits, symbolic_trace: ModuleType, proxy_tensor: ModuleType) -> None:
    """Leave everything unpatched while AOTAutograd traces.

    Even a dispatcher fails the guards of warm functions that call `super().__call__` or a `torch.fx.wrap`
    function, and they would wait for the compile to end. The tracer that compiles use works on tensors,
    not proxies, so for it every one of these patches merely calls the original.
    """
    passive_tracer = proxy_tensor.PythonKeyTracer

    def trace(wrapped: Any, tracer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _passive.holding(type(tracer) is passive_tracer and _passive.get() is not False):
            return wrapped(*args, **kwargs)

    def unless_passive(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None if _passive.get() else wrapped(*args, **kwargs)

    edits.wrap(symbolic_trace.Tracer, "trace", trace)
    edits.wrap(symbolic_trace._Patcher, "patch_method", unless_passive)
    edits.wrap(symbolic_trace, "_patch_wrapped_functions", unless_passive)
