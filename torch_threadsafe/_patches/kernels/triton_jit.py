"""Threads that first launch a Triton kernel together each compile and load it, and none has an allocator.

A launch looks its variant up and, on a miss, compiles without looking again. Here a miss takes the kernel's
lock and looks again; a hit takes no lock. `triton.set_allocator` sets a context variable, which new threads
do not inherit ("no allocator was set"). Here it reaches the threads and jobs that its caller starts.
"""

from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._core.context import here
from ..._core.locks import lock_of
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch, Unrecognised
from ..groundwork import SCOPES

patch = Patch("triton_jit", "a Triton kernel compiles once, and threads inherit its allocator", uses=SCOPES)


@patch.step("triton.runtime.jit: JITFunction._do_compile JITFunction.create_binder")
def _compile_once(edits: Edits, jit: ModuleType) -> None:
    def compile_once(original: Callable[..., Any], /, self: Any, key: Any, device: Any, **rest: Any) -> Any:
        with lock_of(self.fn):  # hashing the kernel itself would parse all its source
            if (kernel := self.device_caches[device][0].get(key)) is not None:
                return kernel
            return original(self, key=key, device=device, **rest)

    expect_parameters(jit.JITFunction._do_compile, "self", "key", "signature", "device")
    wrap_in_place(edits, jit.JITFunction._do_compile, compile_once)
    edits.add(jit.JITFunction, "device_caches", _KeepFirstCache())


class _Caches(defaultdict[Any, Any]):
    """Of several threads that make a device's cache together, the last would replace a cache in use."""

    def __missing__(self, device: Any) -> Any:
        assert self.default_factory is not None
        return self.setdefault(device, self.default_factory())


class _KeepFirstCache:
    """Takes the assignment of a kernel's `device_caches`. With no `__get__`, reads go to the instance."""

    def __set__(self, kernel: Any, caches: Any) -> None:
        is_usual = type(caches) is defaultdict
        vars(kernel)["device_caches"] = _Caches(caches.default_factory, caches) if is_usual else caches


class _InheritedAllocator:
    """Stands for the context variable. Where that is not set, the one that a hand-over has brought counts."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        if (allocator := variable.get(None)) is not None:
            self._pass_on(allocator)

    def __deepcopy__(self, memo: object) -> "_InheritedAllocator":
        return self

    def get(self, *default: Any) -> Any:
        if (allocator := self._variable.get(None)) is not None:
            return allocator
        return here().inherited.get(self) or self._variable.get(*default)

    def set(self, allocator: Any) -> Any:
        self._pass_on(allocator)
        return self._variable.set(allocator)

    def reset(self, token: Any) -> None:
        self._variable.reset(token)
        self._pass_on(self._variable.get(None))

    def _pass_on(self, allocator: Any) -> None:
        context = here()
        context.inherited = context.inherited | {self: allocator}


@patch.step("triton.runtime._allocation: _allocator.get _allocator.set")
def _allocator(edits: Edits, allocation: ModuleType) -> None:
    if not hasattr(allocation._allocator, "reset"):
        raise Unrecognised("Triton's allocator is not in a context variable")
    edits.replace(allocation, "_allocator", _InheritedAllocator(allocation._allocator))
