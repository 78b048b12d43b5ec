"""torch has one generator for each device, and all threads seed it, save it and rewind it.

Here a generator can have several states, the streams. Before each draw the caller's stream is loaded into
torch's generator, so every number is one that stock torch would draw from that state.

- Seeding gives the caller a new stream. A hand-over offers it to the receiver: see `Generator.offer`.
- Restoring a state that the caller saved returns it to that stream, and rewinds it. If threads that overlap
  share the stream, nothing is rewound, and the caller repeats only its own draws.
- Setting any other state is seeding.
- A fork, which is `fork_rng` or a compile, draws from a copy.

Draws are intercepted only once one of these has happened in a process that has had a second thread.
"""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from . import context as contexts
from .context import Context, History, Message, Via, here, local, tick
from .slot import PerThread

_T = TypeVar("_T")
State = torch.Tensor | int
"""A generator's state, or a seed that was given before its device had started."""

MOST_JUMPS = 4096
"""How many of the other threads' interruptions a trail remembers. Each costs 5 KB on the CPU."""
_TRAILS_KEPT, _SAVES_KEPT = 3, 8
_DISTURBED = None, None, None


def _bytes_of(state: Any) -> bytes:
    with torch._C.DisableTorchFunction():
        return ctypes.string_at(state.data_ptr(), state.numel())


class Fork:
    """Saves generators' states and puts them back. Saving gives it a copy, and leaving drops that."""

    def __init__(self) -> None:
        self.context, self.is_leaving, self.is_over = here(), False, False
        self.origins: dict[Generator, Stream] = {}

    def end(self) -> None:
        self.is_over = True
        for generator in self.origins:
            generator.leave(self)


forking: PerThread[Fork | None] = PerThread(None)  # while torch's code saves or restores for that fork


class Stream:
    """Protected by its generator's lock."""

    def __init__(self, state: State, author: Context | None, fork: Fork | None) -> None:
        self.state, self.author, self.fork = state, author, fork
        self.seeder, self.seeded_at = author and author.job, tick() if author else 0
        self.drawn_at = self.chosen_at = 0
        self.is_contended = False
        """Whether threads that overlap have drawn from it."""
        self.jumps: dict[int, Any] | None = None
        """Those of the trail that it repeats."""
        self.replay: _Replay | None = None
        self.successor: Stream | None = None

    def copy(self, state: State, author: Context, fork: Fork | None) -> "Stream":
        """A stream that hand-overs treat as they treat this one."""
        copy = Stream(state, author, fork)
        copy.seeder, copy.seeded_at, copy.drawn_at = self.seeder, self.seeded_at, self.drawn_at
        copy.jumps = self.jumps
        return copy


class _Replay(NamedTuple):
    """What makes a stream the repeat of some draws from another."""

    stream: Stream
    drawn_at: int
    """The time of the last of those draws."""
    to_go: Iterator[int]


class _Trail:
    """The draws from one stream that a thread has made since it saved, with the work that it handed over."""

    def __init__(self, context: Context, stream: Stream) -> None:
        self.context, self.stream, self.began, self.draws = context, stream, tick(), 0
        self.jumps: dict[int, Any] = dict(stream.jumps or {})
        """Where a draw began, by the hash of the state in which the one before had ended, if they differ."""
        self.saves: deque[_Save] = deque(maxlen=_SAVES_KEPT)
        self.reach(stream)

    def reach(self, stream: Stream) -> None:
        self.end, self.drawn_at, self.at = stream.state, stream.drawn_at, tick()

    def is_interrupted(self, stream: Stream, history: History) -> bool:
        """Whether a thread that overlaps has drawn since this trail's last draw."""
        if stream.drawn_at == self.drawn_at:
            return False
        stream.is_contended |= history.overlapped_at > self.at
        return stream.is_contended

    def catch_up(self, stream: Stream, history: History) -> None:
        if self.is_interrupted(stream, history):
            self.jumps[hash(_bytes_of(self.end))] = stream.state
            if len(self.jumps) > MOST_JUMPS:
                del self.jumps[next(iter(self.jumps))]
        self.reach(stream)


