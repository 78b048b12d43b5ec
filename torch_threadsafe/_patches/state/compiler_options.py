"""A compiler option has one slot, `user_override`, for both assignments and `config.patch()`.

Where that slot is a plain attribute, a temporary patch (`dynamic=False` is one) leaks into other threads, or
sticks. Where it is a context variable, an option that is assigned at start-up never reaches the workers.
Here the slot is a scoped value and each patch a block. Reading and assigning are still torch's own code.
"""

import copy
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from ..._core.locks import new_lock
from ..._core.slot import Slot, as_block, quick_blocks, run_as_block
from ..._editing.edits import Edits, subclasses
from ..._editing.rewrite import keep_warning_location, uses, wrap_in_place
from ..._editing.source import code_tree
from ..._patch import NotNeeded, Patch
from ..groundwork import SCOPES

patch = Patch(
    "config", "assigning a compiler option reaches every thread, config.patch() its own work", uses=SCOPES
)

_MODULE = "torch.utils._config_module"
_UNASSIGNED = object()
_slots: list["_Slot"] = []  # empty unless the step is applied
_per_call_writers: set[CodeType] = set()
_hashing = new_lock()  # a leaf


class _Slot(Slot[Any]):
    """Takes the place of an option's `user_override`, with the methods of a context variable."""

    def __init__(self, entry: Any) -> None:
        super().__init__(_UNASSIGNED, self._use_the_slow_get)
        self.entry = entry

    def take_over(self, unset: object) -> None:
        self.original = original = vars(self.entry).get("user_override", unset)
        value = original.get() if isinstance(original, ContextVar) else original
        self.shared, self.unassigned = _UNASSIGNED if value is unset else value, unset
        # torch copies a mutable default into the slot on first use. Two threads must not get a copy each.
        entry = self.entry
        if isinstance(entry.default, list | set | dict) and entry.env_value_default is unset:
            self.unassigned = copy.deepcopy(entry.default)
        self._use_the_slow_get()
        if isinstance(original, ContextVar):
            vars(entry)["user_override"] = self
            if self.shared is _UNASSIGNED and self.unassigned is unset and not self.blocks:
                vars(self)["get"] = original.get  # warm calls read options, and most are never changed

    def _use_the_slow_get(self) -> None:
        vars(self).pop("get", None)

    def hand_back(self) -> None:
        value = self.unassigned if self.shared is _UNASSIGNED else self.shared
        if isinstance(self.original, ContextVar):
            self.original.set(value)
            value = self.original
        vars(self.entry)["user_override"] = value

    def get(self) -> Any:
        value = super().get() if self.blocks else self.shared
        if value is not _UNASSIGNED:
            return value
        # A thread other than the one that called install() may have assigned the option before that.
        return self.original.get(self.unassigned) if type(self.original) is ContextVar else self.unassigned

    def set(self, value: Any, caller: CodeType | None = None) -> Any:
        previous = self.get()
        if (caller or sys._getframe(1).f_code) in _per_call_writers:
            self.swap(value)
        else:
            super().set(value)
        return previous

    reset = set


def _adopt(entry: Any, unset: object) -> None:
    # An entry keeps its slot across uninstall(), because compiled functions refer to it.
    slot = vars(entry).setdefault("_threadsafe_slot", _Slot(entry))
    slot.take_over(unset)
    _slots.append(slot)


def _hand_back() -> None:
    while _slots:
        _slots.pop().hand_back()


