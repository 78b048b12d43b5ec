"""`torch.compile(model).generate()` runs on the plain model, and so never meets the compiled forward.

Here such a method gets a twin of the model as `self`. The twin has the model's own `__dict__`, so that it
differs only when it is called. The model itself is left as it is.
"""

import functools
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

import torch

from .._editing.edits import Edits
from .worker import patch


def adopt(compiled: Any, remake: Callable[..., Any], options: dict[str, Any]) -> None:
    """Mark a result of `torch.compile`, a copy of which is to be made by `remake(model, options)`."""
    vars(compiled).update(_threadsafe_remake=(remake, options), _threadsafe_forwards={})


@patch.step("torch._dynamo.eval_frame: OptimizedModule.__getattr__ OptimizedModule.__reduce__")
def _methods(edits: Edits, eval_frame: ModuleType) -> None:
    """A subclass would not do, since Dynamo knows a compiled module by its exact type."""
    cls = eval_frame.OptimizedModule
    get, reduce = cls.__getattr__, cls.__reduce__

    def __getattr__(self: Any, name: str) -> Any:
        value = get(self, name)
        is_ours = type(value) is MethodType and "_threadsafe_remake" in vars(self)
        if not is_ours or value.__self__ is not self._orig_mod:
            return value
        kind: Any = type(value.__self__)
        twin = object.__new__(_twin_class(kind))
        object.__setattr__(twin, "__dict__", vars(value.__self__))
        object.__setattr__(twin, "_threadsafe_compiled", self)
        return MethodType(value.__func__, twin)

    def __reduce__(self: Any) -> Any:
        remake, options = vars(self).get("_threadsafe_remake", (None, None))
        return reduce(self) if remake is None else (remake, (self._orig_mod, options))

    edits.replace(cls, "__getattr__", __getattr__)
    edits.replace(cls, "__reduce__", __reduce__)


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
