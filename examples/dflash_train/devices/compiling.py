"""How the drafter's parts are compiled: each once, for every length."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch._dynamo
import torch._inductor
from torch import Tensor, nn

from dflash_train.config import RuntimeConfig

# Dynamo keeps one entry for each device that a function runs on, times the ranks of the target's norms.
_RECOMPILE_LIMIT = 64


def _mark_lengths(arguments: Iterable[Any]) -> None:
    """Tell Dynamo at the first call which sizes will change, so that it need not recompile to learn it."""
    for argument in arguments:
        if isinstance(argument, tuple):
            _mark_lengths(argument)
        elif isinstance(argument, Tensor) and not isinstance(argument, nn.Parameter):
            if argument.dtype == torch.bool:  # a dense mask
                lengths = range(argument.ndim)
            elif argument.dtype == torch.int32 and argument.ndim > 2:  # block lists: [1, 1, tiles, ...]
                lengths = range(2, argument.ndim)
            else:
                lengths = range(min(1, argument.ndim))
            for dimension in lengths:
                torch._dynamo.maybe_mark_dynamic(argument, dimension)


class Compiler:
    """Runs functions of tensors compiled, taking each tensor's first axis as a length that changes.

    Parameters keep their sizes. A graph break is an error, and so is running out of recompiles.
    """

    def __init__(self, runtime: RuntimeConfig, device: torch.device) -> None:
        self._mode = runtime.compile_mode
        self._backend = "inductor" if device.type == "cuda" else runtime.cpu_backend
        self.uses_cuda_graphs = self._mode == "reduce-overhead" and device.type == "cuda"
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}
        allow_recompiles_per_device()

    def run(self, function: Callable[..., Any], *arguments: Any, graphed: bool = False) -> Any:
        """Call `function`. Only a `graphed` one is replayed from a CUDA graph under reduce-overhead."""
        if self._mode == "none":
            return function(*arguments)
        if function not in self._compiled:
            options = self._options(graphed) if self._backend == "inductor" else None
            self._compiled[function] = torch.compile(
                function, backend=self._backend, fullgraph=True, options=options
            )
        _mark_lengths(arguments)
        return self._compiled[function](*arguments)

    def _options(self, graphed: bool) -> dict[str, Any]:
        return {
            **torch._inductor.list_mode_options(self._mode),
            "triton.cudagraphs": graphed and self.uses_cuda_graphs,
            # This fusion guards on the number of rows, so a short row would recompile the layer mid-run.
            "triton.mix_order_reduction": False,
        }


def allow_recompiles_per_device() -> None:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