@patch.step(
    f"{_MODULE}: _ConfigEntry.env_value_default _UNSET_SENTINEL ConfigModule._make_closure_patcher "
    "ContextDecorator"
)
def _options(edits: Edits, module: ModuleType) -> None:
    entry_class, unset = module._ConfigEntry, module._UNSET_SENTINEL

    def new_entry(wrapped: Any, entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapped(*args, **kwargs)
        _adopt(entry, unset)

    edits.on_undo(_hand_back)
    for config in [m for m in list(sys.modules.values()) if issubclass(type(m), module.ConfigModule)]:
        for entry in config._config.values():
            _adopt(entry, unset)
    edits.wrap(entry_class, "__init__", new_entry)
    if "user_override" in vars(entry_class):  # a plain attribute, with its default on the class
        edits.replace(entry_class, "user_override", property(_read_attribute, _write_attribute))
    _make_patches_blocks(edits, module.ContextDecorator)
    _make_calls_blocks(edits, module.ConfigModule)


def _read_attribute(entry: Any) -> Any:
    return entry._threadsafe_slot.get()


def _write_attribute(entry: Any, value: Any) -> None:
    entry._threadsafe_slot.set(value, sys._getframe(1).f_code)


def _make_patches_blocks(edits: Edits, base: Any) -> None:
    """Each call of `config.patch()` defines a subclass of `base`."""

    def adapt(cls: Any) -> None:
        if "__enter__" in vars(cls):
            cls._threadsafe_edits = own = Edits()  # on the class, so that nothing else keeps the class alive
            if "prior" in cls.__enter__.__code__.co_freevars:
                own.replace(cls, "__enter__", _with_own_prior(cls.__enter__))
            run_as_block(own, cls)

    def restore() -> None:
        for cls in subclasses(base):
            if "_threadsafe_edits" in vars(cls):
                cls._threadsafe_edits.undo()
                del cls._threadsafe_edits

    edits.on_undo(restore)
    edits.add(base, "__init_subclass__", classmethod(adapt))
    for cls in subclasses(base):
        adapt(cls)


def _with_own_prior(enter: Any) -> Callable[[Any], None]:
    """torch 2.11 keeps the earlier values in one dict, though many threads can be in one decorator.

    Ending the block restores them, so each entry gets a dict of its own, which is thrown away.
    """

    def __enter__(self: Any) -> None:
        cells = dict(zip(enter.__code__.co_freevars, enter.__closure__, strict=True)) | {
            "prior": CellType({})
        }
        FunctionType(enter.__code__, enter.__globals__, closure=tuple(cells.values()))(self)

    return __enter__


def _make_calls_blocks(edits: Edits, config_class: Any) -> None:
    """`dynamic=` is applied on each warm call, by a closure that assigns options and restores them."""
    torchs_own = config_class._make_closure_patcher
    _per_call_writers.update(code_tree(torchs_own.__code__))  # for functions compiled before install()

    def make_closure_patcher(config: Any, **changes: Any) -> Callable[[], Callable[[], None]]:
        begin = quick_blocks({config._config[name]._threadsafe_slot: v for name, v in changes.items()})
        after_uninstall = torchs_own(config, **changes)
        return lambda: begin() if _slots else after_uninstall()

    edits.replace(config_class, "_make_closure_patcher", make_closure_patcher)


# torch caches two summaries of the options, and notices only changes made in the same thread or context.


@patch.step(f"{_MODULE}: ConfigModule.get_hash", needs=[_options])
def _hash(edits: Edits, module: ModuleType) -> None:
    def get_hash(wrapped: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _hashing:
            if "_is_dirty" in vars(config):
                config._is_dirty = True
            else:
                config._hash_dirty_var.set(True)
            return wrapped(*args, **kwargs)

    edits.wrap(module.ConfigModule, "get_hash", get_hash)


@patch.step(
    f"{_MODULE}: ConfigModule._get_dict ConfigModule._mark_get_dict_dirty", since="2.13", needs=[_options]
)
def _snapshot(edits: Edits, module: ModuleType) -> None:
    def get_dict(wrapped: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        config._get_dict_dirty_keys_var.set(None)
        return wrapped(*args, **kwargs)

    edits.wrap(module.ConfigModule, "_get_dict", get_dict)


@patch.step(f"{_MODULE}: ConfigModule._warn_if_deprecated", since="2.12", needs=[_options])
def _deprecations(edits: Edits, module: ModuleType) -> None:
    if not uses(module.ConfigModule.patch, "_warn_if_deprecated"):
        raise NotNeeded("this torch gives no warning that would name our wrapper of a patch")
    keep_warning_location(edits, module.ConfigModule._warn_if_deprecated)


# These helpers save, assign and restore Dynamo's options by hand, outside the compile lock.


@patch.step("torch._higher_order_ops.utils: _set_compilation_env.__wrapped__", needs=[_options])
def _higher_order_ops(edits: Edits, utils: ModuleType) -> None:
    wrap_in_place(edits, utils._set_compilation_env.__wrapped__, as_block)


@patch.step("torch._dynamo.utils: disable_cache_limit.__wrapped__", needs=[_options])
def _cache_limit(edits: Edits, utils: ModuleType) -> None:
    wrap_in_place(edits, utils.disable_cache_limit.__wrapped__, as_block)
