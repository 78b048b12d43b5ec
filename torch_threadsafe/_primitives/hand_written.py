"""Turns "save, assign, restore", written by hand in any library, into a block of the scope mechanism.

The same assignment can be meant for the process or for one piece of work. It begins a block if

- it is made while a `with` statement is being entered; or
- the function that makes it holds the old value in a variable, and goes on to assign again or return it.

Every other assignment is process-wide, and so is any in a program that has no other thread. A block ends when
the old value is assigned back. If that never happens, its value becomes process-wide as soon as its context
manager or its thread is gone. A wrong verdict affects only what other threads see.
"""

import dis
import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from . import scope
from .per_thread import this_thread
from .threads import other_threads

_WITH_DEPTH = 3  # __enter__, the generator of a @contextmanager, and one helper


class _Begun(NamedTuple):
    block: scope.Block
    enclosing: scope.Block | None
    displaced: Any
    thread: object
    code: CodeType
    manager: weakref.ref[Any] | None
    finish: Callable[[], object]


class HandSwapped:
    """Decides what each assignment to one setting means.

    Args:
        value: Where the blocks hold their values.
        read: Returns the value that the caller sees.
        publish: Assigns for the process.
        begin: Begins a block that holds a value. Returns the block, and the function that ends it.
        assigns: Names by which code can assign the setting.
        reads: A name that code must use to save the old value, if there is one.
    """

    def __init__(
        self,
        value: scope.Scoped[Any],
        read: Callable[[], Any],
        publish: Callable[[Any], object],
        begin: Callable[[Any], tuple[scope.Block, Callable[[], object]]],
        assigns: frozenset[str],
        reads: str | None = None,
    ) -> None:
        self._value, self._read, self._publish, self._begin = value, read, publish, begin
        self._assigns, self._reads = assigns, reads
        self._begun: dict[scope.Block, _Begun] = {}

    def assign(self, value: Any) -> None:
        holder = self._value.holder() if self._value.blocks else None
        if holder is None and not other_threads():
            self._publish(value)
            return
        frame, current = _assigning_frame(), self._read()
        manager = _manager_being_entered(frame)
        begun = self._begun.get(holder) if holder else None
        if begun and begun.manager and begun.manager() is manager:
            manager = None  # one `with` is one block, however often it assigns
        begins = manager is not None or (value is not current and self._has_saved(frame, current))
        if holder is not None and manager is None and self._restore(value, frame, begins):
            return
        if begins:
            self._start(value, current, frame.f_code, manager)
        elif holder is not None:
            self._value.set_in(holder, value)
        else:
            self._publish(value)

    def _start(self, value: Any, displaced: Any, code: CodeType, manager: object) -> None:
        enclosing = self._value.holder()
        block, finish = self._begin(value)
        thread = this_thread()
        watcher = None
        if manager is not None and type(manager).__weakrefoffset__:
            watcher = weakref.ref(manager, lambda _: self._never_restored(block))
        self._begun[block] = _Begun(block, enclosing, displaced, thread, code, watcher, finish)
        if self not in thread.values:
            thread.values[self] = True
            thread.on_exit.append(functools.partial(self._thread_ends, thread))

    def _restore(self, value: Any, frame: FrameType, begins: bool) -> bool:
        """End the caller's own block that displaced `value`, and those inside it. False if it has none."""
        ending, exits = [], _exits(frame)
        for block in scope.in_force():
            if (begun := self._begun.get(block)) is None:
                continue
            if begun.thread is not this_thread() and frame not in block.generators and not exits:
                break
            ending.append(block)
            could_end = exits if begun.manager else not begins
            if begun.displaced is value and (could_end or begun.code is frame.f_code):
                for each in ending:
                    self._end(each)
                return True
        return False

    def _end(self, block: scope.Block) -> None:
        if (begun := self._begun.pop(block, None)) is not None:
            begun.finish()

    def _never_restored(self, block: scope.Block) -> None:
        if (begun := self._begun.get(block)) is None or not block.is_open:
            return
        value = block.values[self._value]
        self._end(block)
        if begun.enclosing is not None and begun.enclosing.is_open:
            self._value.set_in(begun.enclosing, value)
        else:
            self._publish(value)

    def _thread_ends(self, thread: object) -> None:
        for begun in list(self._begun.values())[::-1]:
            if begun.thread is thread and begun.manager is None:  # a `with` can still end on another thread
                self._never_restored(begun.block)

    def _has_saved(self, frame: FrameType, current: Any) -> bool:
        code = frame.f_code
        if not code.co_flags & inspect.CO_OPTIMIZED or (self._reads and self._reads not in code.co_names):
            return False
        mentions, returned = _outline(code, self._assigns)
        holders = {name for name, value in frame.f_locals.items() if value is current}
        return bool(holders) and (mentions > 1 or not holders.isdisjoint(returned))


@functools.lru_cache(256)
def _outline(code: CodeType, assigns: frozenset[str]) -> tuple[int, frozenset[str]]:
    """In how many places `code` may assign, and which of its variables it returns."""
    steps = list(dis.get_instructions(code))
    # Python copies a `finally` clause, so places are told apart by position.
    places = {
        step.positions
        for step in steps
        if step.opcode in dis.hasname and step.argval in assigns
        if step.opname == "STORE_ATTR" or step.argval.startswith("set")
    }
    pairs = itertools.pairwise(steps)
    returned = (a.argval for a, b in pairs if a.opname.startswith("LOAD_FAST") and b.opname == "RETURN_VALUE")
    return len(places), frozenset(returned)


def _assigning_frame() -> FrameType:
    """The first frame that is neither ours nor one of torch's own setters."""
    frame = sys._getframe(1)
    while frame.f_back is not None and _is_plumbing(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame


def _is_plumbing(module: str) -> bool:
    return module == "torch" or module.startswith(
        ("torch_threadsafe._patches.", "torch_threadsafe._primitives.")
    )


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    for _ in range(_WITH_DEPTH):
        if frame is None or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # an import is no block
            return
        yield frame
        frame = frame.f_back


def _manager_being_entered(frame: FrameType) -> object:
    for caller in _callers(frame):
        if caller.f_code.co_name == "__exit__":
            break
        if caller.f_code.co_name == "__enter__" and caller.f_code.co_argcount:
            return caller.f_locals.get(caller.f_code.co_varnames[0])
    return None


def _exits(frame: FrameType) -> bool:
    return any(caller.f_code.co_name == "__exit__" for caller in _callers(frame))
