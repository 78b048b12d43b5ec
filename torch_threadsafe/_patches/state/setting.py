"""A value for the whole process, which threads save, assign and put back by hand.

On stock torch, two threads that do so at once restore each other's value, which then stays for good. Here
an assignment still reaches everybody at once. But a thread that puts back the value it had read withdraws
only its own assignment. If the threads have taken turns since, it simply assigns, as on stock.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

from ..._core.context import Context, History, here, local
from ..._core.locks import new_lock

_T = TypeVar("_T")
_UNREAD = object()


class _Assignment(NamedTuple):
    made_at: int
    before: tuple[Any, ...]
    """The values whose return takes it back."""
    since: int
    """When its block began."""


class _Thread:
    """What one thread has done with the setting."""

    def __init__(self) -> None:
        self.assignments: list[_Assignment] = []  # those that it has not taken back
        self.read: Any = _UNREAD  # since its last assignment
        self._doubt: tuple[Any, list[_Assignment]] = _UNREAD, []

    def taken_back_by(self, value: Any) -> list[_Assignment]:
        for place in reversed(range(len(self.assignments))):
            if any(value is before for before in self.assignments[place].before):
                return self.assignments[place:]
        return []

    def note(self, value: Any, unread: tuple[Any, ...], now: int, taken_back: list[_Assignment]) -> None:
        """An inner block can assign the value that an outer one will put back, and look like its end.

        That shows when it puts its own value back. The outer block is then open again.
        """
        (read, doubted), before = self._doubt, unread if self.read is _UNREAD else (self.read,)
        if taken_back:
            del self.assignments[-len(taken_back) :]
        elif value is read and doubted:
            *outer, last = doubted
            self.assignments += [*outer, _Assignment(now, (*before, *last.before[-1:]), last.since)]
        else:
            self.assignments.append(_Assignment(now, before, now))
        self._doubt, self.read = (self.read, taken_back), _UNREAD


class Setting:
    """Values are told apart by identity.

    Args:
        read: Gives the real value.
        changing: Entered round a write that changes it.
        sees_reads: Whether every read goes through `get`. If not, a thread is taken to have read the value
            that it displaces.
    """

    def __init__(
        self,
        read: Callable[[], Any],
        changing: AbstractContextManager[Any] | None = None,
        sees_reads: bool = False,
    ) -> None:
        self._read, self.changing, self._sees_reads = read, changing or nullcontext(), sees_reads
        self._lock, self._history = new_lock(), History()
        self._values: dict[int, Any] = {}  # Those not taken back, by their time. The last is in force.

    def note_read(self, value: _T) -> _T:
        """The caller has read `value`, and may put it back later."""
        context = local.context or here()
        (context.own.get(self) or self._thread(context)).read = value
        return value

    def assign(self, value: Any, write: Callable[[Any], object]) -> None:
        """Call `write` with the value that is to be in force, even if it is so already."""
        if not self._assign(value, write, may_change=False):
            with self.changing:
                self._assign(value, write, may_change=True)

    def _assign(self, value: Any, write: Callable[[Any], object], may_change: bool) -> bool:
        context = here()
        with self._lock:
            current, history = self._read(), self._history
            if not self._values or _newest(self._values) is not current:  # It was set in some other way.
                self._values = {history.last: current}
            thread = self._thread(context)
            values, taken_back = self._values.copy(), thread.taken_back_by(value)
            in_turn = context.known.get(history, 0) == history.last
            if not taken_back:
                outcome = value
            elif in_turn and history.overlapped_at < taken_back[0].since:
                values = {time: each for time, each in values.items() if time < taken_back[0].made_at}
                outcome = value
            else:
                for assignment in taken_back:
                    values.pop(assignment.made_at, None)
                outcome = _newest(values) if values else value
            if outcome is not current and not may_change:
                return False
            write(outcome)
            now = history.note(context)
            if not taken_back and thread.assignments and not thread.assignments[-1].before:
                values.pop(thread.assignments.pop().made_at, None)  # or repeated ones would pile up
            if not (taken_back and values and _newest(values) is outcome):
                values[now] = outcome
            thread.note(value, () if self._sees_reads else (current,), now, taken_back)
            self._values = values
            return True

    def _thread(self, context: Context) -> _Thread:
        if (thread := context.own.get(self)) is None:
            thread = context.own[self] = _Thread()
            context.on_exit.append(lambda: self._make_lasting(thread.assignments))
        return thread  # type: ignore[no-any-return]

    def _make_lasting(self, own: list[_Assignment]) -> None:
        """What a thread leaves in force as it ends stays, so the values under it can be forgotten."""
        with self._lock:
            if own and own[-1].made_at in self._values:
                self._values = {time: each for time, each in self._values.items() if time >= own[-1].made_at}


class SettingInBlock(Setting):
    """The value that a block has for `outside`. It leaves nothing on the threads that assign it."""

    def __init__(self, outside: Setting) -> None:
        super().__init__(outside._read, outside.changing)
        self._threads: dict[Context, _Thread] = {}

    def _thread(self, context: Context) -> _Thread:
        return self._threads.setdefault(context, _Thread())


def _newest(values: dict[int, Any]) -> Any:
    return next(reversed(values.values()))
