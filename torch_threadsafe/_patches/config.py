"""A compiler option has one slot for both assignments and `config.patch()`.

Where that slot is a global, a temporary patch (`dynamic=False` is one) leaks into other threads, or sticks.
Where it is a ContextVar, an option assigned at start-up never reaches workers or autograd's threads.

Here the slot, `user_override`, is per thread and holds only patches. A plain assignment moves on to the
layer below it, `env_value_default`, which all threads share. Reading an option is torch's own code.
"""

import copy
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch.utils import _config_module

from .._patch import Patch
from .._primitives.edits import Edits, expect_parameters, subclasses
from .._primitives.forks import ForkSafeLock
from .._primitives.overrides import make_overrides_per_thread
from .._primitives.rewrite import wrap_in_place

patch = Patch("config", "assigning a compiler option reaches every thread, config.patch() only its own")

_UNSET = _config_module._UNSET_SENTINEL
_Journal = list[tuple[Any, str, Any]]  # config module, option, its override before


class _Writing(threading.local):
    journal: _Journal | None = None  # set while a patch is being entered or left


_writing = _Writing()
_below: dict[int, tuple[Any, Any]] = {}  # by id: each entry that we share, and its own env_value_default
_assignments = [0]  # how many there have been; torch's per-context caches are stale once it moves
_assignments_seen: ContextVar[dict[str, int]] = ContextVar("torch_threadsafe.config")
_hashing = ForkSafeLock()  # a leaf


def _override(entry: Any) -> Any:
    slot = entry.user_override
    return slot.get() if isinstance(slot, ContextVar) else slot


def _set_override(entry: Any, value: Any) -> None:
    if isinstance(entry.user_override, ContextVar):
        entry.user_override.set(value)
    else:
        entry.user_override = value


def _share(entry: Any, value: Any) -> None:
    _below.setdefault(id(entry), (entry, entry.env_value_default))
    entry.env_value_default = value
    _assignments[0] += 1


def _publish(entry: Any) -> None:
    """Turn this thread's override, if it has one, into the value for all threads."""
    if (value := _override(entry)) is not _UNSET:
        _share(entry, value)
        _set_override(entry, _UNSET)


def _adopt(entry: Any) -> None:
    _publish(entry)
    # torch copies a mutable default into the override on first use; `.add()` on it must reach all threads.
    immutable = getattr(_config_module, "_IMMUTABLE_CONFIG_TYPES", None)
    mutable = (
        not isinstance(entry.default, immutable)
        if immutable
        else isinstance(entry.default, list | set | dict)
    )
    if mutable and entry.env_value_default is _UNSET and entry.justknob is None and entry.alias is None:
        _share(entry, copy.deepcopy(entry.default))


def _unshare() -> None:
    while _below:
        entry, own_default = _below.popitem()[1]
        if _override(entry) is _UNSET:
            _set_override(entry, entry.env_value_default)
        entry.env_value_default = own_default


@patch.step("torch.utils._config_module")
def _split_the_slot(edits: Edits, module: ModuleType) -> None:
    base, entry_class = module.ConfigModule, module._ConfigEntry
    expect_parameters(base.__setattr__, "self", "name", "value")
    edits.on_undo(_unshare)
    for config in [m for m in list(sys.modules.values()) if issubclass(type(m), base)]:
        for entry in config._config.values():
            _adopt(entry)
    if "user_override" in vars(entry_class):  # a plain attribute, with its default on the class
        make_overrides_per_thread(edits, base)
    edits.wrap(entry_class, "__init__", _on_new_entry)

    for cls in (base, *subclasses(base)):
        if "__setattr__" in vars(cls):
            edits.wrap(cls, "__setattr__", _on_assignment)
    edits.wrap(base, "load_config", _on_load)
    edits.wrap(base, "get_hash", _with_fresh_hash)
    if hasattr(base, "_mark_get_dict_dirty"):
        edits.wrap(base, "_get_dict", _with_fresh_dict)

    # Each patch() call defines a class. Those that exist already are torch's own decorators.
    for cls in subclasses(module.ContextDecorator):
        _scope_patches(cls, edits)
    edits.wrap(base, "patch", _on_new_patch)


