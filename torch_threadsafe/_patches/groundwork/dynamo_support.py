"""What Dynamo has to know about the core."""

import _thread
import queue
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from ..._core.attributes import ModuleWithSlots
from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits
from ..._editing.rewrite import functions_of, uses
from ..._editing.source import code_tree
from ..._patch import NotNeeded, Step, step

C_EVAL_FRAME = "torch._C._dynamo.eval_frame"
STRATEGIES = f"{C_EVAL_FRAME}: _FrameAction _FrameExecStrategy set_code_exec_strategy"

_T = TypeVar("_T")
_hidden: set[str] = set()


@step("groundwork", "torch._dynamo.convert_frame: compile_lock")
def share_lock(edits: Edits, convert_frame: ModuleType) -> None:
    """Not undone: a thread may hold the lock, and torch cannot tell it from its own."""
    compile_lock.share_with(convert_frame)


@step("groundwork", STRATEGIES, "torch._dynamo.eval_frame")
def skip_our_frames(edits: Edits, c_eval_frame: ModuleType) -> None:
    """Keep Dynamo from compiling our own functions when they run inside a compiled call.

    What they call is still compiled, and Dynamo can still trace through them.
    """
    actions = c_eval_frame._FrameAction
    skip = c_eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    for name in [name for name in list(sys.modules) if name.startswith("torch_threadsafe._")]:
        if "._check" not in name and name not in _hidden:
            _hidden.add(name)
            module = sys.modules[name]
            steps: list[Any] = [value.apply for value in vars(module).values() if type(value) is Step]
            for function in (*functions_of(module, containers=True), *steps):
                for code in code_tree(function.__code__):
                    c_eval_frame.set_code_exec_strategy(code, skip)


# Dynamo knows a module by its exact type in two places, and would break the graph at one that has our class.


@step(
    "groundwork", "torch._dynamo.symbolic_convert: istype InstructionTranslatorBase.IMPORT_NAME", until="2.11"
)
def accept_imported_modules(edits: Edits, symbolic_convert: ModuleType) -> None:
    if not uses(symbolic_convert.InstructionTranslatorBase.IMPORT_NAME, "istype"):
        raise NotNeeded("this torch accepts a subclass of the module type")
    istype = symbolic_convert.istype

    def istype_or_ours(value: object, allowed: Any) -> Any:
        return istype(sys if issubclass(type(value), ModuleWithSlots) else value, allowed)

    edits.replace(symbolic_convert, "istype", istype_or_ours)


@step("groundwork", "torch._dynamo.variables.builder: SourcelessBuilder.create PythonModuleVariable")
def accept_sourceless_modules(edits: Edits, builder: ModuleType) -> None:
    def create(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and issubclass(type(args[-1]), ModuleWithSlots):
            return builder.PythonModuleVariable(args[-1])
        return wrapped(*args, **kwargs)

    edits.wrap(builder.SourcelessBuilder, "create", create)


def is_process_wide(exchange: Callable[[_T], _T], unusual: _T, usual: _T) -> bool:
    """Whether a value in Dynamo's C code, which `exchange` sets and returns, is seen by other threads."""
    before, seen = exchange(unusual), queue.SimpleQueue[_T]()
    _thread.start_new_thread(lambda: seen.put(exchange(usual)), ())  # which is no thread of the program's
    answer = seen.get()
    exchange(before)
    return answer == unusual
