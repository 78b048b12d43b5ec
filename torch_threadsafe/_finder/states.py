"""The objects that are watched, the latest accesses to them, and the report when two conflict."""

import collections
import enum
import functools
import textwrap
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from .._core.locks import new_lock
from .._replicas.copying import attributes, is_shared, storage_of, weights_of
from .lines import ANY
from .ordering import Thread, is_past

Place = tuple[str, int, str]
CONTAINERS = (list, dict, set, collections.deque)
_THREADS_KEPT = 8  # for each piece of state, the latest that accessed it


class Cure(enum.Enum):
    OWN = """Give each thread a replica, which has its own attributes and hooks and the same weights:
    pool = torch_threadsafe.Replicas(obj)
    with pool.borrow() as obj: ..."""
    WEIGHTS = """Change weights only while nobody uses them:
    pool = torch_threadsafe.Replicas(model)
    with pool.borrow() as model: ...       # to call or save it
    with pool.exclusive() as model: ...    # to change it
Or give the other thread a copy, made beforehand: copy.deepcopy(model.state_dict())"""
    SETTING = """torch keeps this for the whole process. Give the thread a block with a value of its own:
    with torch_threadsafe.scoped(matmul_precision=...): ...    # or default_dtype=, cudnn=, mkldnn=
Set whatever scoped() does not take once, before the threads start."""
    STREAM = """The seeded thread's numbers depend on timing. Draw them from a generator of their own:
    generator = torch.Generator().manual_seed(seed)"""


class Access(NamedTuple):
    thread: Thread
    time: int
    places: tuple[Place, ...]
    """The innermost line, and then the program's own lines that led there."""


class _State:
    def __init__(self) -> None:
        self.reads: dict[Thread, Access] = {}
        self.writes: dict[Thread, Access] = {}
        self.clash: tuple[Access, Access] | None = None
        """Two writes that conflict. As with a value kept for plots, that is harmless until one reads."""


class Watched:
    def __init__(self, name: str, owner: str, cure: Cure, maker: Thread | None = None) -> None:
        self.name, self.owner, self.cure = name, owner, cure
        self.maker = maker
        """The thread that built it, as long as no other has touched it. It may publish it in any way."""
        self.states: dict[Any, _State] = collections.defaultdict(_State)
        self.children: dict[Any, Watched] = {}
        self.target: Any = None
        """A weak reference, or the container itself, which has none. Its parent then keeps this alive."""

    def path_to(self, key: Any) -> str:
        if key is ANY:
            return self.name
        return f"{self.name}[{key!r}]" if isinstance(self.target, CONTAINERS) else f"{self.name}.{key}"


