"""Forward-mode AD has one level for the whole process, in C++.

A second thread's `jvp`, `jacfwd` or `dual_level` raises "Nested forward mode AD is not supported", or takes
the first thread's level for its own and returns zero tangents once that has ended. Here they take turns.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._core.context import Block
from ..._core.slot import Slot
from ..._core.turns import Ticket, Turns
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import SCOPES

patch = Patch("forward_ad", "threads take turns with forward-mode AD", uses=SCOPES)


class _Level:
    """Work that the level's owner hands over shares the turn, since the owner may be waiting for it."""

    def __init__(self) -> None:
        self._turns, self._owned = Turns(), Slot(False)
        self._entered: list[tuple[Block, Ticket | None]] = []

    def enter(self, original: Callable[..., Any], /, **arguments: Any) -> Any:
        ticket = None if self._owned.get() else self._turns.enter(object())
        self._entered.append((Block({self._owned: True}), ticket))
        try:
            return original(**arguments)
        except BaseException:
            self._release()
            raise

    def leave(self, original: Callable[..., Any], /, **arguments: Any) -> Any:
        result = original(**arguments)
        if self._entered:  # else it was entered before install()
            self._release()
        return result

    def _release(self) -> None:
        block, ticket = self._entered.pop()
        block.end()
        if ticket is not None:
            ticket.leave()


@patch.step(
    "torch.autograd.forward_ad: enter_dual_level exit_dual_level",
    "torch._functorch.eager_transforms: enter_jvp_nesting exit_jvp_nesting",
)
def _turns(edits: Edits, forward_ad: ModuleType, transforms: ModuleType) -> None:
    level = _Level()
    for function in (forward_ad.enter_dual_level, transforms.enter_jvp_nesting):
        wrap_in_place(edits, function, level.enter)
    for function in (forward_ad.exit_dual_level, transforms.exit_jvp_nesting):
        wrap_in_place(edits, function, level.leave)
