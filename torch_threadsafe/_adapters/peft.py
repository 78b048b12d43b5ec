"""With `low_cpu_mem_usage=True`, PEFT replaces `nn.Module.register_parameter` and some of torch's factories.

A model that another thread builds or loads meanwhile gets meta weights, without an error. Here the
replacements, and the flag that suspends them, cover only their block.
"""

from types import ModuleType
from typing import Any

import torch

from .._core.attributes import Global, own_block
from .._core.slot import Slot
from .._editing.edits import Edits
from .._editing.rewrite import redirect
from .._patches.state.hand_swaps import own_registration, patch


class _Flags:
    """Stands for the function on which PEFT keeps its flag."""

    def __init__(self) -> None:
        self._slot = Slot(False)

    _skip = property(lambda self: self._slot.get(), lambda self, skip: self._slot.set(skip))


@patch.step("peft.utils.integrations: _init_on_device.__wrapped__ _skip_init_on_device.__wrapped__")
def _peft(edits: Edits, integrations: ModuleType) -> None:
    # Not dispatchers, which other threads' compiles would trace and guard on.
    factories = {name: Global(edits, torch, name) for name in ("empty", "zeros", "ones", "full")}

    def set_factory(module: ModuleType, name: str, factory: Any) -> None:
        factories[name].set(factory)

    flags, on_device = {"_init_on_device": _Flags()}, integrations._init_on_device.__wrapped__
    redirect(edits, on_device, flags | {"setattr": set_factory})
    own_registration(edits, on_device)
    own_block(edits, integrations._skip_init_on_device, flags)
