"""`sdpa_kernel` saves the process-wide choice of attention backends, sets it, and restores it.

Overlapping blocks restore each other's choice, so that flash attention, say, stays disabled for good, and
the first to end takes away the backends of the second. Here each block's choice is a scoped value. torch's
flags live in C++ and cannot be divided, so a backend is enabled while any block wants it.
"""

import warnings
from types import ModuleType
from typing import Any

from ..._errors import ThreadSafetyWarning
from ..._patch import Patch
from ..._primitives import scope
from ..._primitives.edits import Edits
from ..._primitives.rewrite import redirect
from ..groundwork import SCOPES

patch = Patch(
    "sdpa_kernel", "overlapping sdpa_kernel() blocks leave the attention backends as they were", uses=SCOPES
)


class _Saved(list[Any]):
    """What `sdpa_kernel` saves on entry and passes back on exit."""

    block: scope.Block


class _Choices:
    """Stands in for the two functions with which `sdpa_kernel` reads and writes torch's flags."""

    def __init__(self, attention: ModuleType) -> None:
        self._read, self._write = attention._cur_sdpa_kernel_backends, attention._sdpa_kernel
        self._wanted: scope.Scoped[list[Any]] = scope.Scoped([])
        self._enclosing: dict[scope.Block, tuple[scope.Block, ...]] = {}
        self._overlapped = False

    def save(self, with_priority: bool = False) -> _Saved:
        with scope.lock:
            enclosing = scope.in_force()
            if set(self._wanted.blocks) <= set(enclosing):
                # The flags are the caller's own, and a plain call may have changed them.
                self._wanted.set_in(self._wanted.holder(), self._read(True))
            else:
                self._overlapped = True
            saved = _Saved(self._read(with_priority))
            saved.block = scope.Block({self._wanted: self._wanted.get()})
            self._enclosing[saved.block] = enclosing
            return saved

    def choose(self, backends: list[Any], set_priority: bool = False) -> None:
        with scope.lock:
            if isinstance(backends, _Saved):
                self._overlapped |= self._wanted.blocks[-1:] != [backends.block]
                backends.block.end()
                del self._enclosing[backends.block]
            else:
                self._wanted.set_in(self._wanted.holder(), backends)
            outer = {block for open_block in self._wanted.blocks for block in self._enclosing[open_block]}
            choices = [
                block.values[self._wanted] for block in self._wanted.blocks[::-1] if block not in outer
            ]
            enabled = list(dict.fromkeys(backend for choice in choices for backend in choice))
            if choices:
                self._write(enabled, set_priority)
            else:  # after an overlap, the last block to end may not be the one that changed the order
                self._write(self._wanted.shared, set_priority or self._overlapped)
                self._overlapped = False
        if any(set(choice) != set(enabled) for choice in choices):
            warnings.warn(
                "Threads are in sdpa_kernel() blocks with different backends. torch keeps one choice for the "
                "process, so each may get a backend that only the other asked for.",
                ThreadSafetyWarning,
                stacklevel=1,
            )


@patch.step("torch.nn.attention: sdpa_kernel.__wrapped__ _cur_sdpa_kernel_backends _sdpa_kernel")
def _backends(edits: Edits, attention: ModuleType) -> None:
    choices = _Choices(attention)
    targets = {"_cur_sdpa_kernel_backends": choices.save, "_sdpa_kernel": choices.choose}
    redirect(edits, attention.sdpa_kernel.__wrapped__, targets)


class _ScopedVariable(scope.Scoped[Any]):
    """Has the methods of a context variable. The real one cannot be reset on another thread."""

    def set(self, value: Any) -> scope.Block:  # type: ignore[override]
        return scope.Block({self: value})

    def reset(self, block: scope.Block) -> None:
        block.end()


@patch.step(
    "torch.nn.attention: sdpa_kernel.__wrapped__ _sdpa_kernel_uses_priority _is_sdp_priority_order_active",
    since="2.15",
)
def _priority_flag(edits: Edits, attention: ModuleType) -> None:
    targets = {"_sdpa_kernel_uses_priority": _ScopedVariable(False)}
    for function in (attention.sdpa_kernel.__wrapped__, attention._is_sdp_priority_order_active):
        redirect(edits, function, targets)
