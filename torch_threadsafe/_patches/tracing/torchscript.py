"""TorchScript and the ONNX exporter keep the compilation in progress in globals, in Python and in C++.

Threads that script together fail with "Can't redefine method", overlapping exports get each other's opset,
and `is_in_onnx_export()` sends other threads' eager code down its export paths. Here they take the compile
lock, like every other tracer, and the flag covers only the export's own work.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._core.compile_lock import compile_lock
from ..._core.context import Block
from ..._core.slot import Slot
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import LOCK

patch = Patch("torchscript", "TorchScript and ONNX export take the compile lock", uses=LOCK)


def _locked(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "_frames_up" in kwargs:  # where TorchScript looks for the names that a class uses
        frame = sys._getframe()
        while frame.f_code.co_name != original.__name__ and frame.f_back is not None:
            frame, kwargs["_frames_up"] = frame.f_back, kwargs["_frames_up"] + 1
        kwargs["_frames_up"] += 1
    with compile_lock:
        return original(*args, **kwargs)


@patch.step("torch.jit._script: _script_impl", "torch.jit._recursive: create_script_module")
def _script(edits: Edits, script: ModuleType, recursive: ModuleType) -> None:
    for function in (script._script_impl, recursive.create_script_module):
        wrap_in_place(edits, function, _locked, rare=True)


@patch.step("torch.jit._trace: _trace_impl trace_module")
def _trace(edits: Edits, trace: ModuleType) -> None:
    for function in (trace._trace_impl, trace.trace_module):
        wrap_in_place(edits, function, _locked, rare=True)


@patch.step("torch.onnx: export is_in_onnx_export")
def _onnx(edits: Edits, onnx: ModuleType) -> None:
    exporting = Slot(False)

    def export(original: Callable[..., Any], /, **arguments: Any) -> Any:
        with compile_lock, Block({exporting: True}):
            return original(**arguments)

    def is_in_export(original: Callable[[], bool], /) -> bool:
        return original() and (not exporting.blocks or exporting.get())

    wrap_in_place(edits, onnx.export, export)
    wrap_in_place(edits, onnx.is_in_onnx_export, is_in_export)
