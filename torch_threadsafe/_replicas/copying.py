"""`copy.deepcopy` for what holds models: the weights stay shared, and closures follow the copy.

deepcopy itself will not do. It leaves a compiled forward or a hook's closure pointing at the original, drops
`Module.compile()`, and fails on a lock. So this first finds all that is to be copied, then makes an empty
shell for each, and then fills the shells.
"""

import collections
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

import torch

_BARE = (collections.OrderedDict, dict, list, set)
_CONTAINERS = (*_BARE, collections.deque)
_CACHED = type(functools.cache(id))
_CODE = (FunctionType, CellType, MethodType, BuiltinMethodType, _CACHED, weakref.ref)
_WRAPPERS = (*_CODE, functools.partial, tuple, list, dict)
"""What a closure is searched through. Each is copied only if it leads to something that is."""

# The rest of the standard library is locks, threads, queues, files, loggers and constants.
_PLAIN_DATA = {"builtins", "collections", "types", "typing", "abc", "argparse", "array", "functools"}
_PLAIN_DATA |= {"contextlib", "random", "_random"}
_SHARED = (
    *("torch._dynamo.", "torch._inductor.", "torch.fx.graph.", "torch.distributed.", "torch.cuda."),
    *("transformers.tokenization_utils_base.", "tokenizers.", "sentencepiece.", "tiktoken."),
    "torch_threadsafe.",
    "accelerate.utils.offload.",  # the weights of an offloaded model
)
_CONSTANTS = (type(None), int, float, complex, str, bytes, type, ModuleType, torch.dtype, torch.device)
_PACKED_WEIGHTS = torch.ScriptObject  # of a quantised layer

_T = TypeVar("_T")


def by_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    """Remember the answer for each class."""
    return functools.lru_cache(4096)(function)


@by_class
def is_shared(kind: Any) -> bool:
    """Whether a copy refers to the very same instances of `kind`."""
    if issubclass(kind, (torch.nn.Module, torch.Tensor, *_CODE)):
        return False
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return (
        issubclass(kind, (*_CONSTANTS, _PACKED_WEIGHTS))
        or kind is object  # a sentinel
        or not packages & sys.stdlib_module_names <= _PLAIN_DATA
        or any(f"{base.__module__}.".startswith(_SHARED) for base in kind.__mro__)
    )


@by_class
def _slots(kind: Any) -> list[Any]:
    slotted = [base for base in kind.__mro__ if "__slots__" in vars(base)] + [collections.defaultdict]
    members = [member for base in slotted if issubclass(kind, base) for member in vars(base).values()]
    return [member for member in members if type(member) is MemberDescriptorType]


def attributes(value: Any) -> dict[str, Any]:
    """The instance's own dict, found without running any code of its class."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _filled_slots(value: Any) -> dict[Any, Any]:
    found = {}
    for slot in _slots(type(value)):
        with suppress(AttributeError):
            found[slot] = slot.__get__(value)
    return found


def _is_empty(value: Any) -> bool:
    """A short cut, since most parts are a module's empty tables of hooks."""
    return type(value) in _BARE and not value and not getattr(value, "__dict__", None)


