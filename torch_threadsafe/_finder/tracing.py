"""Follows threads with `sys.settrace`, and tells the watcher what each line reads and changes.

Names are looked up in dicts alone, so none of the program's code runs here. An assignment counts only if it
changes the value: `model.eval()` in every request is no race.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, MethodType, ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from .._core.compile_lock import compile_lock
from .._core.context import here, note_second_thread
from .._core.stream import Generator
from .._editing.edits import Edits
from .._patches.groundwork.module_views import is_view
from .._replicas.copying import attributes, storage_of
from .._stacks import outwards_from
from . import ordering
from .lines import ANY, Kind, Path, Step, Use, uses_in
from .states import CONTAINERS, Access, Cure, Place, Watched, Watcher

_MISSING: Any = object()
_LINES_SHOWN = 3
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

_TORCH_TRACED = ("torch.nn.modules.", "torch.nn.utils.", "torch.utils.hooks")
_TORCH_PLUMBING = {"__getattr__", "__setattr__", "named_modules", "_named_members", "_wrapped_call_impl"}
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_SAVERS = {("torch.serialization", "save"): "obj", ("safetensors.torch", "save_file"): "tensors"}

# What these libraries change within these calls is mended by a patch, or is the same for all callers.
_ADAPTED = {"torch", "transformers", "diffusers", "peft", "accelerate"}
_MENDING = tuple(f"torch_threadsafe.{name}" for name in ("_adapters", "_core.slot", "_patches.eager"))
_HARMLESS = {"maybe_install_capturing_hooks", "cache_context"}

_ADDING = {"append", "appendleft", "extend", "insert", "add", "update", "clear", "discard"}
_CHANGING = {"pop", "popleft", "popitem", "remove", "setdefault", "sort", "reverse", "move_to_end", "+="}
_METADATA = {"size", "dim", "numel", "detach", "detach_", "requires_grad_", "is_floating_point", "data_ptr"}
_SETTERS: dict[str, Callable[[], Any]] = {
    "set_float32_matmul_precision": torch.get_float32_matmul_precision,
    "use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
    "set_default_dtype": lambda: torch.empty(0).dtype,
    "enable_flash_sdp": torch.backends.cuda.flash_sdp_enabled,
    "enable_mem_efficient_sdp": torch.backends.cuda.mem_efficient_sdp_enabled,
    "enable_math_sdp": torch.backends.cuda.math_sdp_enabled,
}

running: list["Finder"] = []


def print_race(report: str) -> None:
    print(f"torch_threadsafe: {report}", file=sys.stderr, flush=True)


@contextmanager
def finding_races(report: Callable[[str], object] = lambda _: None) -> Iterator[list[str]]:
    """Watch the threads that start in the block, and those that start them.

    Each race is passed to `report` when it is found, and added to the list that the block gets.
    """
    finder, edits, before = Finder(report), Edits(), (sys.gettrace(), threading.gettrace())

    def start(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if sys.gettrace() != finder.on_call:  # All that came before precedes the new thread.
            sys.settrace(finder.on_call)
            for frame in outwards_from(sys._getframe(1)):
                frame.f_trace = finder.tracer_for(frame)
        return wrapped(*args, **kwargs)

    try:
        _hide_from_dynamo(Finder.on_call, Finder.on_draw, _Frame.on_event, start)
        note_second_thread()  # so that the draws of whoever seeds are intercepted
        ordering.follow_locks(edits)
        edits.wrap(threading.Thread, "start", start)
        edits.wrap(Generator, "draw", finder.on_draw)
        threading.settrace(finder.on_call)
        running.append(finder)
        yield finder.watcher.reports
    finally:
        finder.is_over = True
        running[:] = [each for each in running if each is not finder]
        sys.settrace(before[0])
        threading.settrace(before[1])
        edits.undo()


def _hide_from_dynamo(*functions: Any) -> None:
    c_eval_frame: Any = torch._C._dynamo.eval_frame
    strategy = c_eval_frame._FrameExecStrategy(*[c_eval_frame._FrameAction.SKIP] * 2)
    for function in functions:
        c_eval_frame.set_code_exec_strategy(function.__code__, strategy)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.cache
def _is_the_programs(file: str, module: str) -> bool:
    is_installed = "-packages" + os.sep in file or file.startswith((_STANDARD_LIBRARY, "<"))
    return not is_installed and module.partition(".")[0] not in ("torch", "torch_threadsafe")


def _place(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name


def _callers(frame: FrameType) -> tuple[Place, ...]:
    """The innermost of the program's own lines that led to `frame`."""
    found: list[Place] = []
    while len(found) < _LINES_SHOWN and (back := frame.f_back):
        if _is_the_programs((frame := back).f_code.co_filename, _module_of(frame)):
            found.append(_place(frame))
    return tuple(found)


