"""cuDNN draws the dropout of RNNs from a state of its own, and torch keeps one for each device.

torch seeds it from the device's generator, at the first such call after that was seeded or set. So threads
use up each other's numbers, and one that seeds takes a number from whichever thread calls an RNN next.

Here each stream has such a state, and loading a stream goes unnoticed by torch's. That one is left to the
stream that it was seeded from.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..._core import context
from ..._core.slot import PerThread
from ..._core.stream import Fork, Generator, Stream
from ..groundwork import draws
from ..state.operators import intercept

_Operator = Callable[..., Any]


class Unnoticed:
    """A default generator, changed through a second object with the same state. torch watches the first."""

    def __init__(self, real: torch.Generator) -> None:
        self.watched, self.device = real, real.device
        self.get_state, self.initial_seed = real.get_state, real.initial_seed

    def set_state(self, state: torch.Tensor) -> Any:
        return self.watched.graphsafe_get_state().set_state(state)

    def manual_seed(self, seed: int) -> Any:
        return self.watched.graphsafe_get_state().manual_seed(seed)

    def seed(self) -> int:
        return self.watched.graphsafe_get_state().seed()


class CudaGenerator(Generator):
    """Its `real` is `Unnoticed`."""

    def __init__(self, device: int) -> None:
        super().__init__(None, draws.Cuda.locks[device], _intercept)
        self._states: dict[weakref.ref[Stream], torch.Tensor | None] = {}
        """None where it is still to be seeded. They outlast their streams, so a forked child frees none."""
        self.has_reseeded = False
        """Whether torch has seeded its own state since RNNs have been intercepted."""

    def seed(self, change: Callable[[Any], Any]) -> Any:
        result = super().seed(change)
        self._drop_state()
        return result

    def restore(self, state: torch.Tensor) -> None:
        super().restore(state)
        self._drop_state()

    def leave(self, fork: Fork) -> None:
        super().leave(fork)
        self._drop_state()

    def _drop_state(self) -> None:
        if context.is_threaded():
            for gone in [stream for stream in self._states.copy() if stream() is None]:
                self._states.pop(gone, None)
            self._states[weakref.ref(self._stream_of(context.here()))] = None
        else:  # torch sees to it
            self.real.watched.set_state(self.real.get_state())

    def dropout_state(self, dropout: float, torchs: torch.Tensor, is_fresh: bool) -> torch.Tensor:
        """The caller's. `is_fresh` says that torch has just seeded its own from the caller's stream."""
        stream = self._stream_of(context.here())
        while (key := weakref.ref(stream)) not in self._states and stream.fork and not is_fresh:
            stream = stream.fork.origins[self]  # A fork's copy goes on with the same one.
        state = torchs if is_fresh else self._states.get(key, None if self.has_reseeded else torchs)
        if state is None:  # by the same draw as torch's
            seed = int(torch.empty((), dtype=torch.int64, device=torchs.device).random_())
            state = torch.ops.aten._cudnn_init_dropout_state(
                dropout, True, seed, dtype=torchs.dtype, device=torchs.device
            )
        self._states[key] = state
        return state


_reseeded: PerThread[bool | None] = PerThread(None)
"""During a call of an RNN: whether torch has seeded its state for it."""
_captured: dict[int, torch.Tensor] = {}
"""The states whose addresses are in CUDA graphs."""


@functools.cache
def _intercept() -> None:
    draws.intercept()
    with context.lock:
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
            packet = getattr(torch.ops.aten, name)
            for operator in (packet.input, packet.data):
                intercept(operator, _layer)


def _layer(run: _Operator, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not keys.has(torch._C.DispatchKey.CUDA):
        return run(keys, *args, **kwargs)
    if draws.Cuda.gate is not None:  # Later it would wait there with a mutex that the capture may need.
        run = functools.partial(draws.Cuda.gate.run, None, run)
    with _reseeded.holding(False):
        return run(keys, *args, **kwargs)


def _note_seed(generator: CudaGenerator, run: _Operator, /, *args: Any, **kwargs: Any) -> Any:
    """For `random_`, which an RNN calls only to seed torch's state."""
    if _reseeded.get() is not None:
        _reseeded.set(True)
        generator.has_reseeded = True
    return run(*args, **kwargs)


def _with_own_state(generator: CudaGenerator, run: _Operator, /, *args: Any) -> Any:
    """For `_cudnn_rnn`. torch's mutex is held, and its event orders the uses of any state on the device."""
    *rest, dropout, train, bidirectional, batch_sizes, state = args
    if (is_fresh := _reseeded.get()) is not None and train and dropout > 0:
        with _reseeded.holding(None), torch._C.DisableTorchFunction():
            state = generator.dropout_state(dropout, state, is_fresh)
            if draws.is_capturing():
                _captured[state.data_ptr()] = state
    return run(*rest, dropout, train, bidirectional, batch_sizes, state)


WRAPPERS: dict[str, _Operator] = {"aten::random_": _note_seed, "aten::_cudnn_rnn": _with_own_state}
