"""Values that hold for one block of work instead of for the process.

torch implements `with set_stance(...)` and its like by changing a global and changing it back. Here such a
global becomes a `Scoped` value, and each `with` statement a `Block` that holds its own value for it.

- A block covers the code inside it, on whichever thread that code is resumed, and the work that this code
  hands out: threads, tasks of a pool or of asyncio, and backward passes.
- It covers nobody else.
- Once it has ended it is over everywhere, whichever thread ended it and in whatever order.
- An assignment lasts as long as the innermost block that holds the value. Outside any, it is process-wide.

A context variable lists the blocks that the running code is in. asyncio passes that on by itself, and
`_patches/groundwork/handover.py` does it for threads, pools and autograd. No variable follows a generator
from one thread to the next, so a block also notes the generators that it was entered in, and covers
whoever is running one of them.
"""

import contextvars
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import get_ident
from types import FrameType
from typing import Any, Generic, ParamSpec, TypeVar

from .edits import Edits
from .forks import ForkSafeLock, after_fork
from .per_thread import this_thread

_T = TypeVar("_T")
_P = ParamSpec("_P")

_ABSENT: Any = object()
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

lock = ForkSafeLock()
"""Held while a block begins or ends, and during `on_change`. Reading a value takes no lock."""

_entered: contextvars.ContextVar[tuple["Block", ...]] = contextvars.ContextVar("blocks", default=())
_recording: contextvars.ContextVar["Block | None"] = contextvars.ContextVar("recording", default=None)
_open: list["Block"] = []  # oldest first
_numbers = itertools.count()


