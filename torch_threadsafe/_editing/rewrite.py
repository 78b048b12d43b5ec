"""Changes a function in place, by giving it a new `__code__`.

The function object stays the same. That reaches callers who imported or captured it earlier, keeps it
picklable, and keeps the many tables in which Dynamo knows functions by identity. A proxy does none of
this.

`redirect` serves where a function reads or assigns shared state by name, as in `global flag` or
`builtins.max = ...`, which no wrapper can intercept. It recompiles the installed source with just those
names pointing elsewhere, so no copy of torch's code is kept here and a missing name is noticed.

The new code finds its objects in globals named `_threadsafe_*`. They outlive `uninstall()`, because a
frame that is still running the new code needs them.
"""

import functools
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import wrapt

from .._patch import Unrecognised
from .edits import Edits
from .source import code_tree, forwarder, with_names_replaced


class Attribute(NamedTuple):
    """A target for `redirect` that is read, and assigned, as `owner.name`."""

    owner: object
    name: str
    only_if: Sized | None = None
    """For a function that only reads: while this is empty, it reads the original name, which is faster."""


class Through(NamedTuple):
    """A target for `redirect` that is read as `function(original, *arguments)`.

    Where the original is about to be called, this puts code before the call without a frame under it.
    """

    function: Callable[..., Any]
    arguments: str = ""
    """Names of the function's own, separated by commas."""


# For each redirected function: its own code, and the expression that now stands for each name.
_redirected: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, dict[str, str]]]
_redirected = weakref.WeakKeyDictionary()
# For each function wrapped in place: the copy that has its body now.
_bodies: weakref.WeakKeyDictionary[FunctionType, FunctionType] = weakref.WeakKeyDictionary()
# The code that such functions were given, which only calls the wrapper.
_forwarders: weakref.WeakSet[CodeType] = weakref.WeakSet()
_PLAIN = frozenset([str, int, bool, tuple, type(None), ModuleType])
_DECORATORS = (staticmethod, classmethod, wrapt.BaseObjectProxy)
_NOT_IN_NAMES = r"\W+"
_OUR_MODULES = "torch_threadsafe._"


def redirect(edits: Edits, function: Any, targets: Mapping[str, object]) -> None:
    """Make the dotted names in `targets` mean something else within `function`."""
    function = _body(function)
    before: tuple[CodeType, dict[str, str]] = _redirected.get(function, (function.__code__, {}))
    code, expressions = before[0], dict(before[1])
    for name, target in targets.items():
        label = f"{function.__name__}_{name.replace('.', '_')}"
        if isinstance(target, Through):
            expressions[name] = f"{_bind(function, label, target.function)}({name}, {target.arguments})"
            continue
        if not isinstance(target, Attribute):
            expressions[name] = _bind(function, label, target)
            continue
        if isinstance(target.owner, ModuleType):
            label = target.owner.__name__.replace(".", "_")
        expressions[name] = f"{_bind(function, label, target.owner)}.{target.name}"
        if target.only_if is not None:
            expressions[name] = (
                f"({expressions[name]} if {_bind(function, f'{name}_in_use', target.only_if)} else {name})"
            )

    _set_code(edits, function, with_names_replaced(code, function.__globals__, expressions))
    _redirected[function] = code, expressions
    edits.on_undo(lambda: _redirected.__setitem__(function, before))


def wrap_in_place(edits: Edits, function: Any, wrapper: Callable[..., Any], *, rare: bool = False) -> Any:
    """Make `function` call `wrapper(original, ...)`, and return `original`.

    The arguments come by keyword where Python allows.

    A function that warns is recompiled, which takes milliseconds. For a `rare` one, which most programs never
    call and Dynamo never traces, that waits for the first call.
    """
    function = _body(function)
    code = function.__code__
    original = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__

    label = f"{function.__name__}_{code.co_firstlineno}_{re.sub(_NOT_IN_NAMES, '_', wrapper.__qualname__)}"
    names = _bind(function, f"{label}_wrapper", wrapper), _bind(function, f"{label}_original", original)
    _set_code(edits, function, forwarder(code, *names))
    _bodies[function] = original
    _forwarders.add(function.__code__)
    edits.on_undo(lambda: _bodies.pop(function))
    if function in _redirected:
        _redirected[original] = _redirected[function]
    if {"warnings", "warn"} <= set(code.co_names):
        if rare:
            _bind(function, f"{label}_wrapper", functools.partial(_first_call, function, label, wrapper))
        else:
            keep_warning_location(edits, original)
    return original


def _first_call(function: FunctionType, label: str, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    _bind(function, f"{label}_wrapper", wrapper)
    with suppress(Unrecognised):  # without its source, its warnings name our frame
        keep_warning_location(Edits(), args[0])  # a copy of the function, so there is nothing to undo
    return wrapper(*args, **kwargs)


def _body(function: Any) -> FunctionType:
    """The Python function that does the work, under proxies, bound methods and our own wrapping."""
    if type(function) is FunctionType:
        return _body(_bodies[function]) if function in _bodies else function
    if type(function) is MethodType:
        return _body(function.__func__)
    if hasattr(function, "__wrapped__"):
        return _body(function.__wrapped__)
    raise Unrecognised(f"{function!r} is not a Python function")


def names_in(function: Any) -> set[str]:
    """The globals and attributes that `function` mentions, as its author wrote it."""
    function = _body(function)
    code = _redirected.get(function, (function.__code__,))[0]
    return set().union(*[inner.co_names for inner in code_tree(code)])


def uses(function: Any, name: str) -> bool:
    return name in names_in(function)


def functions_of(module: ModuleType, containers: bool = False) -> list[FunctionType]:
    """The functions and methods defined in `module`, also those under decorators or in its dicts."""
    found: dict[FunctionType, None] = {}
    state = vars(module)
    pending, seen = list(state.values()), {id(state.get("__builtins__"))}
    for value in pending:
        kind = type(value)  # isinstance() would wake lazy objects
        if kind in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if kind is FunctionType:
            if value.__globals__ is state:
                found[value] = None
            pending.append(getattr(value, "__wrapped__", None))
        elif issubclass(kind, _DECORATORS):
            pending.append(value.__wrapped__)
        elif kind is dict and containers:
            pending += value.values()
        elif kind is property:
            pending += [value.fget, value.fset]
        elif issubclass(kind, type) and value.__module__ == module.__name__:
            pending += vars(value).values()
    return list(found)


def keep_warning_location(edits: Edits, function: Any) -> None:
    """For a function that is called through our wrappers: its warnings still name the line that they did."""
    redirect(edits, function, {"warnings.warn": _warn_past_wrappers})


def _warn_past_wrappers(message: Any, category: Any = None, stacklevel: int = 1) -> None:
    frame, level = sys._getframe(1), 2
    while stacklevel > 1 and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
        ours = frame.f_globals.get("__name__", "").startswith(_OUR_MODULES) or frame.f_code in _forwarders
        stacklevel -= not ours
    warnings.warn(message, category, level)


def _bind(function: FunctionType, label: str, value: object) -> str:
    # All that one decorator makes have the same code and globals, and only their cells tell them apart.
    name = f"_threadsafe_{label}_{id(function)}" if function.__closure__ else f"_threadsafe_{label}"
    function.__globals__[name] = value
    return name


def _set_code(edits: Edits, function: FunctionType, code: CodeType) -> None:
    previous, function.__code__ = function.__code__, code
    edits.on_undo(lambda: setattr(function, "__code__", previous))
