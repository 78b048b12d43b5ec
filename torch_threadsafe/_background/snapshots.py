"""A call as it was, for a trace that runs after the call has returned.

Dynamo's guards describe the graph only if nothing changed while it traced, and some things get no guard. So:

- What the frame's locals lead to is copied, and nobody but Dynamo has the copy.
- Classes, functions, globals and torch's settings cannot be copied. What Dynamo reads of them is noted, and
  the trace is used only once a real call finds all of it the same. It is then that call's own trace.
- Where Dynamo reads something that can be neither copied nor compared, the trace is given up.
"""

import gc
import os
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator, MappingView, MutableSequence, MutableSet
from contextlib import ExitStack, contextmanager
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

import torch

from .._core.attributes import own_getattr, swapped
from .._replicas.copying import Copier, attributes, by_class, can_copy_unasked, contents, is_shared
from .graphs import is_run_by_the_compiler

TOUCHES = (
    "torch._dynamo.variables.builder: VariableBuilder.__call__",
    "torch._dynamo.variables.lazy: LazyCache.__init__",
    "torch._dynamo.variables.functions: UserFunctionVariable.__init__ UserFunctionVariable.get_code",
    "torch._dynamo.variables.misc: PythonModuleVariable.__init__",
    "torch._dynamo.variables.torch: TorchInGraphFunctionVariable.call_function",
    "torch._dynamo.source: CurrentStreamSource",
    "torch._C._dynamo.guards: dict_version",
    "torch._guards: Source.get_value",
    "torch: Tensor._view_func",
)

_UNVERSIONED = (MutableSequence, MutableSet, MappingView, Iterator, random.Random, threading.local)
_BACKENDS_OWN = re.compile("_?(TORCHINDUCTOR_|TRITON_|TORCH_WARM_POOL)")
"""Variables of the environment that it sets between a trace and its use."""


class Unfaithful(Exception):
    """A trace of the snapshot might not be that of a real call."""


class _Copier(Copier):
    """Calls no `__deepcopy__` or `__del__`, and copies no tensor's memory, which no trace reads."""

    most_parts = 500_000  # Beyond that, the caller would wait no longer for its trace.

    @staticmethod
    @by_class
    def shares(kind: Any) -> bool:
        return is_shared(kind) or not can_copy_unasked(kind)

    def note_weights(self, modules: list[Any]) -> None:
        if not modules:
            raise Unfaithful("it has no module")

    def is_weight(self, tensor: torch.Tensor) -> bool:
        if not tensor.is_leaf:
            raise Unfaithful("a tensor has a history")
        return True

    def _tensor(self, tensor: Any) -> Any:
        if (base := tensor._base) is None:
            return super()._tensor(tensor)
        self.parts[id(base)] = base  # A graph that writes to views is built for their base.
        view = tensor._view_func(self.copy(base))
        vars(view).update(vars(tensor))
        return self._memo.setdefault(id(tensor), view)