def _on_new_entry(wrapped: Any, entry: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    wrapped(*args, **kwargs)
    _adopt(entry)


def _on_assignment(wrapped: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    entry = config._config.get(args[0])
    if entry is None or entry.alias is not None:  # an alias comes back here under its real name
        return wrapped(*args, **kwargs)  # type: ignore[no-any-return]
    before = _override(entry)
    wrapped(*args, **kwargs)
    if _writing.journal is not None:
        _writing.journal.append((config, args[0], before))
    elif before is _UNSET:  # otherwise a patch of this thread is in force, and the value ends with it
        _publish(entry)
    return None


def _on_load(wrapped: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    unpatched = [entry for entry in config._config.values() if _override(entry) is _UNSET]
    wrapped(*args, **kwargs)
    for entry in unpatched:
        _publish(entry)


def _with_fresh_hash(wrapped: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _hashing:  # the cached hash may be one for all threads
        if "_hash_dirty_var" in vars(config):
            config._hash_dirty_var.set(True)
        else:
            config._is_dirty = True
        return wrapped(*args, **kwargs)


def _with_fresh_dict(wrapped: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    seen, now = _assignments_seen.get({}), _assignments[0]
    if seen.get(config.__name__) != now:
        _assignments_seen.set(seen | {config.__name__: now})
        config._get_dict_dirty_keys_var.set(None)
    return wrapped(*args, **kwargs)


@contextmanager
def _journalled() -> Iterator[_Journal]:
    outer, journal = _writing.journal, _Journal()
    try:
        _writing.journal = journal
        yield journal
    finally:
        _writing.journal = outer


def _roll_back(journal: _Journal) -> None:
    with _journalled():
        for config, name, before in reversed(journal):
            setattr(config, name, before)


def _on_new_patch(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    config_patch = wrapped(*args, **kwargs)
    _scope_patches(type(config_patch), Edits())  # the class goes when this one object does
    return config_patch


def _scope_patches(cls: type, edits: Edits) -> None:
    """Make `cls` end a patch by removing its overrides; torch would assign the values it read earlier."""
    if "__enter__" not in vars(cls) or hasattr(vars(cls)["__enter__"], "scoped"):
        return
    enter, leave = vars(cls)["__enter__"], vars(cls)["__exit__"]
    # Some releases keep the earlier values in one dict, though a decorator is entered by many threads.
    # The journal takes its place, so it is emptied at once.
    cells = dict(zip(enter.__code__.co_freevars, enter.__closure__ or (), strict=True))
    prior = cells["prior"].cell_contents if "prior" in cells else {}
    prior_lock = ForkSafeLock() if "prior" in cells else nullcontext()

    def open_blocks(self: Any) -> list[_Journal]:
        return vars(self).setdefault("_open", {}).setdefault(threading.get_ident(), [])  # type: ignore[no-any-return]

    def __enter__(self: Any) -> None:
        with prior_lock, _journalled() as journal:
            try:
                enter(self)
            except BaseException:
                _roll_back(journal)
                raise
            finally:
                prior.clear()
        open_blocks(self).append(journal)

    def __exit__(self: Any, *exception: Any) -> None:
        blocks = open_blocks(self)
        try:
            # A block entered before install() has no journal, and torch's assignments must reach all threads.
            with prior_lock, _journalled() if blocks else nullcontext():
                leave(self, *exception)
        finally:
            if blocks:
                _roll_back(blocks.pop())
            if not blocks:
                del self._open[threading.get_ident()]

    vars(__enter__)["scoped"] = True
    edits.replace(cls, "__enter__", __enter__)
    edits.replace(cls, "__exit__", __exit__)


def _as_patch(*options: str) -> Callable[..., Iterator[Any]]:
    """For helpers that save, assign and restore Dynamo's options by hand, outside the compile lock."""

    def patched(original: Callable[[], Iterator[Any]], /) -> Iterator[Any]:
        config: Any = torch._dynamo.config
        with _journalled() as journal:
            for option in options:
                setattr(config, option, getattr(config, option))
        try:
            yield from original()
        finally:
            _roll_back(journal)

    return patched


@patch.step("torch._higher_order_ops.utils")
def _scope_higher_order_ops(edits: Edits, utils: ModuleType) -> None:
    wrapper = _as_patch("allow_empty_graphs", "capture_scalar_outputs")
    wrap_in_place(edits, utils._set_compilation_env.__wrapped__, wrapper)


@patch.step("torch._dynamo.utils")
def _scope_cache_limit(edits: Edits, utils: ModuleType) -> None:
    wrapper = _as_patch("recompile_limit", "accumulated_recompile_limit")
    wrap_in_place(edits, utils.disable_cache_limit.__wrapped__, wrapper)
