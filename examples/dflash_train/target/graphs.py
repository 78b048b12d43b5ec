"""The target's pass, replayed from CUDA graphs. A replay costs the host one launch, not thousands."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dflash_train.devices import transfer
from dflash_train.errors import UserError

# The highest. On a shared GPU, the target's many small kernels would each queue behind a drafter's large one.
_PRIORITY = -3


class Graphs:
    """`states(inputs, out)` recorded for each of `lengths`, where `inputs` are ids above positions: [2, S].

    They are recorded before any worker starts, longest first, and share their memory, input and output.
    """

    def __init__(
        self,
        states: Callable[[Tensor, Tensor | None], Tensor],
        lengths: Sequence[int],
        device: torch.device,
        own_workspace: bool,
    ) -> None:
        self._device = device
        # Replays must not overlap, so all go on one stream. Held while one is queued, and with no other lock.
        self._lock = threading.Lock()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._stream = stream = torch.cuda.Stream(self._device, priority=_PRIORITY)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            self._input = torch.zeros(2 * lengths[0], dtype=torch.int64, device=self._device)
            self._output = states(self._inputs(lengths[0]), None)
            for length in lengths[1:]:  # Compiling and tuning cannot happen while a graph is recorded.
                states(self._inputs(length), None)
            # A graph holds the address of cuBLAS's workspace, which reduce-overhead frees when it records.
            # With none cached now, theirs comes from their own pool, and lasts as long as they do.
            if own_workspace:
                torch._C._cuda_clearCublasWorkspaces()
            pool = torch.cuda.graph_pool_handle()
            for length in lengths:
                self._graphs[length] = torch.cuda.CUDAGraph()
                try:
                    with torch.cuda.graph(self._graphs[length], pool=pool, stream=stream):
                        states(self._inputs(length), self._output[:length])
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    raise UserError(
                        f"this target cannot be recorded as a CUDA graph; "
                        f"set runtime.target_graphs=false ({error})"
                    ) from error
            if own_workspace:
                torch._C._cuda_clearCublasWorkspaces()

    def replay(self, inputs: Tensor, destination: Tensor) -> None:
        caller = torch.cuda.current_stream(self._device)
        with self._lock, torch.cuda.stream(self._stream):
            self._stream.wait_stream(caller)
            self._inputs(inputs.shape[1]).copy_(inputs)
            self._graphs[inputs.shape[1]].replay()
            transfer(self._output[: len(destination)], destination)
            caller.wait_stream(self._stream)

    def _inputs(self, length: int) -> Tensor:
        return self._input[: 2 * length].view(2, length)
