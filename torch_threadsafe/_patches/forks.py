"""A forked child, such as a DataLoader's worker, inherits every lock that another thread held.

It hangs as it seeds, on the lock of a device's start-up, or when it needs a module that a compile was
importing. Waiting for such a thread before the fork could hang the parent. Here the child frees the locks,
and forgets the modules that were half imported.
"""

import importlib._bootstrap
import sys
from _thread import allocate_lock, get_ident
from collections.abc import Callable
from typing import Any

import torch

from .._core.locks import after_fork
from .._editing.edits import Edits
from .._patch import Patch

patch = Patch("forks", "a forked child does not wait for a thread that it lacks")

_DEVICES = ("cuda", "xpu", "mtia")
_bootstrap: Any = importlib._bootstrap
_repairs: list[Callable[[], None]] = []


def _in_children(edits: Edits, repair: Callable[[], None]) -> None:
    _repairs.append(repair)
    edits.on_undo(lambda: _repairs.remove(repair))


after_fork(lambda: [repair() for repair in _repairs])


@patch.step(*(f"torch.{name}: _initialization_lock" for name in _DEVICES))
def _device_locks(edits: Edits) -> None:
    def renew() -> None:
        for name in _DEVICES:  # Not in place: the forking thread may be the holder, and release it.
            getattr(torch, name)._initialization_lock = allocate_lock()

    _in_children(edits, renew)


@patch.step("importlib: _bootstrap._module_locks")
def _imports(edits: Edits) -> None:
    def forget() -> None:
        for name, reference in list(_bootstrap._module_locks.items()):
            if (lock := reference()) is None or lock.owner == get_ident():
                continue
            del _bootstrap._module_locks[name]
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if getattr(spec, "_initializing", False):
                del sys.modules[name]

    _in_children(edits, forget)
