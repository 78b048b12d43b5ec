"""The record of what has been changed, and so of how to change it back."""

import copy
import inspect
import pkgutil
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from .._patch import Unrecognised

Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""wrapt's `wrapper(wrapped, instance, args, kwargs)`."""

_ABSENT = object()


class _PassesForAFunction:
    """wrapt's proxies refuse to be copied or pickled, which functions and methods allow."""

    def __reduce_ex__(self: Any, protocol: object) -> Any:
        if (instance := getattr(self, "_self_instance", None)) is not None:
            return getattr, (instance, self.__name__)
        unbound = self._self_parent if isinstance(self, _BoundWrapped) else self
        return pkgutil.resolve_name, (":".join(unbound._self_address),)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        if (instance := getattr(self, "_self_instance", None)) is not None:
            return getattr(copy.deepcopy(instance, memo), self.__name__)
        return self


class _BoundWrapped(_PassesForAFunction, wrapt.BoundFunctionWrapper):  # type: ignore[type-arg]
    pass


class _Wrapped(_PassesForAFunction, wrapt.FunctionWrapper):  # type: ignore[type-arg]
    __bound_function_wrapper__ = _BoundWrapped


def _address(target: Any, name: str) -> tuple[str, str]:
    """The module and qualified name under which pickle finds `target.name`."""
    if isinstance(target, type):
        return target.__module__, f"{target.__qualname__}.{name}"
    return getattr(target, "__name__", ""), name


class Edits:
    """A stack of changes, undone last first."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undo.append(callback)

    def replace(self, target: object, name: str, value: object) -> None:
        """Set an attribute that must exist already."""
        getattr(target, name)
        if type(value) is FunctionType and isinstance(target, type | ModuleType):
            value.__module__, value.__qualname__ = _address(target, name)  # so that it can be pickled
        self.add(target, name, value)

    def add(self, target: object, name: str, value: object) -> None:
        """Set an attribute. Undoing leaves it alone if someone else has replaced it since."""
        original = vars(target).get(name, _ABSENT)
        setattr(target, name, value)

        def restore() -> None:
            if vars(target).get(name) is not value:
                return
            if original is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, original)

        self.on_undo(restore)

    def wrap(self, target: object, name: str, wrapper: Wrapper) -> None:
        """Wrap a function or method that callers look up afresh and that Dynamo does not trace."""
        handle = wrapt.wrap_object(target, name, _Wrapped, (wrapper,))
        handle._self_address = _address(target, name)
        self.on_undo(lambda: wrapt.unwrap_object(target, name, handle, missing_ok=True))

    def mark(self) -> int:
        return len(self._undo)

    def undo(self, mark: int = 0) -> None:
        """Undo all that was done since `mark` was taken."""
        while len(self._undo) > mark:
            self._undo.pop()()


def expect_parameters(function: Callable[..., Any], *names: str) -> None:
    """Check that the parameters of `function` begin with `names`."""
    code = inspect.unwrap(function).__code__
    found = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if found[: len(names)] != names:
        raise Unrecognised(f"{code.co_qualname} takes ({', '.join(found)}), not ({', '.join(names)}, ...)")


def subclasses(cls: type) -> list[Any]:
    """All classes that derive from `cls` at present."""
    direct: list[type] = type.__subclasses__(cls)
    return list(dict.fromkeys(c for child in direct for c in (child, *subclasses(child))))
