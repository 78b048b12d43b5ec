"""Triton's autotuner is one object per kernel, and keeps the current call's arguments on itself.

A launch that ends clears them under a thread that is tuning ("'NoneType' object is not a mapping"), and
`restore_value` copies one thread's saved data into another's buffer. Here that state belongs to the call,
and a call that misses the tuner's cache takes the tuner's lock and looks again. A hit takes no lock.
"""

import threading
from collections.abc import Iterator, MutableMapping
from types import ModuleType
from typing import Any

from ..._core.locks import lock_of
from ..._editing.edits import Edits, subclasses
from ..._editing.rewrite import uses
from ..._patch import Patch, Unrecognised
from ..groundwork import OUR_FRAMES

patch = Patch(
    "triton_autotuner",
    "Triton's autotuner keeps each call's state apart and tunes a key once",
    uses=OUR_FRAMES,
)


class _Call(MutableMapping[Any, Any]):
    """One call of a tuner. It also stands in for the tuner's cache, so as to notice a miss."""

    def __init__(self, tuner: Any) -> None:
        self.tuner = tuner
        self.state: dict[str, Any] = {}
        self.lock: Any | None = None  # set once it is held
        self._cache: dict[Any, Any] = vars(tuner)["cache"]

    def __contains__(self, key: object) -> bool:
        if key not in self._cache and self.lock is None:
            lock = lock_of(self.tuner)
            lock.acquire()
            self.lock = lock
        return key in self._cache

    def __getitem__(self, key: Any) -> Any:
        return self._cache[key]

    def __setitem__(self, key: Any, config: Any) -> None:
        self._cache[key] = config

    def __delitem__(self, key: Any) -> None:
        del self._cache[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._cache)

    def __len__(self) -> int:
        return len(self._cache)


class _Current(threading.local):
    call: _Call | None = None


_current = _Current()


@patch.step("triton.runtime.autotuner: Autotuner.run Autotuner.warmup")
def _calls(edits: Edits, autotuner: ModuleType) -> None:
    base = autotuner.Autotuner
    if not (uses(base.run, "nargs") and uses(base.run, "cache")):
        raise Unrecognised("Autotuner.run does not use self.nargs and self.cache")

    def wrap_entries(cls: type) -> None:
        for name in {"run", "warmup"} & vars(cls).keys():
            edits.wrap(cls, name, _as_call)

    def on_subclass(cls: Any, /, **kwargs: Any) -> None:
        super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        wrap_entries(cls)

    # Properties on the class take precedence over what existing tuners hold in their dicts.
    for name in ("nargs", "restore_copies"):
        edits.add(base, name, _per_call(name))
    edits.add(base, "cache", property(_get_cache, lambda tuner, cache: vars(tuner).update(cache=cache)))
    edits.add(base, "__init_subclass__", classmethod(on_subclass))
    for cls in (base, *subclasses(base)):
        wrap_entries(cls)


def _as_call(wrapped: Any, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer = _current.call
    if outer is not None and outer.tuner is tuner:  # a subclass calling up
        return wrapped(*args, **kwargs)
    call = _Call(tuner)
    try:
        _current.call = call
        return wrapped(*args, **kwargs)
    finally:
        _current.call = outer
        if call.lock is not None:
            call.lock.release()


def _get_cache(tuner: Any) -> Any:
    call = _current.call
    return call if call is not None and call.tuner is tuner else _stored(tuner, "cache")


def _stored(tuner: Any, name: str) -> Any:
    try:
        return vars(tuner)[name]
    except KeyError:
        raise AttributeError(name) from None


def _per_call(name: str) -> property:
    def get(tuner: Any) -> Any:
        call = _current.call
        if call is not None and call.tuner is tuner and name in call.state:
            return call.state[name]
        return _stored(tuner, name)

    def set_(tuner: Any, value: Any) -> None:
        call = _current.call
        (call.state if call is not None and call.tuner is tuner else vars(tuner))[name] = value

    return property(get, set_)
