"""`torch.load` keeps what it may unpickle, and the sparse tensors that it has yet to check, in globals.

One thread's `safe_globals` block lets every thread unpickle its classes, and its end takes them away from the
others' blocks. A load checks another's sparse tensors, so a sound file is refused and a damaged one accepted.
"""

import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..._core import context
from ..._core.context import Block, here
from ..._core.slot import Slot, run_as_block
from ..._editing.edits import Edits
from ..._editing.rewrite import Attribute, redirect, wrap_in_place
from ..._patch import Patch
from ..groundwork import SCOPES

patch = Patch("loading", "safe_globals() and the checks of torch.load apply to their own load", uses=SCOPES)

_UNPICKLER, _MARKED = "torch._weights_only_unpickler", "_marked_safe_globals_set"


class _Allowed:
    """torch's set holds what plain calls have added. Each block has a set of its own."""

    def __init__(self, unpickler: ModuleType) -> None:
        self._unpickler = unpickler
        self.by_block: Slot[frozenset[Any]] = Slot(frozenset())

    @property
    def here(self) -> set[Any]:
        with context.lock:
            return set(getattr(self._unpickler, _MARKED)).union(*self._in_force().values())

    def _in_force(self) -> dict[Block, frozenset[Any]]:
        return {b: b.values[self.by_block] for b in here().in_force() if self.by_block in b.values}

    def add_to_block(self, classes: list[Any]) -> None:
        self.by_block.set(self.by_block.get().union(classes))

    def add(self, original: Callable[..., None], /, **arguments: Any) -> None:
        with context.lock:
            original(**arguments)

    def remove(self, original: Callable[..., None], /, **arguments: Any) -> None:
        """As on stock torch, a class is gone afterwards even if it had been allowed twice."""
        with context.lock:
            original(**arguments)
            for block, allowed in self._in_force().items():
                gone = next(iter(arguments.values()), allowed)  # no argument: all of them
                self.by_block.set_in(block, allowed.difference(gone))


@patch.step(
    f"{_UNPICKLER}: {_MARKED} _safe_globals _get_safe_globals _get_user_allowed_globals",
    f"{_UNPICKLER}: _add_safe_globals _remove_safe_globals _clear_safe_globals",
)
def _safe_globals(edits: Edits, unpickler: ModuleType) -> None:
    allowed = _Allowed(unpickler)
    for reader in (unpickler._get_safe_globals, unpickler._get_user_allowed_globals):
        redirect(edits, reader, {_MARKED: Attribute(allowed, "here")})
    wrap_in_place(edits, unpickler._add_safe_globals, allowed.add)
    for remover in (unpickler._remove_safe_globals, unpickler._clear_safe_globals):
        wrap_in_place(edits, remover, allowed.remove)
    redirect(edits, unpickler._safe_globals.__enter__, {"_add_safe_globals": allowed.add_to_block})
    run_as_block(edits, unpickler._safe_globals)


class _OwnList(threading.local):
    def __init__(self) -> None:
        self._items: list[Any] = []
        self.append, self.clear = self._items.append, self._items.clear

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


_UNCHECKED = "_sparse_tensors_to_validate"


@patch.step(f"torch._utils: {_UNCHECKED}", f"{_UNPICKLER}: {_UNCHECKED}", until="2.13")
def _sparse_checks(edits: Edits, utils: ModuleType, unpickler: ModuleType) -> None:
    unchecked = _OwnList()
    for module in (utils, unpickler):
        edits.replace(module, _UNCHECKED, unchecked)
