"""torch has one generator for each device, and all threads seed it, save it and rewind it.

A seeded thread's numbers go to other threads. `fork_rng`, a checkpoint or a compile puts back an old state,
so that other threads draw the same numbers again, and a checkpoint recomputes with another dropout mask.

Here the state of a generator is a `Stream`, and a device can have several. Before each draw, the caller's is
loaded into torch's generator. So every number is one that stock torch would draw from that state.

- Work draws from the stream of whoever handed it out, until it seeds. Then it has a stream of its own.
- When it ends, the stream that it left takes over that state, unless it has been used meanwhile. So threads
  that run one after another draw what they do on stock.
- A block that saves the state and puts it back is a `Fork`: it draws from a copy.
- A checkpoint keeps a `Trail` of where its draws began, in case other threads drew in between.

While there is one stream, nothing is intercepted.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._patch import Patch
from ..._primitives import work
from ..._primitives.forks import after_fork
from ..._primitives.scope import Block, Scoped
from ..._primitives.threads import is_only_thread
from ..cuda_graphs.capture import replays
from ..groundwork import SCOPES
from ..groundwork.draws import CPU, generator, kernels, on_cuda, turns

patch = Patch(
    "random_streams",
    "threads do not reseed or rewind each other's random numbers",
    uses=(*SCOPES, replays),
)


class Stream:
    """All but `device` and `number` is protected by the lock on the device's draws."""

    def __init__(self, device: int, number: int) -> None:
        self.device = device
        self.number = number
        """That of the work or the fork that it belongs to."""
        self.state: torch.Tensor | int = 0
        """While it is not loaded: a generator's state, or a seed that was given before CUDA had started."""
        self.uses = self.changes = 0
        """Counts draws and seedings; and those together with every other change of the state."""
        self.left: tuple[Stream, int] | None = None
        """For a seeded stream: the one that its work drew from before, and that one's `uses` then."""
        self.jumps: dict[int, torch.Tensor] = {}
        """For a replay: the state to go on from, by the value of `uses` at which to do so."""
        self.is_open = True

    def is_loaded(self) -> bool:
        return has_started(self.device) and (_loaded.get(self.device) or shared(self.device)) is self

    def load(self) -> None:
        loaded = _loaded.get(self.device) or shared(self.device)
        # A capture records no seed or offset. Each replay takes them from the stream of its own caller.
        if loaded is not self and not (self.device != CPU and torch.cuda.is_current_stream_capturing()):
            real = generator(self.device)
            loaded.state = real.get_state()
            _give(real, self.state)
            _loaded[self.device] = self

    def read(self) -> Any:
        return generator(self.device).get_state() if self.is_loaded() else self.state

    def note_use(self) -> None:
        self.uses += 1
        self.changes += 1

    def close(self, successor: "Stream") -> None:
        if _loaded.get(self.device) is self:
            (successor if successor.is_open else shared(self.device)).load()
        self.is_open = False
        kernels.holders.discard(self)


def _give(real: torch.Generator, state: torch.Tensor | int) -> None:
    real.manual_seed(state) if isinstance(state, int) else real.set_state(state)


def has_started(device: int) -> bool:
    return device == CPU or bool(torch.cuda.is_initialized())


_shared: dict[int, Stream] = {}
_loaded: dict[int, Stream] = {}  # where a device has no entry, its shared stream is loaded


def shared(device: int) -> Stream:
    """The main thread's stream."""
    return _shared.get(device) or _shared.setdefault(device, Stream(device, work.MAIN.number))


def current(device: int) -> Stream:
    """The caller's stream: that of the nearest fork or seeded work, whichever began later."""
    stream = next((fork.streams[device] for fork in _forks.get() if device in fork.streams), None)
    for each in work.this_work().lineage():
        if (seeded := each.values.get((Stream, device))) and (
            stream is None or seeded.number > stream.number
        ):
            return seeded  # type: ignore[no-any-return]
    return stream or shared(device)


def before_draw(device: int) -> None:
    stream = current(device)
    stream.load()
    if stream.jumps and (state := stream.jumps.pop(stream.uses, None)) is not None:
        generator(device).set_state(state)
        stream.changes += 1
    for trails in _trails.get():
        if device in trails:
            trails[device].before_draw(stream)
    stream.note_use()


@contextmanager
def seeding(device: int) -> Iterator[Stream]:
    """Yield the stream that the caller may overwrite, under the lock, and loaded if it can be."""
    caller = work.this_work()
    own = Stream(device, caller.number)
    if current(device).number < caller.number:
        kernels.hold(own)
    with turns(device).lock:
        stream = current(device)
        if stream.number < caller.number:
            own.state, own.left = stream.read(), (stream, stream.uses)
            stream = caller.values[Stream, device] = own
            caller.on_end.append(functools.partial(_hand_back, caller, own))
        else:
            kernels.holders.discard(own)
        if has_started(device):
            stream.load()
        yield stream
        stream.note_use()
        if stream.left:
            stream.left = stream.left[0], stream.left[0].uses


