"""Work that repeats, replayed from CUDA graphs."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

#: Up to this hidden size, launching a model's kernels takes the host longer than running them takes a GPU.
LAUNCH_BOUND_SIZE = 1024


class Recordings:
    """For one thread: calls that leave their results in tensors that outlive them, each recorded once.

    A call is first run, so that it can compile and tune, and then recorded. Other threads work on meanwhile,
    which takes `torch_threadsafe`. The graphs share their memory, so begin with the largest. On a CPU, the
    first call with each key is run every time.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._replays: dict[Hashable, Callable[[], None]] = {}

    def run(self, key: Hashable, call: Callable[[], None]) -> None:
        """Calls with the same `key` must do the same to the same memory."""
        if key in self._replays:
            self._replays[key]()
            return
        call()
        self._replays[key] = call if self._pool is None else self._record(call)

    def _record(self, call: Callable[[], None]) -> Callable[[], None]:
        # On the thread's own stream, whose cuBLAS workspace the call just before has made, outside the pool.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        if stream == torch.cuda.default_stream(self._device):  # CUDA cannot record that one.
            stream = torch.cuda.Stream(self._device, priority=-1)  # No worker has one of this priority.
        with torch.cuda.graph(graph, pool=self._pool, stream=stream):
            call()
        return graph.replay


class ShapeGraphs:
    """`Recordings` of `function`, one for each set of shapes. Its tensors are copied to where those read."""

    def __init__(self, function: Callable[..., None], device: torch.device) -> None:
        self._function, self._recordings = function, Recordings(device)
        self._buffers: dict[Hashable, Tensor] = {}

    def __call__(self, *tensors: Any, **options: Hashable) -> None:
        """`tensors` may be nested in tuples and dicts, the same way in every call."""
        leaves, nesting = tree_flatten(tensors)
        buffers = [self._buffer(place, leaf).copy_(leaf) for place, leaf in enumerate(leaves)]
        call = partial(self._function, *tree_unflatten(buffers, nesting), **options)
        self._recordings.run((*(leaf.shape for leaf in leaves), *options.items()), call)

    def _buffer(self, place: int, like: Tensor) -> Tensor:
        if (key := (place, like.shape)) not in self._buffers:
            self._buffers[key] = torch.empty_like(like)
        return self._buffers[key]