def _is_mended(frame: FrameType) -> bool:
    for each in outwards_from(frame) if _module_of(frame).partition(".")[0] in _ADAPTED else ():
        if _is_the_programs(each.f_code.co_filename, module := _module_of(each)):
            break
        if module.startswith(_MENDING) or each.f_code.co_name in _HARMLESS:
            return True
    return False


class Finder:
    def __init__(self, report: Callable[[str], object]) -> None:
        self.watcher = Watcher(report)
        self.settings, self.is_over = Watched("", "", Cure.SETTING), False

    def on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if self.is_over:
            return sys.settrace(None)
        module, function = _module_of(frame), frame.f_code.co_name
        if name := _SAVERS.get((module, function)):
            saved = frame.f_locals[name]
            saved = dict(saved.named_parameters()) if isinstance(saved, torch.nn.Module) else saved
            leaves = pytree.tree_leaves_with_path(saved)
            self._use_weights(frame, {f"{name}{pytree.keystr(path)}": leaf for path, leaf in leaves}, False)
        elif function == "step" and module.startswith("torch.optim."):
            groups = getattr(frame.f_locals["self"], "param_groups", ())
            stepped = [each for group in groups for each in group["params"] if each.grad is not None]
            self._use_weights(frame, {f"the optimizer's weight {n}": w for n, w in enumerate(stepped)}, True)
        return self.tracer_for(frame)

    def tracer_for(self, frame: FrameType) -> Any:
        """The program is followed, torch's modules, and the libraries that use torch."""
        module, code = _module_of(frame), frame.f_code
        if (package := module.partition(".")[0]) == "torch":
            is_followed = module.startswith(_TORCH_TRACED) and code.co_name not in _TORCH_PLUMBING
        else:
            is_followed = _is_the_programs(code.co_filename, module) or (
                ("torch" in frame.f_globals or "nn" in frame.f_globals or package in self.watcher.packages)
                and code.co_name != "<module>"
                and package != "torch_threadsafe"
                and package not in sys.stdlib_module_names
            )
        return _Frame(self, code.co_filename).on_event if is_followed and not compile_lock.held() else None

    def _use_weights(self, frame: FrameType, named: dict[str, Any], is_write: bool) -> None:
        access = Access(*ordering.now(), (_place(frame), *_callers(frame)))
        for name, tensor in named.items():
            if isinstance(tensor, torch.Tensor) and not compile_lock.held():
                memory = self.watcher.memory(tensor, Watched(name, "", Cure.WEIGHTS), Cure.WEIGHTS)
                self.watcher.note(memory, ANY, access, is_write)

    def on_draw(self, wrapped: Any, generator: Any, args: Any, kwargs: Any) -> Any:
        """Threads that merely inherit a seed have asked for no order of draws. The one that seeded has."""
        stream = generator._stream_of(here())
        if stream.seeder and not compile_lock.held() and (callers := _callers(sys._getframe())):
            name = "the random stream of a seeded thread"
            if watched := self.watcher.add(stream, Watched(name, "", Cure.STREAM)):
                self.watcher.note(watched, ANY, Access(*ordering.now(), callers), stream.seeder is here().job)
        return wrapped(*args, **kwargs)


