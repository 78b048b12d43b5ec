"""A function of tensors, replayed from one CUDA graph for each set of shapes that it is called with."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

#: Up to this hidden size, launching a model's kernels takes the host longer than running them takes a GPU.
LAUNCH_BOUND_SIZE = 1024


class ShapeGraphs:
    """For one thread with a stream of its own. `function` leaves its results in tensors that outlive it.

    The first call with new shapes runs `function`, so that it can compile and tune, and then records it.
    Other threads work on meanwhile, which takes `torch_threadsafe`. The graphs share their memory, so begin
    with the largest shapes. On a CPU, or a GPU's default stream, `function` runs every time, on the same
    buffers.
    """

    def __init__(self, function: Callable[..., None], device: torch.device) -> None:
        self._function, self._device = function, device
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._buffers: dict[Hashable, Tensor] = {}
        self._replays: dict[Hashable, Callable[[], None]] = {}

    def __call__(self, *tensors: Any, **options: Hashable) -> None:
        """`tensors` may be nested in tuples and dicts, the same way in every call."""
        leaves, nesting = tree_flatten(tensors)
        buffers = [self._buffer(place, leaf).copy_(leaf) for place, leaf in enumerate(leaves)]
        key = *(leaf.shape for leaf in leaves), *options.items()
        if key in self._replays:
            self._replays[key]()
            return
        call = partial(self._function, *tree_unflatten(buffers, nesting), **options)
        call()
        self._replays[key] = call if self._pool is None else self._record(call)

    def _buffer(self, place: int, like: Tensor) -> Tensor:
        if (key := (place, like.shape)) not in self._buffers:
            self._buffers[key] = torch.empty_like(like)
        return self._buffers[key]

    def _record(self, call: Callable[[], None]) -> Callable[[], None]:
        # On the thread's own stream, whose cuBLAS workspace the call just before has made, outside the pool.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        if stream == torch.cuda.default_stream(self._device):  # CUDA cannot record that one.
            return call
        with torch.cuda.graph(graph, pool=self._pool, stream=stream):
            call()
        return graph.replay
