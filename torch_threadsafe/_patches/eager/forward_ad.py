"""Forward-mode AD has one level for the whole process, in C++.

A second thread's `jvp`, `jacfwd` or `dual_level` raises "Nested forward mode AD is not supported", or takes
the first thread's level for its own and returns zero tangents once that has ended. Here they take turns.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._patch import Patch
from ..._primitives import scope
from ..._primitives.edits import Edits
from ..._primitives.lock import compile_lock
from ..._primitives.rewrite import wrap_in_place
from ..._primitives.turns import Turns
from ..groundwork import SCOPES

patch = Patch("forward_ad", "threads take turns with forward-mode AD", uses=SCOPES)

# The thread that has the level may itself be waiting to compile.
_TRACERS_PATIENCE = 30.0


class _Level:
    """Work that the level's owner hands out shares the turn, since the owner may be waiting for it."""

    def __init__(self) -> None:
        self._turns, self._owned = Turns(), scope.Scoped(False)
        self._entered: list[tuple[scope.Block, int | None]] = []

    def enter(self, original: Callable[..., Any], /, **arguments: Any) -> Any:
        ticket = None if self._owned.get() else self._wait()
        self._entered.append((scope.Block({self._owned: True}), ticket))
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

    def _wait(self) -> int:
        try:
            return self._turns.enter(object(), _TRACERS_PATIENCE if compile_lock.held() else None)
        except TimeoutError:
            raise RuntimeError(
                f"Cannot trace forward-mode AD: another thread has used it for {_TRACERS_PATIENCE:.0f} s, "
                "and may be waiting for this trace to end. Compile before the other thread starts."
            ) from None

    def _release(self) -> None:
        block, ticket = self._entered.pop()
        block.end()
        if ticket is not None:
            self._turns.leave(ticket)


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