def contents(value: Any) -> list[Any]:
    """What `value` refers to. Each container is read in one step, since another thread may be changing it."""
    kind = type(value)
    if kind is CellType:
        with suppress(ValueError):  # it is empty
            return [value.cell_contents]
    if kind in (MethodType, BuiltinMethodType):
        return [value.__self__, getattr(value, "__func__", None)]
    if kind is weakref.ref:
        return [value()]
    found = [*attributes(value).values(), *_filled_slots(value).values()]
    if kind is FunctionType:
        found += [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    elif issubclass(kind, functools.partial):
        found += [value.func, value.args, value.keywords]
    elif issubclass(kind, dict):
        found += [*dict.keys(value), *dict.values(value)]
    elif issubclass(kind, (*_CONTAINERS, tuple, frozenset)):
        found += value
    return found


def _find_parts(root: Any, share: set[int], shares: Callable[[Any], bool], most: float) -> dict[int, Any]:
    """All that a copy of `root` needs its own of, by id.

    That is what attributes and items lead to. What only a closure holds, such as a monitor's list, belongs to
    the program and is no part, unless it is a module or leads to a part.
    """
    parts: dict[int, Any] = {}
    wrappers: dict[int, Any] = {}
    holders = collections.defaultdict(list)
    pending = [(root, False)]
    while pending:
        if len(parts) + len(pending) > most:
            raise ValueError("it has too many parts to copy")
        value, in_closure = pending.pop()
        kind, key = type(value), id(value)
        if shares(kind) or key in parts or key in share:
            continue
        if not in_closure and _is_empty(value):
            parts[key] = value
        elif issubclass(kind, torch.nn.Module) or not (in_closure or kind in _CODE):
            parts[key] = value
            if not issubclass(kind, torch.Tensor | torch.jit.ScriptModule):
                pending += [(each, False) for each in contents(value)]
        elif kind in _WRAPPERS and key not in wrappers:
            wrappers[key] = value
            for each in contents(value):
                holders[id(each)].append(key)
                if kind is not weakref.ref:
                    pending.append((each, in_closure or kind is not MethodType))
    changed = list(parts.keys() & holders.keys())
    for key in changed:
        for holder in holders[key]:
            if holder not in parts:
                parts[holder] = wrappers[holder]
                changed.append(holder)
    return parts


def storage_of(tensor: torch.Tensor) -> object:
    """The same object for all views of a tensor's memory."""
    with torch._C.DisableTorchFunction(), suppress(RuntimeError):  # as for a sparse tensor
        return tensor.untyped_storage()
    return tensor


def weights_of(module: torch.nn.Module) -> list[torch.Tensor]:
    """Its own part of `state_dict()`, without the hooks that would run there."""
    buffers = [t for name, t in module._buffers.items() if name not in module._non_persistent_buffers_set]
    return [tensor for tensor in (*module._parameters.values(), *buffers) if tensor is not None]


class Copier:
    shares: Any = staticmethod(is_shared)
    most_parts = float("inf")

    def __init__(self, root: Any, share: Iterable[Any] = ()) -> None:
        self._memo: dict[int, Any] = {id(each): each for each in share}
        self.parts = parts = _find_parts(root, set(self._memo), self.shares, self.most_parts)
        self.note_weights([each for each in parts.values() if issubclass(type(each), torch.nn.Module)])
        self._memo |= {key: type(each)() for key, each in parts.items() if _is_empty(each)}
        others = [(key, each) for key, each in parts.items() if key not in self._memo]
        shells = {key: shell for key, each in others if (shell := _shell(type(each))) is not None}
        self._memo |= shells
        for _, each in others:  # First, so that a class's own `__deepcopy__` finds them done.
            if issubclass(type(each), torch.Tensor):
                self.copy(each)
        # Keys are hashed as containers are filled, so other objects must be whole by then.
        for key in sorted(shells, key=lambda key: isinstance(shells[key], _CONTAINERS)):
            self._fill(shells[key], parts[key])

    def note_weights(self, modules: list[Any]) -> None:
        for module in modules:  # transformers' RWKV divides its weights at its first call. Each copy would.
            if hasattr(type(module), "_rescale_layers"):
                module._rescale_layers()
        self._weights = {storage_of(weight) for module in modules for weight in weights_of(module)}

    def is_weight(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or storage_of(tensor) in self._weights

    def copy(self, value: Any) -> Any:
        if (key := id(value)) in self.parts and key not in self._memo:
            self._memo[key] = self._build(value)
        return self._memo.get(key, value)

    def _fill(self, shell: Any, value: Any) -> None:
        own = self.copy
        if type(value) is CellType:
            shell.cell_contents = own(value.cell_contents)
        elif isinstance(value, dict):
            base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            for key, item in list(base.items(value)):
                base.__setitem__(shell, own(key), own(item))
        elif isinstance(value, collections.deque):
            collections.deque.__init__(shell, map(own, list(value)), value.maxlen)
        elif isinstance(value, list | set):
            base = list if isinstance(value, list) else set
            base.__init__(shell, map(own, list(value)))
        for name, item in list(attributes(value).items()):
            attributes(shell)[name] = own(item)
        for slot, item in _filled_slots(value).items():
            slot.__set__(shell, own(item))

    def _build(self, value: Any) -> Any:
        """A copy of what cannot be made empty and filled later."""
        kind, own = type(value), self.copy
        new: Any
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if issubclass(kind, torch.jit.ScriptModule):
            new = copy.deepcopy(value)  # Its attributes are in C++, which copies the weights too.
            weights = [each.state_dict(keep_vars=True).values() for each in (value, new)]
            for theirs, ours in zip(*weights, strict=True):
                ours.data = theirs.data
                ours.detach_().requires_grad_(theirs.requires_grad)
            return new
        if kind is MethodType:
            return MethodType(own(value.__func__), own(value.__self__))
        if kind is BuiltinMethodType:
            return getattr(own(value.__self__), value.__name__)
        if kind is weakref.ref:
            return weakref.ref(own(value()))
        if kind is _CACHED:
            return functools.lru_cache(**value.cache_parameters())(own(value.__wrapped__))
        if kind is FunctionType:
            closure = tuple(map(own, value.__closure__ or ()))
            new = FunctionType(value.__code__, value.__globals__, None, own(value.__defaults__), closure)
            functools.update_wrapper(new, value).__dict__.clear()
            new.__kwdefaults__ = own(value.__kwdefaults__)
        elif kind is functools.partial:
            keywords = {name: own(each) for name, each in value.keywords.items()}
            new = functools.partial(own(value.func), *map(own, value.args), **keywords)
        elif kind in (tuple, frozenset):
            return value if all(own(each) is each for each in value) else kind(map(own, value))
        else:
            for each in contents(value):
                self._memo.setdefault(id(each), own(each))
            try:
                return copy.deepcopy(value, self._memo)
            except Exception:  # A handle of some extension's. Each raises what it likes.
                return value
        self._memo[id(value)] = new
        self._fill(new, value)
        return new

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("a lazy module has no weights to share yet: call it once before you copy it")
        with torch._C.DisableTorchFunction(), torch.inference_mode(tensor.is_inference()):
            # Unlike `detach`, this keeps the GIL, so another thread cannot cast the tensor half-way through.
            is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
            new = torch.Tensor._make_subclass(type(tensor), tensor) if is_plain else tensor.detach()
            new = new if self.is_weight(tensor) else new.clone()
            if type(new) is not type(tensor):
                new = torch.Tensor._make_subclass(type(tensor), new)
            new.requires_grad = tensor.requires_grad and tensor.is_leaf
        new.__dict__ = vars(tensor) | vars(new)  # such as a quantised weight's scales
        self._memo[id(tensor)] = new
        for hook in (tensor._backward_hooks or {}).values() if new.requires_grad else ():
            new.register_hook(self.copy(hook))
        return new


def can_copy_unasked(kind: Any) -> bool:
    """Whether a copy is made, and freed, without any code of its class."""
    known = kind in (*_WRAPPERS, frozenset, torch.Tensor, torch.nn.Parameter)
    return known or not (hasattr(kind, "__del__") or _shell(kind) is None)


def _shell(kind: Any) -> Any:
    """An empty object of the class, or None if the class must make the copy."""
    if kind is CellType:
        return CellType()
    if issubclass(kind, torch.nn.Module):
        return None if issubclass(kind, torch.jit.ScriptModule) else object.__new__(kind)
    if not hasattr(kind, "__deepcopy__") and kind.__reduce_ex__ is object.__reduce_ex__:
        with suppress(TypeError):  # It has state in C.
            base: Any = next((base for base in _CONTAINERS if issubclass(kind, base)), object)
            return base.__new__(kind)
    return None


def copy_sharing_weights(obj: Any, share: Iterable[Any] = ()) -> Any:
    return Copier(obj, share).copy(obj)