class _Frame:
    """Reads are noted as a line begins, and changes as it ends."""

    def __init__(self, finder: Finder, file: str) -> None:
        self._finder, self._watcher, self._uses = finder, finder.watcher, uses_in(file)
        self._callers: tuple[Place, ...] | None = None
        self._pending: list[tuple[Watched, Any, Callable[[], Any] | None, Any]] = []

    def on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._finder.is_over:
            return None
        if self._pending:
            self._end_line(frame)
        if event != "line" or not (uses := self._uses.get((frame.f_code.co_name, frame.f_lineno))):
            return self.on_event
        if self._callers is None:
            self._callers = _callers(frame)
        self._access = Access(*ordering.now(), (_place(frame), *self._callers))
        self._scopes, self._computes = (frame.f_locals, frame.f_globals), False
        self._maker = self._access.thread if frame.f_code.co_name in ("__init__", "__setstate__") else None
        with torch._C.DisableTorchFunction():
            for use in uses:
                self._begin(use)
        if self._computes:
            self._read(self._finder.settings, ANY)
        # To 3.12, Python now writes `f_locals` back, also into variables that other threads share. So it is
        # refreshed last of all.
        return (self.on_event, frame.f_locals)[0]

    def _end_line(self, frame: FrameType) -> None:
        pending, self._pending = self._pending, []
        for watched, key, look, before in pending:
            if (look is None or not _is_same(before, look())) and not _is_mended(frame):
                is_last_act = look is not None and key is not ANY  # an assignment, so after any hand-over
                access = self._access._replace(time=ordering.now()[1]) if is_last_act else self._access
                self._watcher.note(watched, key, access, True)

    def _read(self, watched: Watched | None, key: Any) -> None:
        if watched is not None:
            self._watcher.note(watched, key, self._access, False)

    def _may_change(self, watched: Watched | None, key: Any, look: Callable[[], Any] | None = None) -> None:
        """It counts if `look` gives another value after the line, or if there is no `look`."""
        if watched is not None:
            self._pending.append((watched, key, look, look and look()))

    def _begin(self, use: Use) -> None:
        steps, is_store = use.path.steps, use.kind is Kind.STORE
        if is_store and not steps:
            return
        if use.method in _SETTERS:
            self._may_change(self._finder.settings, f"torch.{use.method}()", _quietly(_SETTERS[use.method]))
        value, watched, steps = self._follow(use.path, len(steps) - is_store)
        if issubclass(type(value), torch.Tensor):
            self._use_tensor(value, watched, steps, use)
        elif is_store and (owner := _name_in_torch(value)):
            names = [str(step.key) for step in steps]
            look = _quietly(lambda: functools.reduce(getattr, names, value))
            # Of a class, only the methods are settings. Its data is bookkeeping, such as the count of hooks.
            if isinstance(value, ModuleType) or callable(look()):
                self._may_change(self._finder.settings, ".".join([owner, *names]), look)
        elif is_store and watched and not _is_in_a_view(value, use.path):
            key, is_item = self._key(steps[-1]), steps[-1].is_item and isinstance(value, CONTAINERS)
            if key not in (ANY, "_interrupt"):  # That is how a diffusers pipeline is cancelled.
                self._may_change(watched, key, lambda: _look_up(value, key))
            elif is_item:
                self._may_change(watched, ANY)
        elif issubclass(type(value), CONTAINERS):
            if use.kind is not Kind.ALIAS and use.method not in _ADDING:
                self._read(watched, ANY)
            if use.method in _ADDING or use.method in _CHANGING:
                keeps_length = use.method in ("update", "sort", "reverse", "move_to_end")
                self._may_change(watched, ANY, None if keeps_length else lambda: len(value))
        elif use.kind is Kind.CALL and watched:
            self._read(watched, use.method)
            self._watcher.child(watched, use.method, _look_up(value, use.method))

    def _follow(self, path: Path, count: int) -> tuple[Any, Watched | None, tuple[Step, ...]]:
        """Take up to `count` steps, as reads. Returns where they lead, and the steps that are left."""
        watcher, (own, shared), steps = self._watcher, self._scopes, path.steps
        value = own[path.name] if path.name in own else shared.get(path.name, _MISSING)
        watched = watcher.root(value, path.name, self._maker if path.name == "self" else None)
        while len(path.steps) - len(steps) < count and not issubclass(type(value), torch.Tensor):
            if _name_in_torch(value):
                break
            key, steps = self._key(steps[0]), steps[1:]
            if key in (*_REGISTRIES, "__dict__"):  # Their items are the attributes.
                if not steps:
                    return _MISSING, None, ()
                continue
            if key is not ANY or issubclass(type(value), CONTAINERS):
                self._read(watched, key)
            value = _look_up(value, key)
            watched = watcher.child(watched, key, value) if watched else watcher.root(value, str(key), None)
        return value, watched, steps

    def _key(self, step: Step) -> Any:
        key = self._follow(step.key, len(step.key.steps))[0] if type(step.key) is Path else step.key
        return key if type(key) in (str, int) else ANY

    def _use_tensor(self, tensor: Any, watched: Watched | None, steps: tuple[Step, ...], use: Use) -> None:
        names = [step.key for step in steps if not step.is_item]
        if use.kind is Kind.STORE and steps == (Step(False, "data"),):  # as in `Module.to`
            return self._may_change(watched, "data", lambda: storage_of(tensor))
        if names[:1] == ["grad"] and tensor.is_leaf:
            if use.kind is Kind.STORE:  # as in `Module.zero_grad`
                return self._may_change(watched, "grad", lambda: tensor.grad)
            return self._read(watched, "grad")
        if use.kind is Kind.ALIAS or use.method in _METADATA or not {"data", "T", "mT"}.issuperset(names):
            return None
        self._computes = True
        memory = self._watcher.memory(tensor, watched, Cure.WEIGHTS) if watched else None
        memory = memory or self._watcher.find(storage_of(tensor))
        self._read(watched, "data")
        self._read(memory, ANY)
        if use.kind is Kind.STORE or use.method == "+=" or (use.method[-1:] == "_" != use.method[0]):
            self._may_change(memory, ANY)
        return None