class Snapshot:
    def __init__(self, frame: Any) -> None:
        call = dict(frame.f_locals), frame.closure
        copier = _Copier(call)
        f_locals, closure = copier.copy(call)
        fixed = {name: getattr(frame, name) for name in ("f_code", "f_globals", "f_builtins", "f_lasti")}
        self.frame = SimpleNamespace(f_locals=f_locals, closure=closure, **fixed)
        self._originals = {key: each for key, each in copier.parts.items() if copier.copy(each) is not each}
        self._copies = {id(each): each for each in map(copier.copy, self._originals.values())}
        self._reads: list[tuple[Any, Any]] = []  # each source, with the value that Dynamo got from it
        self._answers: list[tuple[Any, ...]] = []  # a value that had no source, then a call that gives it
        self._met: dict[int, tuple[Any, list[Any] | None]] = {}  # each shared object, with what it held
        self._versions: list[tuple[dict[Any, Any], int]] = []
        self._fault = ""

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Note what Dynamo reads in this block. Raises `Unfaithful`, even if Dynamo has caught that."""
        variables = torch._dynamo.variables
        function = variables.functions.UserFunctionVariable
        watchers: list[tuple[Any, str, Callable[..., Any], Callable[..., None]]] = [
            (variables.builder.VariableBuilder, "__call__", _before, lambda it, v: self._read(it.source, v)),
            (variables.lazy.LazyCache, "__init__", _before, self._put_off),
            (function, "__init__", _before, lambda _, fn, *a, **k: self._meet(fn)),
            (function, "get_code", _after, self._took_code),
            (variables.misc.PythonModuleVariable, "__init__", _after, self._took_module),
            (variables.torch.TorchInGraphFunctionVariable, "call_function", _after, self._took_result),
        ]
        try:
            with ExitStack() as stack:
                for cls, name, when, watcher in watchers:
                    stack.enter_context(swapped(cls, name, when(watcher, own_getattr(cls, name))))
                yield
            if self._fault or any(_version(table) != version for table, version in self._versions):
                raise Unfaithful(self._fault or "a class or a global changed during the trace")
        finally:
            self._originals = {}
            _forget_special_methods()
            for tensor in [each for each in self._copies.values() if issubclass(type(each), torch.Tensor)]:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = tensor.new_empty(0)

    def _read(self, source: Any, value: Any) -> None:
        if (vars(value) if issubclass(type(value), ModuleType) else value) is self.frame.f_globals:
            self._give_up("it may ask which globals it has")
        self._meet(value)
        if source is not None and id(value) not in self._copies:
            self._reads.append((source, value))

    def _put_off(self, _: Any, value: Any, source: Any) -> None:
        """Where there is a GPU, each trace holds the thread's stream ready. One that uses it reads it."""
        if not isinstance(source, torch._dynamo.source.CurrentStreamSource):
            self._read(source, value)

    def _took_code(self, code: Any, function: Any) -> None:
        self._answers.append((code, getattr, function.fn, "__code__"))

    def _took_module(self, _: None, module: Any, *args: Any, **kwargs: Any) -> None:
        """Dynamo runs an `import`, and keeps the module in a global that is named after it."""
        if (alias := getattr(module.source, "global_name", "")).startswith("__import_"):
            name = alias.removeprefix("__import_").replace("_dot_", ".")
            self._answers.append((module.value, sys.modules.get, name))

    def _took_result(self, result: Any, called: Any, _: Any, args: Any, kwargs: Any) -> None:
        """Dynamo makes constants of the process's flags and rank, and guards few of them."""
        getter = called.value
        is_of_the_process = getattr(getter, "__name__", "").startswith("_get_") or str(
            getattr(getter, "__module__", "")
        ).startswith("torch.distributed")
        if is_of_the_process and not (args or kwargs) and result.is_python_constant():
            self._answers.append((result.as_python_constant(), getter))

    def _meet(self, value: Any) -> None:
        """Dynamo also looks into what it has read, without a source: for a method, a key or a default."""
        kind, key = type(value), id(value)
        if key in self._met:
            return
        self._met[key] = value, None
        self._meet(kind)
        if key in self._originals:  # `is` would tell it from its copy.
            self._give_up(f"a {kind.__name__} is both the call's and a global")
        is_constant = kind is FunctionType and "_dynamo_marked_constant" in vars(value)
        is_layer = issubclass(kind, type) and issubclass(value, torch.nn.Module)  # Dynamo ignores its mark.
        if is_constant or (is_run_by_the_compiler(value) and not is_layer):
            self._give_up("the trace would run a function of the program's")
        if key in self._copies or self._dynamo_writes_to(value):
            return
        if issubclass(kind, _UNVERSIONED) or hasattr(kind, "__array__"):
            self._give_up(f"it reads a {kind.__name__} that is not the call's")
        if issubclass(kind, dict):
            self._versions.append((value, _version(value)))
        self._met[key] = value, _state(value)
        for each in _looked_into(value):
            self._meet(each)

    def _dynamo_writes_to(self, value: Any) -> bool:
        """It keeps graphs in the frame's globals, and fills in torch's own. Sources cover these."""
        if type(value) is not dict:
            return type(value).__module__ == "torch._ops"
        name = value.get("__name__") if "__spec__" in value else ""
        return value is self.frame.f_globals or str(name).partition(".")[0] == "torch"

    def _give_up(self, why: str) -> None:
        self._fault = why
        raise Unfaithful(why)

    def difference(self) -> str:
        """What a trace would read otherwise now, if anything. Ask in a real call that passes the guards."""
        frame, known = self.frame, {}  # type: ignore[var-annotated]
        scope, names = {"L": frame.f_locals, "G": frame.f_globals}, torch._dynamo.guards._get_closure_vars()
        try:
            for name in frame.f_builtins.keys() & frame.f_globals.keys():
                if callable(builtin := frame.f_builtins[name]) and id(builtin) in self._met:
                    return f"a global hides the builtin {name}"
            for value, held in self._met.values():
                if held is not None and not _same(_state(value), held):
                    return f"a {type(value).__name__} has changed"
            for source, value in self._reads:
                if not _same(source.get_value(scope, {**names}, known), value):
                    return f"{source.name} has changed"
            for value, ask, *args in self._answers:
                if not _same(ask(*args), value):
                    return f"{ask.__name__}({', '.join(map(repr, args))}) has changed"
        except Exception as error:  # A name has gone.
            return f"{type(error).__name__}: {error}"
        return ""


def _before(watcher: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
    def watched(*args: Any, **kwargs: Any) -> Any:
        watcher(*args, **kwargs)
        return original(*args, **kwargs)

    return watched


def _after(watcher: Callable[..., None], original: Callable[..., Any]) -> Callable[..., Any]:
    def watched(*args: Any, **kwargs: Any) -> Any:
        watcher(result := original(*args, **kwargs), *args, **kwargs)
        return result

    return watched


def _forget_special_methods() -> None:
    """From torch 2.13 Dynamo remembers which a class has, and would use that in the traces of real calls."""
    for name in ("base", "object_protocol"):
        for each in [*getattr(getattr(torch._dynamo.variables, name, None), "__dict__", {}).values()]:
            if hasattr(type(each), "cache_clear") and each.__module__.endswith(f"variables.{name}"):
                each.cache_clear()


def _version(table: dict[Any, Any]) -> int:
    return torch._C._dynamo.guards.dict_version(table)


def _looked_into(value: Any) -> list[Any]:
    if issubclass(kind := type(value), type):
        return [vars(value), *value.__bases__]
    if kind is MappingProxyType:
        return gc.get_referents(value)
    own = [attributes(value)] if kind.__dictoffset__ else []
    return [*own, value.__globals__] if kind is FunctionType else own


def _state(value: Any) -> list[Any]:
    if issubclass(type(value), ModuleType):  # `install()` gives some another class during a compile.
        return []
    if type(value) is FunctionType:
        cells = [each for cell in value.__closure__ or () for each in contents(cell)]
        return [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).values(), *cells]
    if value is getattr(os.environ, "_data", os.environ):
        return [item for item in [*value.items()] if not _BACKENDS_OWN.match(os.fsdecode(item[0]))]
    return contents(value) if issubclass(type(value), dict) else [type(value)]


def _same(one: Any, other: Any) -> bool:
    """Some attributes are made anew at each look-up."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) in (list, tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return (type(one) in (int, str, bytes) or hasattr(type(one), "__self__")) and one == other
