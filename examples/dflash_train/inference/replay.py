"""Passes of a fixed shape, which a GPU replays from CUDA graphs, and which targets allow them."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from dflash_train.drafter.rows import Ints

Result = TypeVar("Result")


class NotStatic(Exception):
    """This target needs a growing cache. The message says why."""


class Replayed(Generic[Result]):
    """A function of `count` integers, given to it as a tensor. Each call overwrites the last one's result."""

    def __init__(self, function: Callable[[Tensor], Result], count: int, device: torch.device) -> None:
        self._integers = torch.ones(count, dtype=torch.int64, device=device)
        self._function = partial(function, self._integers)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._result = self._function()  # Also loads kernels and allocates caches, which a graph cannot.
        if device.type == "cuda":
            self._record(device)

    def __call__(self, integers: Sequence[int] | Ints) -> Result:
        padded = np.zeros(len(self._integers), dtype=np.int64)
        padded[: len(integers)] = integers
        self._integers.copy_(torch.from_numpy(padded))
        if self._graph is None:
            return self._function()
        self._graph.replay()
        return self._result

    def _record(self, device: torch.device) -> None:
        self._graph = torch.cuda.CUDAGraph()
        usual = torch.cuda.get_sync_debug_mode()
        with torch.cuda.graph(self._graph, stream=torch.cuda.Stream(device)), warnings.catch_warnings():
            # Have torch refuse to read a value back. If CUDA refused, the recording could not end cleanly.
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
            try:
                self._result = self._function()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                cause = str(error).partition("\n")[0]
                raise NotStatic(f"it cannot be recorded as a CUDA graph ({cause})") from error
            finally:
                torch.cuda.set_sync_debug_mode(usual)


def key_value_layers(model: Any) -> list[Any]:
    """The layers of the target's usual cache, which must all hold keys and values and nothing else."""
    layers = DynamicCache(config=model.config).layers
    if not {type(layer) for layer in layers} <= {DynamicLayer, DynamicSlidingWindowLayer}:
        raise NotStatic("some of its layers keep another state than keys and values")
    return list(layers)
