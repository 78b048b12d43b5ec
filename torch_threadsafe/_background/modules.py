"""`torch.compile(model).generate()` runs on the plain model, and so never meets the compiled forward.

Here such a method gets a twin of the model as `self`. The twin has the model's own `__dict__`, so that it
differs only when it is called. The model itself is left as it is.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch


def redirect_methods(compiled: Any, remake: tuple[Callable[..., Any], dict[str, Any]]) -> None:
    """Change a result of `torch.compile`. A copy of it is made by `remake[0](model, remake[1])`."""
    vars(compiled).update(_threadsafe_remake=remake, _threadsafe_forwards={})
    object.__setattr__(compiled, "__class__", _redirecting(type(compiled)))


@functools.cache
def _redirecting(optimized_module: Any) -> type:
    class OptimizedModule(optimized_module):
        def __getattr__(self, name: str) -> Any:
            value = super().__getattr__(name)
            if type(value) is not MethodType or value.__self__ is not self._orig_mod:
                return value
            twin = object.__new__(_twin_class(type(self._orig_mod)))
            object.__setattr__(twin, "__dict__", vars(self._orig_mod))
            object.__setattr__(twin, "_threadsafe_compiled", self)
            return MethodType(value.__func__, twin)

        def __reduce__(self) -> Any:
            function, options = self._threadsafe_remake
            return function, (self._orig_mod, options)

    return OptimizedModule


class _Twin:
    __slots__ = ()
    _threadsafe_compiled: Any

    def __init_subclass__(cls) -> None:
        """The model's class may register its subclasses."""

    def __del__(self) -> None:
        """What the model owns lives on."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._threadsafe_compiled(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._threadsafe_compiled._orig_mod)

    def __eq__(self, other: object) -> Any:
        return self._threadsafe_compiled._orig_mod == other

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._threadsafe_compiled._orig_mod.__reduce_ex__(protocol)


@functools.lru_cache(64)
def _twin_class(cls: type[torch.nn.Module]) -> Any:
    @functools.wraps(cls.forward)  # `generate` reads its signature
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = self._threadsafe_compiled
        plain, known = compiled._orig_mod.forward, compiled._threadsafe_forwards
        return (known.get(plain) or known.setdefault(plain, compiled.dynamo_ctx(plain)))(*args, **kwargs)

    members = {
        "__slots__": ("_threadsafe_compiled",),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__class__": property(
            lambda self: cls, lambda self, new: setattr(self._threadsafe_compiled._orig_mod, "__class__", new)
        ),
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "forward": forward,
    }
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (_Twin, cls), members)
