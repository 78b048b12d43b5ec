"""For what torch has one of, from a call that begins its use to a call that ends it."""

from collections.abc import Callable
from typing import Any

from ..._core.context import Block
from ..._core.slot import Slot
from ..._core.turns import Ticket, Turns


class SoleUse:
    """Its methods are wrappers. Work that the user hands over shares the turn: the user may wait for it."""

    def __init__(self) -> None:
        self._turns, self._owned = Turns(), Slot(False)
        self._entered: list[tuple[Block, Ticket | None]] = []

    def enter(self, original: Callable[..., Any], /, **arguments: Any) -> Any:
        ticket = None if self._owned.get() else self._turns.enter(object())
        self._entered.append((Block({self._owned: True}), ticket))
        try:
            return original(**arguments)
        except BaseException:
            self.release()
            raise

    def leave(self, original: Callable[..., Any], /, **arguments: Any) -> Any:
        result = original(**arguments)
        if self._entered:  # else it was entered before install()
            self.release()
        return result

    def release(self) -> None:
        block, ticket = self._entered.pop()
        block.end()
        if ticket is not None:
            ticket.leave()
