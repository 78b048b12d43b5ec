"""NumPy and Python's `random` each have one global generator, which `seed_everything` seeds with torch's.

Trials that run side by side then draw each other's numbers. Here these get streams as torch's have, from the
moment that a thread other than the main one seeds them. Until then nothing but `seed` is wrapped.

The generator objects stay the same, since libraries hold on to them. Each draw loads the caller's stream.
"""

import _random
import copy
import functools
import os
import random
import threading
from collections.abc import Callable
from types import MethodType, ModuleType, SimpleNamespace
from typing import Any

import wrapt

from ..._core import context
from ..._core.attributes import own_setattr
from ..._core.context import here, local
from ..._core.locks import is_held
from ..._core.stream import Generator
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from .seeding import patch

_Call = Callable[..., Any]
_GLOBAL: Any = random._inst  # type: ignore[attr-defined]
_in_use: list["_Streams"] = []


class _Streams(Generator):
    """Only seeding makes a stream. Setting a state changes the caller's."""

    def __init__(self, get_state: _Call, set_state: _Call, lock: Any) -> None:
        super().__init__(SimpleNamespace(get_state=get_state, set_state=set_state), lock, int)
        self._is_busy = False
        _in_use.append(self)

    def prepare(self) -> None:
        """Call this under the lock, before any use of the generator."""
        if not self._is_busy:
            caller = local.context or here()
            if self._stream_of(caller) is not self._loaded:
                self._once(self._load, caller)
            self._loaded.drawn_at = self._history.note(caller)

    def call(self, function: _Call, /, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            self.prepare()
            return function(*args, **kwargs)

    def reseed(self, function: _Call, /, *args: Any, **kwargs: Any) -> Any:
        with self.lock:
            return self._once(self.seed, lambda _: function(*args, **kwargs))

    def _once(self, function: _Call, argument: Any) -> Any:
        """Reading and setting the real state come back to `prepare`."""
        try:
            self._is_busy = True
            return function(argument)
        finally:
            self._is_busy = False

    def end(self) -> None:
        self.call(_in_use.remove, self)


_held_for_fork = threading.local()


def _before_fork() -> None:
    """The child goes on from the forking thread's streams, and finds no lock held."""
    _held_for_fork.locks = held = []
    for streams in _in_use.copy():
        streams.lock.acquire()
        held.append(streams.lock)
        streams.prepare()


def _after_fork() -> None:
    for lock in vars(_held_for_fork).pop("locks", ()):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def _is_another_thread() -> bool:
    return context.is_threaded() and threading.current_thread() is not threading.main_thread()


class _Python:
    """Its generator is an instance of a Python class, whose methods all draw through two in C."""

    streams: _Streams | None = None
    lock = threading.RLock()

    @classmethod
    def start(cls, edits: Edits) -> _Streams:
        with context.lock:
            if cls.streams is None:
                edits.replace(cls, "streams", streams := _Streams(cls._get_state, cls._set_state, cls.lock))
                edits.on_undo(streams.end)
                for name, method in _STAND_INS.items():
                    edits.add(_GLOBAL, name, method)
                    edits.on_undo(functools.partial(own_setattr, random, name, _IN_C[name]))
                    own_setattr(random, name, method)
                for function in (random.Random.gauss, random.Random.getstate, random.Random.setstate):
                    wrap_in_place(edits, function, cls._with_callers_state)
            return cls.streams  # type: ignore[return-value]

    @classmethod
    def _with_callers_state(cls, original: _Call, /, self: Any, **arguments: Any) -> Any:
        if self is _GLOBAL and cls.streams:
            return cls.streams.call(original, self, **arguments)
        return original(self, **arguments)

    @staticmethod
    def _get_state() -> Any:
        return _random.Random.getstate(_GLOBAL), _GLOBAL.gauss_next

    @staticmethod
    def _set_state(state: Any) -> None:
        _random.Random.setstate(_GLOBAL, state[0])
        _GLOBAL.gauss_next = state[1]


def _stand_in(name: str) -> _Call:
    @functools.wraps(method := getattr(_random.Random, name))
    def draw(*args: Any) -> Any:
        with _Python.lock:
            if (streams := _Python.streams) is not None:
                streams.prepare()
            return method(*args)

    return MethodType(draw, _GLOBAL)


_IN_C = {name: getattr(_GLOBAL, name) for name in ("random", "getrandbits")}
_STAND_INS = {name: _stand_in(name) for name in _IN_C}


@patch.step("random: Random.seed Random.gauss Random.getstate Random.setstate _inst")
def _python_streams(edits: Edits) -> None:
    def seed(original: _Call, /, self: Any, a: Any, **rest: Any) -> Any:
        # A forked child seeds with None, before its locks have been freed.
        if self is _GLOBAL and (_Python.streams or (a is not None and _is_another_thread())):
            return (_Python.streams or _Python.start(started)).reseed(original, self, a, **rest)
        return original(self, a, **rest)

    started = Edits()
    wrap_in_place(edits, random.Random.seed, seed)
    edits.on_undo(started.undo)


@patch.step(
    "torch._dynamo.variables.user_defined: UserDefinedObjectVariable._supported_random_functions",
    "torch._dynamo.variables.misc: RandomVariable.is_supported_random_obj",
)
def _python_streams_in_graphs(edits: Edits, user_defined: ModuleType, misc: ModuleType) -> None:
    """Dynamo knows `random.random` by its identity, and refuses a generator that has another."""

    def supported(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return wrapped() | {_IN_C["random"], _STAND_INS["random"]}

    def is_supported(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] is _GLOBAL or wrapped(*args, **kwargs)

    edits.wrap(user_defined.UserDefinedObjectVariable, "_supported_random_functions", supported)
    edits.wrap(misc.RandomVariable, "is_supported_random_obj", is_supported)


class _Watched(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """NumPy's bit generator, with another lock. `RandomState` takes that round each draw."""

    _self_lock: Any
    _self_streams: _Streams

    @property
    def lock(self) -> Any:
        return self._self_lock

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


@patch.step("numpy.random: seed get_state set_state get_bit_generator set_bit_generator mtrand._rand")
def _numpy_streams(edits: Edits, numpy: ModuleType) -> None:
    state = numpy.mtrand._rand
    get_state = functools.partial(state.get_state, legacy=False)

    def use(bits: Any) -> None:
        with bits.lock:
            saved = get_state()  # It has half a pair of normal numbers, which the next line drops.
            numpy.set_bit_generator(bits)
            state.set_state(saved)

    def start(bits: Any) -> _Streams:
        lock = bits.lock if hasattr(bits.lock, "_is_owned") else threading.RLock()
        streams, watched = _Streams(get_state, state.set_state, lock), _Watched(bits)

        class Loading:
            __exit__, acquire, release = lock.__exit__, lock.acquire, lock.release

            def __enter__(self) -> None:
                try:
                    lock.acquire()
                    streams.prepare()
                except BaseException:
                    if is_held(lock):
                        lock.release()
                    raise

        watched._self_lock, watched._self_streams = Loading(), streams
        use(watched)
        return streams

    def current() -> _Streams | None:
        """The program may have put in a bit generator of its own, which stays shared."""
        return bits._self_streams if type(bits := numpy.get_bit_generator()) is _Watched else None

    def stop() -> None:
        if (streams := current()) is not None:
            streams.end()
            use(numpy.get_bit_generator().__wrapped__)

    def seed(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (current() or (_is_another_thread() and type(numpy.get_bit_generator()) is numpy.MT19937)):
            return wrapped(*args, **kwargs)
        with context.lock:
            streams = current() or start(numpy.get_bit_generator())
        return streams.reseed(wrapped, *args, **kwargs)

    def with_callers_state(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return streams.call(wrapped, *args, **kwargs) if (streams := current()) else wrapped(*args, **kwargs)

    edits.on_undo(stop)
    edits.wrap(numpy, "seed", seed)
    for name in ("get_state", "set_state"):
        edits.wrap(numpy, name, with_callers_state)
