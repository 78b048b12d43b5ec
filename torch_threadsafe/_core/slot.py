"""Values that depend on the context: on the blocks that cover the caller, or on its thread."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from .._editing.edits import Edits
from .context import Block, ThreadLocal, here, local, lock, open_blocks, tick

_T = TypeVar("_T")
_ABSENT: Any = object()


class _Displaced(NamedTuple):
    """The owner of a block that `Slot.swap` began."""

    value: Any


class Slot(Generic[_T]):
    """A value that a block can override. Code outside all such blocks sees `shared`.

    Args:
        on_change: Called, with the lock on blocks held, after an assignment or the end of a block that held
            a value. A patch uses it to keep its stand-ins in place only while there are `blocks`.
    """

    def __init__(self, shared: _T, on_change: Callable[[], object] = lambda: None) -> None:
        self.shared, self.on_change = shared, on_change
        self.blocks: dict[Block, None] = {}
        """The open blocks that hold a value, whomever they cover. Oldest first."""

    def get(self) -> _T:
        if self.blocks:
            for block in (local.context or here()).blocks:
                if (value := block.values.get(self, _ABSENT)) is not _ABSENT:
                    return value  # type: ignore[no-any-return]
        return self.shared

    def holder(self) -> Block | None:
        """The innermost block that covers the caller and holds a value."""
        return next((block for block in here().blocks if self in block.values), None)

    def set(self, value: _T) -> None:
        """Assign for the rest of the innermost block that holds a value, or else for the process."""
        self.set_in(here().recording or self.holder(), value)

    def set_in(self, block: Block | None, value: _T) -> None:
        """Assign in `block`, unless it has ended. None stands for the process."""
        with lock:
            if block is None:
                self.shared = value
            elif block.is_open:
                self.blocks[block] = None
                block.values[self] = value
            self.on_change()

    def swap(self, value: _T) -> None:
        """Assign for code that is known to save the value, change it and restore it.

        The change begins a block. Assigning the very object that it displaced ends that block.
        """
        context, block = here(), self.holder()
        if context.recording is not None:
            self.set_in(context.recording, value)
        elif block and block.context is context and _displaced_by(block) is value:
            block.end()
        else:
            Block({self: value}, _Displaced(self.get()))


def _displaced_by(block: Block) -> Any:
    return block.owner.value if type(block.owner) is _Displaced else _ABSENT


class _QuickBlock(Block):
    __init__ = object.__init__
    owner = None


_ALL_QUICK_BLOCKS = _QuickBlock()


def quick_blocks(values: Mapping[Slot[Any], Any]) -> Callable[[], Callable[[], None]]:
    """For warm calls: a function that begins a block with `values`, and returns the function that ends it.

    It takes no lock, so `on_change` does not hear of it. Instead the slots' `blocks` get one entry, for good,
    that stands for all of these.
    """
    with lock:
        for slot in values:
            slot.blocks[_ALL_QUICK_BLOCKS] = None
            slot.on_change()
    copy = dict(values).copy

    def begin() -> Callable[[], None]:
        block, context = _QuickBlock(), local.context or here()
        block.values, block.began, block.context = copy(), tick(), context
        outer = context.blocks
        inner = context.blocks = (block, *outer)

        def end() -> None:
            block.values, block.is_open = {}, False
            context.blocks = outer if context.blocks is inner else context.in_force()

        return end

    return begin


def block_of(manager: object) -> Block | None:
    """The block that the caller's `manager.__exit__` ends. A decorator is one manager for many blocks."""
    for blocks in (here().blocks, open_blocks):
        for block in tuple(blocks):
            if block.owner is manager:
                return block
    return None


def run_as_block(edits: Edits, cls: Any, *slots: Slot[Any]) -> None:
    """Make each `with` on an instance of `cls` a block, which holds `slots` and what `__enter__` sets."""
    enter, leave = cls.__enter__, cls.__exit__

    @functools.wraps(enter)
    def __enter__(self: Any) -> Any:
        block = Block({slot: slot.get() for slot in slots}, owner=self)
        try:
            return block.record(enter, self)
        except BaseException:
            block.end()
            raise

    @functools.wraps(leave)
    def __exit__(self: Any, *exception: Any) -> Any:
        if (block := block_of(self)) is None:  # entered before install()
            return leave(self, *exception)
        with block:
            return block.record(leave, self, *exception)

    edits.replace(cls, "__enter__", __enter__)
    edits.replace(cls, "__exit__", __exit__)


def yield_as_block(generator: Iterator[_T], values: Mapping[Slot[Any], Any] = {}) -> Iterator[_T]:
    """The same for the generator of a `@contextmanager`."""
    manager = contextmanager(lambda: generator)()
    with Block(values) as block, ExitStack() as stack:
        value = block.record(manager.__enter__)
        stack.push(functools.partial(block.record, manager.__exit__))
        yield value


def as_block(original: Callable[..., Iterator[_T]], /, *args: Any, **kwargs: Any) -> Iterator[_T]:
    """`yield_as_block` as a wrapper for `wrap_in_place`."""
    generator = original(*args, **kwargs)
    return generator if torch.compiler.is_dynamo_compiling() else yield_as_block(generator)


class PerThread(Generic[_T]):
    """A slot for what mirrors torch's own per-thread state. It starts as `default`, or as `factory()`.

    No hand-over passes it on. Unlike `threading.local`, it does reach autograd's device threads, which run
    parts of a backward pass while its caller waits.
    """

    def __init__(self, default: Any = None, *, factory: Callable[[], _T] | None = None) -> None:
        self._default: _T = default
        self._factory = factory

    def get(self, _owner: object = None) -> _T:  # `_owner` lets it serve as the getter of a property
        values = (local.context or here()).own
        if self in values:
            return values[self]  # type: ignore[no-any-return]
        if self._factory is None:
            return self._default
        value = self._factory()
        self.set(value)
        return value

    def set(self, value: _T) -> None:
        here().own[self] = value

    @contextmanager
    def holding(self, value: _T) -> Iterator[None]:
        previous = self.get()
        try:
            self.set(value)
            yield
        finally:
            self.set(previous)


class _FirstRead:
    """Has no `__set__`, so what it stores on the instance hides it. A `__getattr__` would slow every read."""

    def __get__(self, own: "OwnObject[_T]", owner: type | None = None) -> _T:
        if own is None:
            return self
        value = own.source.get()
        if local.context is not None:
            own.__dict__["value"] = value
        return value


class OwnObject(ThreadLocal, Generic[_T]):
    """For warm calls: `value` is this thread's value of `source`, which must never be set to another.

    On the program's own threads, only the first read runs Python code.
    """

    value = _FirstRead()

    def __init__(self, source: PerThread[_T]) -> None:
        self.source = source