def _name_in_torch(value: Any) -> str:
    """That of one of torch's modules or classes, whose attributes are the process's. Else it is empty."""
    if issubclass(type(value), type):
        name = f"{value.__module__}.{value.__name__}"
    else:
        name = value.__name__ if isinstance(value, ModuleType) else ""
    return name if name.partition(".")[0] == "torch" else ""


def _is_in_a_view(module: Any, path: Path) -> bool:
    """Whether `path` leads into the caller's own copy of the module's tensors, as in `functional_call`."""
    names = [step.key for step in path.steps if step.key in _REGISTRIES]
    return any(is_view(attributes(module).get(name)) for name in names)


def _look_up(owner: Any, key: Any) -> Any:
    kind = type(owner)
    if issubclass(kind, dict):
        return dict.get(owner, key, _MISSING)
    if kind in (list, tuple):
        with suppress(IndexError, TypeError):
            return owner[key]
    if issubclass(kind, type):
        return _MISSING
    state = attributes(owner)
    places = [state, *(state.get(name, {}) for name in _REGISTRIES if issubclass(kind, torch.nn.Module))]
    key = str(key) if type(key) is int else key  # as in a Sequential
    return next((found for each in places if (found := each.get(key, _MISSING)) is not _MISSING), _MISSING)


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (list, tuple):  # An empty list is there to be filled, so a new one is a change.
        return len(a) == len(b) and (type(a) is tuple or bool(a)) and all(map(_is_same, a, b))
    return type(a) in (int, float, str, MethodType, torch.device, torch.Size) and a == b


def _quietly(read: Callable[[], Any]) -> Callable[[], Any]:
    def look() -> Any:
        with suppress(AttributeError, RuntimeError):  # torch raises for a mix of its old and new flags
            return read()

    return look