class Block:
    """One run of a `with` statement. Making it enters it."""

    is_open = True
    thread: int | None = None
    generators: frozenset[FrameType] = frozenset()
    owner: object = None
    """The context manager whose `__exit__` will end this block."""
    displaced: Any = _ABSENT
    """For a block that `Scoped.swap` began: the value whose return will end it."""
    on_each_thread: Callable[[], AbstractContextManager[Any]] | None = None
    """For state that torch keeps per thread: what a thread enters when it takes on work from this block."""
    _context: contextvars.Context | None = None

    def __init__(self, values: Mapping["Scoped[Any]", Any] = {}, owner: object = None) -> None:
        self.values: dict[Scoped[Any], Any] = {}
        self.owner, self.thread, self.generators = owner, get_ident(), _running_generators()
        with lock:
            self.number = next(_numbers)
            _open.append(self)
            _entered.set((self, *(block for block in _entered.get() if block.is_open)))
            for setting, value in values.items():
                setting.set_in(self, value)

    def record(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call `function`, and keep in this block all that it assigns to scoped values.

        This is how torch's own `__enter__` and `__exit__` are run. The two share a context of their own, so
        that what one leaves in a context variable is there for the other, on any thread.
        """
        if self._context is None:
            self._context = contextvars.copy_context()
            self._context.run(_recording.set, self)
        return self._context.run(function, *args)

    def end(self) -> None:
        with lock:
            if not self.is_open:
                return
            values, self.values, self.is_open = self.values, {}, False
            self.generators, self.owner, self.displaced, self._context = frozenset(), None, _ABSENT, None
            _open.remove(self)
            for setting in values:
                setting.blocks.remove(self)
                setting.on_change()

    def __enter__(self) -> "Block":
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()


def _nothing() -> None:
    pass


class Scoped(Generic[_T]):
    """A value that a block can override. Code outside all such blocks sees `shared`.

    Args:
        on_change: Called, with `lock` held, after the value was assigned or a block that held it has ended.
            A patch uses it to keep its stand-ins in place only while there are `blocks`.
    """

    def __init__(self, shared: _T, on_change: Callable[[], object] = _nothing) -> None:
        self.shared, self.on_change = shared, on_change
        self.blocks: list[Block] = []  # the open blocks that hold this value, whomever they cover

    def get(self) -> _T:
        while self.blocks and (block := self.holder()) is not None:
            if (value := block.values.get(self, _ABSENT)) is not _ABSENT:  # else it has just ended
                return value  # type: ignore[no-any-return]
        return self.shared

    def holder(self) -> Block | None:
        """The innermost block that covers the caller and holds this value."""
        recording = _recording.get()
        if recording is not None and self in recording.values:
            return recording
        return next((block for block in _covering(self.blocks) if self in block.values), None)

    def set(self, value: _T) -> None:
        """Assign for the rest of the innermost block that holds this value, or else for the process."""
        self.set_in(_recording.get() or self.holder(), value)

    def set_in(self, block: Block | None, value: _T) -> None:
        """Assign in `block`, unless it has ended. None stands for the process."""
        with lock:
            if block is None:
                self.shared = value
            elif block.is_open:
                if self not in block.values and block not in self.blocks:
                    self.blocks.append(block)
                block.values[self] = value
            self.on_change()

    def swap(self, value: _T) -> None:
        """Assign on behalf of code that saves the value, changes it and restores it, all by hand.

        The change begins a block. Assigning the very object that it displaced ends that block.
        """
        if (recording := _recording.get()) is not None:
            self.set_in(recording, value)
            return
        block = self.holder()
        if block is not None and block.displaced is value and _is_callers_own(block):
            block.end()
        else:
            displaced = self.get()
            Block({self: value}).displaced = displaced


def in_force() -> tuple[Block, ...]:
    """The open blocks that cover the caller, innermost first."""
    return tuple(block for block in _covering(_open) if block.is_open)


def _covering(candidates: list[Block]) -> Iterable[Block]:
    """The blocks that the caller is in, and those `candidates` whose generator it runs. Innermost first."""
    blocks, thread = _entered.get(), this_thread()
    others = thread.lent if thread.ident != get_ident() else ()
    if elsewhere := [block for block in candidates.copy() if block.generators and block not in blocks]:
        running = _running_generators()
        others += tuple(block for block in elsewhere if block.generators & running)
    return _merged(blocks, others) if others else blocks


def _merged(*groups: Iterable[Block]) -> tuple[Block, ...]:
    return tuple(sorted(set().union(*groups), key=lambda block: -block.number))


def _is_callers_own(block: Block) -> bool:
    return block.thread == get_ident() or bool(block.generators & _running_generators())


def _running_generators() -> frozenset[FrameType]:
    """The frames of the generators on the caller's stack, down to the start of its asyncio task."""
    found, in_task = [], False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        flags = frame.f_code.co_flags
        if flags & _GENERATOR:
            found.append(frame)
        elif flags & inspect.CO_COROUTINE:
            in_task = True
        elif in_task:
            break
        frame = frame.f_back
    return frozenset(found)


@contextmanager
def covered_by(blocks: tuple[Block, ...], set_up_thread: bool = True) -> Iterator[None]:
    """Do a piece of work that was handed out from within `blocks`.

    The thread keeps the blocks that it entered itself. Those that the work leaves open, in a generator that
    it has not finished, do not cover the thread's next piece of work.
    """
    own = [block for block in _entered.get() if block.thread == get_ident()]
    token = _entered.set(_merged(blocks, own))
    try:
        with ExitStack() as stack:
            for block in reversed(blocks):
                if set_up_thread and block.on_each_thread and block.is_open and block not in own:
                    stack.enter_context(block.on_each_thread())
            yield
    finally:
        _entered.reset(token)


def carry_scope(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Return a function that calls `function` under the blocks that are in force here, on any thread.

    Threads, pools and asyncio tasks take blocks such as `set_stance` and `config.patch` along by themselves.
    Use this where work reaches an older thread in some other way, such as a queue:

        with torch.compiler.set_stance("force_eager"):
            jobs.put(torch_threadsafe.carry_scope(job))
            jobs.join()

    A block that has ended by the time of the call no longer applies.
    """
    if not callable(function):
        raise TypeError(f"carry_scope() takes a function, not {type(function).__name__}")
    blocks = in_force()

    @functools.wraps(function, updated=())
    def carried(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with covered_by(blocks):
            return function(*args, **kwargs)

    return carried


class _QuickBlock(Block):
    __init__ = object.__init__


def quick_blocks(values: Mapping[Scoped[Any], Any]) -> Callable[[], Callable[[], None]]:
    """For warm calls: a function that begins a block with `values`, and returns the function that ends it.

    It takes no lock and looks at no frames. So each block must end in the call that began it, and `on_change`
    does not hear of it. Instead the values' `blocks` get one entry, for good, that stands for all of these.
    """
    with lock:
        for setting in values:
            if _ALL_QUICK_BLOCKS not in setting.blocks:
                setting.blocks.append(_ALL_QUICK_BLOCKS)
                setting.on_change()
    copy, get, set_, reset = dict(values).copy, _entered.get, _entered.set, _entered.reset

    def begin() -> Callable[[], None]:
        block = _QuickBlock()
        block.values, block.number = copy(), next(_numbers)
        token = set_((block, *get()))

        def end() -> None:
            block.values, block.is_open = {}, False
            inner = get()
            reset(token)
            if inner[0] is not block:  # the call has left a block open, in a generator
                set_(tuple(each for each in inner if each.is_open))

        return end

    return begin


_ALL_QUICK_BLOCKS = _QuickBlock()


def run_as_block(edits: Edits, cls: Any, *settings: Scoped[Any]) -> None:
    """Make each `with` on an instance of `cls` a block, which holds `settings` and what `__enter__` sets."""
    enter, leave = cls.__enter__, cls.__exit__

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        block = Block({setting: setting.get() for setting in settings}, owner=self)
        try:
            return block.record(enter, self)
        except BaseException:
            block.end()
            raise

    @functools.wraps(leave)
    def __exit__(self: Any, *exception: Any) -> Any:
        # A decorator is one object, which many threads can be in.
        blocks = [block for block in (*_covering(_open), *_open[::-1]) if block.owner is self]
        if not blocks:  # entered before install()
            return leave(self, *exception)
        with blocks[0] as block:
            return block.record(leave, self, *exception)

    edits.replace(cls, "__enter__", __enter__)
    edits.replace(cls, "__exit__", __exit__)


def yield_as_block(generator: Iterator[_T], values: Mapping[Scoped[Any], Any] = {}) -> Iterator[_T]:
    """The same for the generator of a `@contextmanager`."""
    manager = contextmanager(lambda: generator)()
    with Block(values) as block, ExitStack() as stack:
        value = block.record(manager.__enter__)
        stack.push(functools.partial(block.record, manager.__exit__))
        yield value


def _end_blocks_of_lost_threads() -> None:
    for block in set(_open).difference(in_force()):
        block.end()


after_fork(_end_blocks_of_lost_threads)
