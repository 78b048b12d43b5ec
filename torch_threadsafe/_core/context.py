"""What is in force on a thread, and how a hand-over passes it on.

Each thread has one `Context`, which its asyncio tasks and greenlets share. At a hand-over (the start or end
of a thread or of a pool's job, or a queue's item) the sender makes a `Message` of its context, and the
receiver takes that in. `_patches/groundwork/handover.py` does this where the standard library hands over.

torch implements many `with` statements by changing a global and changing it back. Here each is a `Block`,
which holds a value of its own for that global. It covers its thread, follows hand-overs, and once it has
ended it is over everywhere, whichever thread ended it and in whatever order.
"""

import atexit
import contextvars
import enum
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from .locks import after_fork, new_lock

_T = TypeVar("_T")

tick = itertools.count(1).__next__
"""A clock that puts all events of the process in one order."""

_threaded = False

lock = new_lock()
"""Held while a block begins or ends, and during a slot's `on_change`. Reading a slot takes no lock."""

on_new_blocks: list[Callable[[], object]] = []
"""For state that torch keeps per thread: each is called on a thread when a hand-over changes its blocks."""

open_blocks: dict["Block", None] = {}


def note_second_thread() -> None:
    global _threaded
    _threaded = True


def is_threaded() -> bool:
    """Whether the program has ever had a second thread. Until then, much can be left to torch.

    torch's compiler starts helpers, even in a program with one thread. So a thread that is started during a
    compile counts only once it asks this itself, or its pool gets a job outside a compile.
    """
    if not _threaded and here() is not main:
        note_second_thread()
    return _threaded


class Block:
    """One run of a `with` statement. Making it enters it.

    Args:
        values: Maps slots to the values that they have in the block.
        owner: What tells this block from others when it is to be ended, such as its context manager.
    """

    is_open = True
    _variables: contextvars.Context | None = None

    def __init__(self, values: Mapping[Any, Any] = {}, owner: object = None) -> None:
        self.values: dict[Any, Any] = {}
        self.owner, self.context = owner, here()
        with lock:
            self.began = tick()
            open_blocks[self] = None
            self.context.blocks = (self, *self.context.in_force())
            for slot, value in values.items():
                slot.set_in(self, value)

    def record(self, function: Callable[..., _T], *args: Any) -> _T:
        """Call `function`, and keep in this block all that it assigns to slots.

        This is how torch's own `__enter__` and `__exit__` are run. The two share their context variables,
        so that what one leaves there is there for the other, on any thread.
        """
        if self._variables is None:
            self._variables = contextvars.copy_context()
        context = here()
        outer = context.recording
        try:
            context.recording = self
            return self._variables.run(function, *args)
        finally:
            context.recording = outer

    def end(self) -> None:
        with lock:
            values, self.values, self.is_open = self.values, {}, False
            self.owner = self._variables = None
            open_blocks.pop(self, None)
            for slot in values:
                del slot.blocks[self]
                slot.on_change()

    def __enter__(self) -> "Block":
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()


class Via(enum.Enum):
    JOB = "the start of a thread, or of a pool's job"
    ITEM = "a queue's item"
    RESULT = "the end of a thread or a job, for whoever waits for it"


class Message(NamedTuple):
    """A context as it was at a hand-over."""

    sender: int
    sent_at: int
    blocks: tuple[Block, ...]
    known: dict[object, int]
    streams: dict[Any, Any]
    inherited: dict[object, Any]


