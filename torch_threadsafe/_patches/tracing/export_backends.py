"""Export switches cuDNN, oneDNN and NNPACK off for the process, so that no graph names their kernels.

For as long as it lasts, other threads' operators use other kernels, which are slower and round differently.
Here, beside other threads, the flags stay as they are. The exporter reads them as off, and they really are
off only while it traces one of the few operators whose C++ asks: convolutions, batch norms and RNNs. That is
a block, so other threads' layers keep their own flags even then.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import LOCK
from ..state import divided_flags

patch = Patch("export_backends", "other threads keep cuDNN and oneDNN during an export", uses=LOCK)

_ASKS = re.compile(r"conv(olution|\dd|_t)|(batch|instance)_norm|lstm|gru|rnn|ctc_loss|grid_sampl|affine_grid")


def _runs_other_code(target: Any) -> bool:
    if isinstance(target, torch._ops.HigherOrderOperator | torch.nn.Module):
        return True
    name = getattr(target, "_qualified_op_name", None) or getattr(target, "_name", None)
    return isinstance(name, str) and not name.startswith(("aten::", "prims::"))


def _may_ask(target: Any) -> bool:
    """Whether calling `target` may read the flags in C++."""
    return _runs_other_code(target) or bool(_ASKS.search(getattr(target, "__name__", "")))


@patch.step(
    "torch.export._trace: _ignore_backend_decomps.__wrapped__",
    "torch._export.non_strict_utils: _NonStrictTorchFunctionHandler.__torch_function__",
    "torch.fx.interpreter: Interpreter.run_node",
    "torch._dynamo.utils: run_node",
    "torch._ops: HigherOrderOperator",
    "torch.backends: ContextProp cudnn.enabled mkldnn.enabled",
)
def _per_operator(
    edits: Edits, trace: ModuleType, non_strict: ModuleType, interpreter: ModuleType, utils: ModuleType
) -> None:
    switch_off: list[Callable[[], AbstractContextManager[None]]] = []  # protected by the compile lock

    def trace_call(targets: tuple[Any, ...], function: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        if not (compile_lock.held() and switch_off and any(map(_may_ask, targets))):
            return function(*args, **kw)
        with divided_flags.block(switch_off[0](), flags, divided_flags.LAYERS):
            if any(map(_runs_other_code, targets)):  # which may take any time, so it gets no turn
                return function(*args, **kw)
            return divided_flags.call(function, *args, **kw)

    # The three places from which an export calls operators.
    def from_python(original: Callable[..., Any], /, self: Any, func: Any, **arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(self, func, **arguments)
        return trace_call((func,), original, self, func, **arguments)

    def from_graph(original: Callable[..., Any], /, self: Any, n: Any) -> Any:
        return trace_call((n.target, self.module if n.op == "call_module" else None), original, self, n)

    def from_dynamo(original: Callable[..., Any], /, node: Any, nnmodule: Any, **arguments: Any) -> Any:
        return trace_call((node.target, nnmodule), original, node=node, nnmodule=nnmodule, **arguments)

    def ignore_backends(original: Callable[[], Iterator[None]], /) -> Iterator[None]:
        if compile_lock.held() and switch_off:  # a nested block
            yield
        elif not context.is_threaded():
            yield from original()
        else:
            with compile_lock:
                during = Edits()
                try:
                    switch_off.append(contextmanager(original))
                    during.on_undo(switch_off.clear)
                    wrap_in_place(during, handler.__torch_function__, from_python)
                    wrap_in_place(during, interpreter.Interpreter.run_node, from_graph)
                    wrap_in_place(during, utils.run_node, from_dynamo)
                    for backend in (torch.backends.cudnn, torch.backends.mkldnn):
                        _read_as_off(during, vars(type(backend))["enabled"])
                    yield
                finally:
                    during.undo()

    flags = tuple(divided_flags.flags_of(getattr(torch.backends, n)) for n in ("mkldnn", "nnpack", "cudnn"))
    handler = non_strict._NonStrictTorchFunctionHandler
    expect_parameters(handler.__torch_function__, "self", "func")
    expect_parameters(interpreter.Interpreter.run_node, "self", "n")
    expect_parameters(utils.run_node, "tracer", "node", "args", "kwargs", "nnmodule")
    wrap_in_place(edits, trace._ignore_backend_decomps.__wrapped__, ignore_backends)


def _read_as_off(edits: Edits, flag: Any) -> None:
    real = flag.getter
    edits.replace(flag, "getter", lambda: not compile_lock.held() and real())