def _hand_back(ended: work.Work, stream: Stream) -> None:
    assert stream.left is not None
    (heir, uses), device = stream.left, stream.device
    with turns(device).lock:
        del ended.values[Stream, device]
        if heir.is_open and heir.uses == uses:
            heir.changes += 1
            if has_started(device):
                stream.load()
                _loaded[device] = heir
            else:
                heir.state = stream.state
                if heir is shared(device):
                    _give_when_cuda_starts(heir)
        stream.close(heir)


_owed: dict[int, torch.Tensor | int] = {}  # states that were handed back before CUDA had started


def note_queued_seeding() -> None:
    """The shared streams have been seeded before CUDA has started, which supersedes what they were owed."""
    with on_cuda.lock:
        _owed.clear()
        for stream in list(_shared.values()):
            if stream.device != CPU:
                stream.note_use()


def _give_when_cuda_starts(stream: Stream) -> None:
    """Queue it as torch queues a seeding: only the last for all devices is kept, and the last for one."""
    _owed[stream.device] = stream.state
    states = _owed.copy()

    def give() -> None:
        for device, state in states.items():
            _give(generator(device), state)

    torch.cuda._lazy_call(give, **{"seed_all" if len(states) == torch.cuda.device_count() else "seed": True})


class Fork:
    """A block that saves generators' states and puts them back. It gets a copy of each that it saves."""

    def __init__(self) -> None:
        self.number = work.next_number()
        self.streams: dict[int, Stream] = {}
        self.origins: dict[int, Stream] = {}
        self.is_saving = True


_forks: Scoped[tuple[Fork, ...]] = Scoped(())  # innermost first


@contextmanager
def forked() -> Iterator[Fork]:
    """A thread that is alone needs no copy: whoever it starts within the block is covered by the block."""
    fork = Fork()
    if is_only_thread() and not _trail_by_state:
        yield fork
        return
    try:
        with Block({_forks: (fork, *_forks.get())}):
            yield fork
    finally:
        for device in list(fork.streams):
            with turns(device).lock:
                fork.streams.pop(device).close(fork.origins[device])


class Trail:
    """Where the draws of a checkpoint's forward pass began, if not where the one before had ended."""

    def __init__(self, stream: Stream) -> None:
        self.jumps: dict[int, torch.Tensor] = {}  # by the number of the draw
        self._stream, self._draws, self._changes = stream, 0, stream.changes

    def before_draw(self, stream: Stream) -> None:
        if stream is self._stream:
            if stream.changes != self._changes:
                self.jumps[self._draws] = generator(stream.device).get_state()
            self._draws, self._changes = self._draws + 1, stream.changes + 1


_trails: Scoped[tuple[dict[int, Trail], ...]] = Scoped(())  # by device, for each block; innermost first
# By the storage of the saved state, which stays the same when autograd saves and unpacks the tensor.
_trail_by_state: weakref.WeakKeyDictionary[torch.UntypedStorage, Trail] = weakref.WeakKeyDictionary()


@contextmanager
def leaving_trails() -> Iterator[None]:
    """Setting a state that was first saved in this block replays the draws that the block made after it."""
    if is_only_thread() and not _trail_by_state:
        yield
        return
    trails: dict[int, Trail] = {}
    try:
        with Block({_trails: (trails, *_trails.get())}):
            yield
    finally:
        kernels.holders.difference_update(trails.values())


def save(device: int) -> torch.Tensor:
    """The state of the caller's stream, which is left loaded."""
    forks, trails, pending = _forks.get(), _trails.get(), object()
    fork = forks[0] if forks and forks[0].is_saving and device not in forks[0].streams else None
    begins_trail = trails and device not in trails[0] and not fork
    if fork or begins_trail:
        kernels.hold(pending)
    with turns(device).lock:
        try:
            stream = current(device)
            stream.load()
            state: torch.Tensor = generator(device).get_state()
            if fork:
                fork.origins[device], fork.streams[device] = stream, Stream(device, fork.number)
                fork.streams[device].state = generator(device).get_state()
                fork.streams[device].load()
                kernels.holders.add(fork.streams[device])
            elif begins_trail:
                trails[0][device] = _trail_by_state[_storage(state)] = trail = Trail(stream)
                kernels.holders.add(trail)
        finally:
            kernels.holders.discard(pending)
    return state


def follow_trail(stream: Stream, state: torch.Tensor) -> None:
    """Call this within `seeding`, once `stream` has been given `state`."""
    trail = _trail_by_state.get(_storage(state)) if _trail_by_state else None
    stream.jumps = {stream.uses + 1 + draw: jump for draw, jump in trail.jumps.items()} if trail else {}


def _storage(state: torch.Tensor) -> torch.UntypedStorage:
    with torch._C.DisableTorchFunction():
        return state.untyped_storage()


def _keep_only_the_callers_stream() -> None:
    """In a forked child. CUDA cannot be used there."""
    current(CPU).load()
    for fork in _forks.get():
        fork.streams.clear()
    work.become_main()
    _loaded.clear()
    kernels.holders.clear()


after_fork(_keep_only_the_callers_stream)