class Context:
    """Only its own thread changes it. `blocks`, `streams` and `inherited` are replaced, never edited."""

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self.blocks: tuple[Block, ...] = ()
        """Those that cover this thread, innermost first. Some may have ended."""
        self.known: dict[object, int] = {}
        """For each `History`: the time of the latest event that happened here, or that hand-overs told of."""
        self.streams: dict[Any, Any] | None = None
        """By generator. None on a thread that no hand-over has reached: it has the main thread's."""
        self.inherited: dict[object, Any] = {}
        """Values that pass to the threads, jobs and items that this thread sends out."""
        self.own: dict[object, Any] = {}
        """Values that pass to nobody."""
        self.job = object()
        """Stands for the job that the thread is doing, or for the thread itself between jobs."""
        self.earlier_job: Message | None = None
        """What came with the job before."""
        self.recording: Block | None = None
        self.sent_at = 0
        self.on_exit: list[Callable[[], object]] = []
        """Run last first when the thread ends, unless the interpreter ends with it."""
        self._from_queue: dict[Block, int] = {}

    def in_force(self) -> tuple[Block, ...]:
        return tuple([block for block in self.blocks if block.is_open]) if self.blocks else ()

    def send(self, without: tuple[Block, ...] = ()) -> Message:
        self.sent_at = now = tick()
        blocks = tuple([b for b in self.blocks if b.is_open and b not in without]) if self.blocks else ()
        streams = (main.streams or {}) if self.streams is None else self.streams
        return Message(self.ident, now, blocks, self.known.copy(), streams, self.inherited)

    def receive(self, message: Message, via: Via, queue: int | None = None) -> None:
        """With `queue`, the blocks of its item take the place of those of its item before."""
        if self.streams is None:
            self.streams = message.streams
        elif message.streams is not self.streams:
            for generator in {**self.streams, **message.streams}:
                generator.offer(self, message, via)
        known = self.known
        for history, time in message.known.items():
            if time > known.get(history, 0):
                known[history] = time
        if message.inherited is not self.inherited and via is not Via.RESULT:
            self.inherited = self.inherited | message.inherited
        if message.blocks or self.blocks:
            self._take_blocks(message.blocks, queue)

    def _take_blocks(self, theirs: tuple[Block, ...], queue: int | None) -> None:
        origins = self._from_queue
        kept = [b for b in self.blocks if queue is None or origins.get(b) != queue]
        self._from_queue = {b: origins[b] for b in kept if b in origins and b.is_open}
        if queue is not None:
            self._from_queue |= {block: queue for block in theirs if block not in kept}
        # The newest is innermost. But a block of this thread's yields only to those that began inside it.
        self._cover(sorted({*kept, *theirs}, key=lambda b: (b.context is not self or b in theirs, -b.began)))

    def leave_all_blocks(self) -> None:
        self._cover(())

    def _cover(self, blocks: Iterable[Block]) -> None:
        before, self.blocks = self.blocks, tuple([block for block in blocks if block.is_open])
        if self.blocks != before:
            for callback in on_new_blocks:
                callback()

    def run_job(self, message: Message, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Do what the sender of `message` asked for. Of this thread's blocks, only its own cover that."""
        blocks, inherited, job = self.blocks, self.inherited, self.job
        try:
            if blocks:
                self._cover(block for block in blocks if block.context is self)
            self.receive(message, Via.JOB)
            self.job, self.earlier_job = object(), message
            return function(*args, **kwargs)
        finally:
            self.inherited, self.job = inherited, job
            if message.sender == self.ident:  # as under gevent, where other greenlets have run meanwhile
                blocks = (*(b for b in self.blocks if b not in message.blocks and b not in blocks), *blocks)
            if blocks or self.blocks:  # One that the job left open, in a generator, goes with its result.
                self._cover(blocks)


class History:
    """Tells whether the events on one piece of state were in turn: each known to the thread of the next."""

    last = 0
    overlapped_at = 0
    """The time of the latest event that was not."""

    def note(self, context: Context) -> int:
        """Add an event, under the lock of that state, and return its time."""
        now = tick()
        if context.known.get(self, 0) < self.last:
            self.overlapped_at = now
        self.last = context.known[self] = now
        return now


class _Lifetime:
    """Lives in a thread-local, so it is freed as its thread ends, before `join()` returns."""

    def __init__(self) -> None:
        self.context, self._pid = Context(), os.getpid()

    def __del__(self) -> None:
        # A forked child drops the contexts of the threads that it lacks. Their resources are the parent's.
        if not _exiting and os.getpid() == self._pid:
            while self.context.on_exit:
                self.context.on_exit.pop()()
            self.context.own.clear()
            self.context.blocks = ()


# `threading.local` itself, even if gevent has put one for greenlets in its place.
ThreadLocal: Any = next(c for c in object.__subclasses__() if repr(c) == "<class '_thread._local'>")


class _Local(ThreadLocal):
    lifetime: _Lifetime | None = None
    context: Context | None = None
    """A short cut, on threads that Python started. Any other may work for a different caller each time."""


local = _Local()
main = Context()
_exiting: list[bool] = []
atexit.register(_exiting.append, True)


def find_caller() -> Context | None:
    """On one of autograd's threads: the context of the thread whose backward pass it runs. A step sets it."""
    return None


def here() -> Context:
    """The context of the calling thread, or of the one that it is working for."""
    return local.context or _first_use()


def _first_use() -> Context:
    thread = threading.current_thread()
    if thread is threading.main_thread():
        _become_main(main)
        return main
    foreign = isinstance(thread, threading._DummyThread)
    if foreign and (caller := find_caller()) is not None:
        return caller
    note_second_thread()
    if not foreign:
        return begin_thread()
    lifetime = local.lifetime = local.lifetime or _Lifetime()
    return lifetime.context


def begin_thread() -> Context:
    """`here()` on a thread that the threading module has started, but may not list yet."""
    if local.context is None:
        local.lifetime = _Lifetime()
        local.context = local.lifetime.context
    return local.context


def _become_main(context: Context) -> None:
    global main
    context.streams = context.streams if context.streams is not None else main.streams or {}
    context.ident, main, local.context = threading.get_ident(), context, context


def _forget_lost_threads() -> None:
    global _threaded
    _become_main(here())
    _threaded = False
    for block in open_blocks.keys() - main.blocks:
        block.end()


here()
after_fork(_forget_lost_threads)
