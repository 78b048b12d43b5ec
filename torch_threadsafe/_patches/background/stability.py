"""Keeps a graph from being stored under guards for other values than it was traced with.

Dynamo reads a value while it traces, and reads it again at the end to build its guard. In the background the
program runs on in between. So each read is noted, and the compile is dropped unless all reads agree.
"""

import sys
import types
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from typing import Any

import torch

from ..._core.attributes import swapped

_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, torch.layout)
_BY_IDENTITY = (type, Enum, types.ModuleType)
_COMPILERS_OWN = ("_dynamo", "_torchdynamo", "__")  # prefixes of attributes that compiling itself adds


# Dynamo catches Exception, and would report these as its own faults.
class Changed(BaseException):
    """Something that the compile had read has changed. The message names it."""


class NeedsOriginals(BaseException):
    """The code depends on an argument's identity, so a copy will not do."""


def _outline(value: Any, depth: int = 2) -> object:
    """What a guard on `value` itself can test. What is read from it has a guard and a note of its own."""
    kind = type(value)
    if kind in _CONSTANTS:
        return kind, repr(value) if kind in (float, complex) else value
    if issubclass(kind, _BY_IDENTITY):
        return id(value)
    if kind is types.MethodType:
        return _outline(value.__func__)
    if kind is types.FunctionType:
        return id(value.__code__)
    if issubclass(kind, torch.Tensor):
        sizes = (
            (value.shape, value.stride()) if value.layout is torch.strided and not value.is_nested else None
        )
        return kind, value.dtype, value.device, value.requires_grad, sizes
    if issubclass(kind, dict):
        is_namespace = value is sys.modules or dict.__contains__(value, "__builtins__")
        return kind, None if is_namespace else _keys(value)
    for container in (list, tuple, set, frozenset, deque):
        if issubclass(kind, container):
            items = list(container.__iter__(value))  # type: ignore[arg-type]
            return kind, [_outline(item, depth - 1) for item in items] if depth else len(items)
    attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    return kind, _keys(attributes)


def _keys(mapping: dict[Any, Any]) -> list[object]:
    keys = list(dict.keys(mapping))
    return [
        key if type(key) in _CONSTANTS else id(key)
        for key in keys
        if not (type(key) is str and key.startswith(_COMPILERS_OWN))
    ]


class _Reads:
    def __init__(self, copies: Mapping[int, Any]) -> None:
        self._originals, self._copies = set(copies), set(map(id, copies.values()))
        self.by_identity: list[weakref.ref[Any]] = []
        self._first: dict[Any, tuple[Any, object]] = {}  # by source: the value, and its outline then

    def traced(self, source: Any, value: Any) -> None:
        if id(value) in self._originals:  # reached in another way than as the argument, which it would be too
            raise NeedsOriginals
        if getattr(source, "member", "") == "__name__":  # torch 2.15 traces the name of the code instead
            return
        self._first.setdefault(source, (value, self._look(value)))
        self.guarded(source, value)

    def guarded(self, source: Any, value: Any) -> None:
        if source in self._first and self._first[source][1] != self._look(value):
            raise Changed(source.name)

    def identified(self, value: Any) -> None:
        if id(value) in self._copies:
            raise NeedsOriginals
        with suppress(TypeError):  # Dynamo does not watch such an object either
            self.by_identity.append(weakref.ref(value))

    def require_unchanged(self) -> None:
        for source, (value, _) in self._first.items():
            self.guarded(source, value)

    @staticmethod
    def _look(value: Any) -> object:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return _outline(value)


@contextmanager
def watching_reads(copies: Mapping[int, Any]) -> Iterator[list[weakref.ref[Any]]]:
    """Make a compile in this block raise `Changed` or `NeedsOriginals` where its result would mislead.

    Yields a list that gets the objects which its guards know by identity.
    """
    builder, guards = torch._dynamo.variables.builder.VariableBuilder, torch._dynamo.guards
    wrap, get = builder.__call__, guards.GuardBuilder.get
    build, identify = guards.CheckFunctionManager.__init__, guards.CheckFunctionManager.id_ref
    reads = _Reads(copies)

    def wrap_and_note(self: Any, value: Any) -> Any:
        reads.traced(self.source, value)
        return wrap(self, value)

    def get_and_compare(self: Any, what: Any, *args: Any, **kwargs: Any) -> Any:
        value = get(self, what, *args, **kwargs)
        reads.guarded(getattr(what, "originating_source", what), value)
        return value

    def identify_and_note(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        reads.identified(value)
        return identify(self, value, *args, **kwargs)

    def build_and_compare(self: Any, *args: Any, **kwargs: Any) -> None:
        build(self, *args, **kwargs)
        reads.require_unchanged()

    with ExitStack() as swaps:
        swaps.enter_context(swapped(builder, "__call__", wrap_and_note))
        swaps.enter_context(swapped(guards.GuardBuilder, "get", get_and_compare))
        swaps.enter_context(swapped(guards.CheckFunctionManager, "id_ref", identify_and_note))
        swaps.enter_context(swapped(guards.CheckFunctionManager, "__init__", build_and_compare))
        try:
            yield reads.by_identity
        except Exception as error:
            reads.require_unchanged()  # The error may come of a change,
            if "Guard failed on the same frame" in str(error):  # as this one does.
                raise Changed("a value that it guards on") from error
            raise
