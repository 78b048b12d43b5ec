"""What several adapters use."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._core.locks import lock_of
from .._core.turns import Turns
from .._editing.edits import Edits, subclasses
from .._editing.rewrite import wrap_in_place

_turns: weakref.WeakKeyDictionary[Any, Turns] = weakref.WeakKeyDictionary()


def turns_of(owner: object) -> Turns:
    return _turns.get(owner) or _turns.setdefault(owner, Turns())


def for_each_subclass(edits: Edits, base: Any, mend: Callable[[Any], None]) -> None:
    """Call `mend` on the classes that derive from `base`, now or later."""
    own = vars(base).get("__init_subclass__")

    def __init_subclass__(cls: Any, /, **options: Any) -> None:
        (own.__get__(None, cls) if own else super(base, cls).__init_subclass__)(**options)
        mend(cls)

    edits.add(base, "__init_subclass__", classmethod(__init_subclass__))
    for cls in subclasses(base):
        mend(cls)


def wrap_method(edits: Edits, cls: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Make eager calls of a method, which may be inherited, go to `wrapper(original, self, ...)`."""
    original = getattr(cls, name)

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(self, *args, **kwargs)
        return wrapper(original, self, *args, **kwargs)

    edits.replace(cls, name, method)


# By the id of each hook: its lock, and the threads that are in its layer, with the device of their inputs.
_callers: dict[int, tuple[Any, dict[threading.Thread, Any]]] = {}


class _Caller(threading.local):
    def __init__(self) -> None:
        self.thread = threading.current_thread()


_caller = _Caller()


def last_caller_restores(edits: Edits, hook_class: Any, *, only_casts: bool) -> None:
    """For a hook that loads or casts a layer's weights before each forward, and undoes that after it.

    It now undoes it only once no other thread is in the layer. A lock would make forwards wait for each
    other, and stay held after an exception, which skips `post_forward`.
    """

    def first_use(hook: Any) -> Any:  # Layers with tied weights also share a table of those that are loaded.
        is_tied = getattr(hook, "tied_params_map", None) or getattr(hook, "tied_params_names", None)
        weakref.finalize(hook, _callers.pop, id(hook), None).atexit = False
        return _callers.setdefault(id(hook), (lock_of(hook_class if is_tied else hook), {}))

    def before(original: Callable[..., Any], hook: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (only_casts or hook.offload or hook.io_same_device) or is_dynamo_compiling():
            return original(hook, *args, **kwargs)
        lock, callers = _callers.get(id(hook)) or first_use(hook)
        with lock:
            result = original(hook, *args, **kwargs)
            callers[_caller.thread] = None if only_casts else hook.input_device
        return result

    def after(original: Callable[..., Any], /, self: Any, module: Any, output: Any) -> Any:
        if not (only_casts or self.offload or self.io_same_device) or is_dynamo_compiling():
            return original(self, module, output)
        lock, callers = _callers.get(id(self)) or first_use(self)
        with lock:
            if (device := callers.pop(_caller.thread, None)) is not None:
                self.input_device = device
            if not callers or not any(thread.is_alive() for thread in callers):
                callers.clear()
                return original(self, module, output)
            if only_casts:
                return output
            self = copy.copy(self)
        self.offload = False  # It still sends the output to the inputs' device.
        return original(self, module, output)

    wrap_in_place(edits, hook_class.pre_forward, before)
    wrap_in_place(edits, hook_class.post_forward, after)