class Watcher:
    def __init__(self, report: Callable[[str], object]) -> None:
        self._report, self._lock = report, new_lock()
        self._objects: dict[int, Watched] = {}
        self._containers: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()
        self._reported: set[object] = set()
        self.reports: list[str] = []
        self.packages: set[str] = set()
        """Those of the watched objects' classes."""

    def find(self, value: Any) -> Watched | None:
        return (self._containers if issubclass(type(value), CONTAINERS) else self._objects).get(id(value))

    def add(self, value: Any, watched: Watched) -> Watched | None:
        """Watch `value`, if it can be. Returns what stands for it, which another thread may have added."""
        key = id(value)
        with self._lock:
            if issubclass(type(value), CONTAINERS):
                watched.target = value
                return self._containers.setdefault(key, watched)
            if not type(value).__weakrefoffset__:
                return None
            watched.target = weakref.ref(value, functools.partial(self._objects.pop, key))
            return self._objects.setdefault(key, watched)

    def root(self, value: Any, name: str, maker: Thread | None) -> Watched | None:
        """Watch what the program has named, if it is a module or holds one."""
        if (watched := self.find(value)) or is_shared(kind := type(value)):
            return watched
        if _is_code(value) or issubclass(kind, CONTAINERS):
            return None
        if not any(map(_is_or_lists_modules, (value, *attributes(value).values()))):
            return None
        return self._part(value, Watched(kind.__name__ if name == "self" else name, "", Cure.OWN, maker))

    def child(self, parent: Watched, key: Any, value: Any) -> Watched | None:
        """Watch what a watched object leads to."""
        if (watched := self.find(value)) is None and not is_shared(type(value)) and not _is_code(value):
            watched = self._part(value, Watched(parent.path_to(key), parent.owner, Cure.OWN, parent.maker))
        if watched is not None and watched.target is value:
            parent.children[key] = watched
        return watched

    def _part(self, value: Any, new: Watched) -> Watched | None:
        if (watched := self.add(value, new)) is not new:
            return watched
        if isinstance(value, torch.Tensor):
            self.memory(value, new, Cure.WEIGHTS if isinstance(value, torch.nn.Parameter) else Cure.OWN)
        elif not isinstance(value, CONTAINERS):
            new.owner = type(value).__name__
            self.packages.add(type(value).__module__.partition(".")[0])
        if isinstance(value, torch.nn.Module) and "_modules" in (state := vars(value)):
            for key, each in (state["_modules"] | state["_parameters"] | state["_buffers"]).items():
                if (part := self.child(new, key, each)) and any(each is w for w in weights_of(value)):
                    self.memory(each, part, Cure.WEIGHTS).cure = Cure.WEIGHTS
        return new

    def memory(self, tensor: torch.Tensor, like: Watched, cure: Cure) -> Watched:
        """Watch a tensor's storage, which its views and its replicas share."""
        storage = storage_of(tensor)
        return (
            self.find(storage) or self.add(storage, Watched(like.name, like.owner, cure, like.maker)) or like
        )

    def note(self, watched: Watched, key: Any, access: Access, is_write: bool) -> None:
        """With `ANY` as the key, the access is to all of the object."""
        if watched.maker is access.thread:
            return
        with self._lock:
            watched.maker, states, thread = None, watched.states, access.thread
            own = states[key]
            for other_key in list(states) if key is ANY else [key, ANY] if ANY in states else [key]:
                state, where = states[other_key], other_key if key is ANY else key
                for other in (state.reads if is_write else state.writes).values():
                    if other.thread is not thread and not is_past(other.thread, other.time):
                        self._race(watched, where, *((access, other) if is_write else (other, access)))
            if is_write and key is not ANY:
                clashes = [(access, w) for w in own.writes.values() if not is_past(w.thread, w.time)]
                own.clash = clashes[-1] if clashes else None
            elif own.clash and thread in (own.clash[0].thread, own.clash[1].thread):
                self._race(watched, key, *own.clash, verb="changes")
            latest = own.writes if is_write else own.reads
            latest.pop(thread, None)
            latest[thread] = access
            if len(latest) > _THREADS_KEPT:
                del latest[next(iter(latest))]

    def _race(self, watched: Watched, key: Any, write: Access, other: Access, verb: str = "uses") -> None:
        """Each line that writes is reported once, and so is each attribute of a class."""
        path = watched.path_to(key).removeprefix(".")
        marks = {write.places[0], (watched.owner, path.partition("[")[0].rpartition(".")[2])}
        is_new = self._reported.isdisjoint(marks)
        self._reported |= marks
        if is_new:
            first = "draws from" if watched.cure is Cure.STREAM else "changes"
            self.reports.append(
                f"race on {path}{f' (class {watched.owner})' if watched.owner else ''}\n"
                f"  Thread {write.thread.name!r} {first} it:\n{_lines(write)}"
                f"  Thread {other.thread.name!r} {verb} it, with no lock or hand-over between them:\n"
                f"{_lines(other)}{textwrap.indent(f'Cure: {watched.cure.value}', '  ')}\n"
            )
            self._report(self.reports[-1])


def _is_or_lists_modules(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        with suppress(RuntimeError):  # Another thread is changing it.
            value = next(iter(value.values() if type(value) is dict else value), None)
    return issubclass(type(value), torch.nn.Module)


def _is_code(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "functools") and not isinstance(value, CONTAINERS)


def _lines(access: Access) -> str:
    frames = [traceback.FrameSummary(*place) for place in reversed(access.places)]
    return textwrap.indent("".join(traceback.format_list(frames)), "  ")