class _Save(NamedTuple):
    value: bytes
    stream: Stream
    drawn_at: int
    trail: _Trail
    draws: int


# By the storage of the saved state, which stays the same when autograd saves and unpacks the tensor.
_saves: weakref.WeakKeyDictionary[torch.UntypedStorage, _Save] = weakref.WeakKeyDictionary()


def _storage(state: torch.Tensor) -> torch.UntypedStorage:
    with torch._C.DisableTorchFunction():
        return state.untyped_storage()


class Generator:
    """The streams of one of torch's default generators.

    Args:
        real: That generator. None until its device has started.
        lock: Held during a draw. torch's own lock does not reach from one call to the next.
        intercept: Sees to it that every draw from now on goes through `draw`.
    """

    def __init__(self, real: Any, lock: Any, intercept: Callable[[], object]) -> None:
        self.real, self.lock, self._intercept, self._history = real, lock, intercept, History()
        self._first = self._loaded = Stream(0, None, None)
        self._seed: int | None = None
        """That of the loaded stream, once its `state` is kept up to date by each draw."""
        self._undisturbed: tuple[Any, Any, Any] = _DISTURBED
        """The context that drew last, as it was then, if its next draw has nothing to load or record."""

    def draw(self, function: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _T:
        context, real, history = local.context or here(), self.real, self._history
        with self.lock:
            drawer, streams, inherited = self._undisturbed
            if not (
                drawer is context
                and streams is context.streams
                and inherited is context.inherited
                and real.initial_seed() == self._seed
            ):
                return self._draw_afresh(context, function, args, kwargs)
            try:
                return function(*args, **kwargs)
            finally:
                stream = self._loaded
                stream.drawn_at = history.last = context.known[history] = tick()
                stream.state = real.get_state()

    def _draw_afresh(self, context: Context, function: Callable[..., _T], args: Any, kwargs: Any) -> _T:
        history, stream = self._history, self._stream_of(context)
        if stream is not self._loaded or self.real.initial_seed() != self._seed:
            stream = self._load(context)
            self._seed = self.real.initial_seed()
        if stream.jumps:
            self._jump(stream, stream.jumps)
        if context.known.get(history, 0) < stream.drawn_at:
            stream.is_contended = True
        history.note(context)
        trails = self._trails(context, stream)
        for trail in trails:
            trail.catch_up(stream, history)
        is_plain = not (trails or stream.jumps or stream.replay)
        self._undisturbed = (context, context.streams, context.inherited) if is_plain else _DISTURBED
        try:
            return function(*args, **kwargs)
        finally:
            stream.drawn_at = history.last
            stream.state = self.real.get_state()
            for trail in trails:
                trail.draws += 1
                trail.reach(stream)
            if stream.replay and not next(stream.replay.to_go, 0):
                self._end_replay(stream, stream.replay)

    def read(self, look: Callable[[Any], _T]) -> _T:
        """Call `look` on torch's generator, with the caller's stream in it."""
        with self.lock:
            self._load(here())
            return look(self.real)

    def show(self) -> None:
        """Leave the caller's stream in torch's generator, if draws may have put another there."""
        if self._seed is not None or self._stream_of(here()) is not self._loaded:
            self.read(id)

    def seed(self, change: Callable[[Any], _T]) -> _T:
        """Call `change` on torch's generator, and give the caller the outcome as a new stream."""
        context = self._prepare()
        with self.lock:
            before = self._load(context)
            result = change(self.real)
            self._choose(context, Stream(self.real.get_state(), context, self._open_fork(before)))
            return result

    def seed_later(self, state: State) -> None:
        """The same before the device has started."""
        context = self._prepare()
        with self.lock:
            context.streams = self._streams_of(context) | {self: Stream(state, context, None)}
            self._history.note(context)

    def save(self) -> torch.Tensor:
        context = self._prepare()
        with self.lock:
            stream = self._load(context)
            state: torch.Tensor = self.real.get_state()
            if (fork := forking.get()) is not None and self not in fork.origins:
                fork.origins[self] = stream
                self._choose(context, stream.copy(stream.state, context, fork))
                return state
            trails: tuple[_Trail, ...] = context.own.get(self, ())
            # The work that was handed over before now adds to the earlier trail, and must not add to this.
            if (
                not trails
                or self._resolve(trails[-1].stream) is not stream
                or trails[-1].began < context.sent_at
            ):
                trails = context.own[self] = (*trails[1 - _TRAILS_KEPT :], _Trail(context, stream))
                context.inherited = context.inherited | {self: trails}
            trail = trails[-1]
            trail.catch_up(stream, self._history)
            _saves[_storage(state)] = save = _Save(
                _bytes_of(state), stream, stream.drawn_at, trail, trail.draws
            )
            trail.saves.append(save)
            return state

    def restore(self, state: torch.Tensor) -> None:
        if (fork := forking.get()) is not None and fork.is_leaving and self in fork.origins:
            return
        context = self._prepare()
        with self.lock:
            fork = self._open_fork(self._load(context))
            self.real.set_state(state)
            given, state = state, self.real.get_state()
            save = self._find_save(context, given, _bytes_of(state))
            if save and save.trail.context is context and save.stream.fork is fork:
                self._history.note(context)
                stream = self._rewound(context, save, state)
            else:
                stream = Stream(state, context, fork)
                stream.jumps = save.trail.jumps if save else None
            self._choose(context, stream)

    def leave(self, fork: Fork) -> None:
        """Whoever else is on the fork's streams finds its way back in `_resolve`."""
        context = self._prepare()
        with self.lock:
            stream = self._load(context)
            if context is fork.context:
                stream = fork.origins[self]
                if (
                    stream.fork and stream.fork.is_over
                ):  # The blocks did not nest. As on stock, the last wins.
                    stream = Stream(stream.state, context, self._open_fork(stream))
            self._choose(context, self._resolve(stream))

    def offer(self, context: Context, message: Message, via: Via) -> None:
        """Let the receiver of a hand-over go on from the sender's stream, if that is the newer one."""
        mine = self._stream_of(context)
        theirs = self._resolve(message.streams.get(self) or self._first, context)
        has_seeded = mine.seeder is context.job
        if theirs is mine or (
            # A loader that has seeded stays apart from the trainer that has.
            via is Via.ITEM and has_seeded and theirs.seeder is not context.job and theirs.drawn_at
        ):
            return
        known = context.known.get(self._history, 0)
        if (
            self._history.overlapped_at <= known < message.known.get(self._history, 0)  # They take turns.
            or theirs.seeded_at > max(mine.seeded_at, mine.chosen_at, mine.drawn_at)
            or (via is not Via.RESULT and not has_seeded and self._is_stale(mine, context, message, via))
        ):
            context.streams = self._streams_of(context) | {self: theirs}

    def _is_stale(self, mine: Stream, context: Context, message: Message, via: Via) -> bool:
        """For a receiver that has not seeded. How soon a pool's thread got to the job before is no matter."""
        if via is Via.JOB and (earlier := context.earlier_job):
            if earlier.streams.get(self) is not message.streams.get(self):
                return mine.seeded_at < message.sent_at or mine.seeded_at > earlier.sent_at
            if earlier.sender == message.sender:  # Its jobs on one thread go on from each other.
                return mine.seeded_at < message.known.get(self._history, 0)
        return mine.seeded_at < message.sent_at

    def _prepare(self) -> Context:
        if contexts.is_threaded():
            self._intercept()
        return here()

    @staticmethod
    def _streams_of(context: Context) -> dict[Any, Stream]:
        return (contexts.main.streams or {}) if context.streams is None else context.streams

    def _stream_of(self, context: Context) -> Stream:
        stream = (context.streams or self._streams_of(context)).get(self) or self._first
        return self._resolve(stream, context) if stream.fork or stream.successor else stream

    def _resolve(self, stream: Stream, context: Context | None = None) -> Stream:
        """Where to go on once a replay or a fork is over. Another thread's seeding outlasts the fork."""
        while True:
            fork = stream.fork
            if stream.successor:
                stream = stream.successor
            elif fork and fork.is_over and fork.context in (stream.author, context):
                stream = fork.origins[self]
            else:
                return stream

    def _open_fork(self, stream: Stream) -> Fork | None:
        fork = stream.fork
        while fork and fork.is_over:
            fork = fork.origins[self].fork
        return fork

    def _choose(self, context: Context, stream: Stream) -> None:
        """Make `stream` the caller's. The loaded stream's state must have been stored."""
        context.streams = self._streams_of(context) | {self: stream}
        stream.chosen_at = self._history.note(context)
        self._put(stream)

    def _put(self, stream: Stream) -> None:
        if isinstance(stream.state, int):
            stream.state = self.real.manual_seed(stream.state).get_state()
        self.real.set_state(stream.state)
        self._loaded = stream
        if self._seed is not None:
            self._seed = self.real.initial_seed()

    def _load(self, context: Context) -> Stream:
        """Store the loaded stream's state, and load the caller's."""
        state, stream, self._undisturbed = self.real.get_state(), self._stream_of(context), _DISTURBED
        if self._seed is not None and self._is_seeded_directly(state, stream):
            seeded = Stream(state, context, self._open_fork(stream))
            seeded.seeder = stream.seeder or seeded.seeder  # The caller may only be doing a job for that one.
            self._choose(context, seeded)
        else:
            self._loaded.state = state
            if stream is not self._loaded:
                self._put(stream)
        return self._loaded

    def _is_seeded_directly(self, state: torch.Tensor, wanted: Stream) -> bool:
        """Whether the program has called a method of torch's generator, which nothing can intercept.

        Any other change is a draw by an extension, and so belongs to the loaded stream.
        """
        if (seed := self.real.initial_seed()) != self._seed:
            return True
        if wanted is self._loaded or (value := _bytes_of(state)) == _bytes_of(self._loaded.state):
            return False
        return value == _bytes_of(torch.Generator(self.real.device).manual_seed(seed).get_state())

    def _trails(self, context: Context, stream: Stream) -> list[_Trail]:
        inherited = [trail for trail in context.inherited.get(self, ()) if trail.context is not context]
        return [t for t in (*context.own.get(self, ()), *inherited) if self._resolve(t.stream) is stream]

    def _find_save(self, context: Context, state: torch.Tensor, value: bytes) -> _Save | None:
        """By identity, since threads that share a stream save equal states. Failing that, by value."""
        own = [save for trail in context.own.get(self, ()) for save in trail.saves]
        return next(
            (s for s in (_saves.get(_storage(state)), *reversed(own)) if s and s.value == value), None
        )

    def _rewound(self, context: Context, save: _Save, state: torch.Tensor) -> Stream:
        stream, trail = self._resolve(save.stream), save.trail
        if not (trail.is_interrupted(stream, self._history) or stream.is_contended):
            stream.state, stream.drawn_at = state, save.drawn_at
            for each in self._trails(context, stream):
                each.reach(stream)
        elif draws := trail.draws - save.draws:
            replay = stream.copy(state, context, stream.fork)
            replay.jumps, replay.is_contended = trail.jumps, True
            replay.replay = _Replay(stream, trail.drawn_at, reversed(range(draws)))
            return replay
        return stream

    def _jump(self, stream: Stream, jumps: dict[int, Any]) -> None:
        for _ in range(len(jumps)):  # A save between two draws makes two jumps of one.
            if (state := jumps.get(hash(_bytes_of(stream.state)))) is None:
                break
            stream.state = state
            self._put(stream)

    def _end_replay(self, stream: Stream, replay: _Replay) -> None:
        if replay.stream.drawn_at == replay.drawn_at:  # Nobody has drawn since, so it goes on as on stock.
            replay.stream.state = stream.state
        stream.successor, stream.replay = replay.stream, None
