"""Compiled autograd is one switch in C++, which every backward pass reads as it begins.

Other threads' passes are compiled too, and two at once raise "Trying to run compiled autograd within another
compiled autograd call", or crash. Here switching it on is a block, and the real switch is on only during a
pass in that block. Such a pass runs alone. Plain passes run together.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._core.attributes import make_per_thread, make_scoped, own_block
from ..._core.slot import Slot
from ..._core.turns import Turns
from ..._editing.edits import Edits
from ..._patch import Patch
from ..groundwork import MODULE_GLOBALS, SCOPES, handover

patch = Patch(
    "limits", "compiled autograd compiles only its own block's backward passes", uses=SCOPES + MODULE_GLOBALS
)

_SET = "torch._C._dynamo.compiled_autograd.set_autograd_compiler"
_OFF = None, False
_FLAGS = ("compiled_autograd_enabled", "compiled_autograd_enabled_force_eager", "active_disable_ctx", "depth")


class _Switch:
    """Leaves everything to torch until somebody switches it on."""

    def __init__(self) -> None:
        self._set_real = torch._C._dynamo.compiled_autograd.set_autograd_compiler
        self._compiler: Slot[tuple[Any, bool]] = Slot(_OFF)
        self._is_in_use = False
        # A pass within a pass can be on one of autograd's threads, for which its caller waits.
        self._turns = Turns(is_exempt=lambda: torch._C._current_graph_task_id() != -1)

    def set(self, compiler: Any, dynamic: bool) -> Any:
        self._is_in_use = self._is_in_use or compiler is not None
        if not self._is_in_use:
            return self._set_real(compiler, dynamic)
        before = self._compiler.get()
        self._compiler.set((compiler, dynamic))
        return before

    def in_turn(self, engine: Callable[..., Any]) -> Callable[..., Any]:
        if not self._is_in_use:
            return engine
        wanted = self._compiler.get()
        return functools.partial(self._turns.run, wanted[0] and object(), self._run, wanted, engine)

    def _run(self, wanted: tuple[Any, bool], engine: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self._set_real(*wanted)
        try:
            return engine(*args, **kwargs)
        finally:
            self._set_real(*before)


@patch.step(
    f"torch._dynamo.compiled_autograd: _enable.__wrapped__ _disable.__wrapped__ {' '.join(_FLAGS)}",
    "torch._dynamo.compiled_autograd: in_compiled_autograd_region",
    "torch._C: _dynamo.compiled_autograd.set_autograd_compiler _current_graph_task_id",
    needs=[handover.autograd],
)
def _compiled_autograd(edits: Edits, module: ModuleType) -> None:
    switch = _Switch()
    make_scoped(edits, module, *_FLAGS)
    make_per_thread(edits, module, {"in_compiled_autograd_region": False}, on_demand=True)
    for manager in (module._enable, module._disable):
        own_block(edits, manager, {_SET: switch.set})
    handover.before_backward(edits, switch.in_turn)
