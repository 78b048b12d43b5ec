"""Compiling a small drafter in other processes, while this one reads the data and sets the target up.

A process compiles one thing at a time, and for a small drafter that is much of a short run. The helpers leave
their work in the compilers' caches on disk. Nothing depends on them: what is not there, the run compiles.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from dflash_train.config import RunConfig
from dflash_train.devices import compute_dtype
from dflash_train.devices.graphs import LAUNCH_BOUND_SIZE
from dflash_train.devices.processes import World, local_rank_and_size
from dflash_train.drafter.attention import uses_kernel
from dflash_train.drafter.attention_check import check_kernel
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import initial_weights
from dflash_train.drafter.replica import Borrowed, Replica
from dflash_train.optimiser import ShardedAdamW

#: One helper's drafter has a single layer, which serves for all. The other's has none, and trains the rest.
_LAYERS = (1, 0)
_LEAST_CORES, _PATIENCE_SECONDS = 6, 300


def pays(run: RunConfig, config: DrafterConfig, device: torch.device) -> bool:
    """A large drafter's helpers would need much memory, and its run is too long for the start to matter."""
    cores = (os.cpu_count() or 1) // local_rank_and_size()[1]
    compiles = run.runtime.compile_mode != "none" and not torch.compiler.config.force_disable_caches
    return (
        device.type == "cuda"
        and compiles
        and config.hidden_size <= LAUNCH_BOUND_SIZE
        and cores >= _LEAST_CORES
    )


class Rehearsal:
    def __init__(self) -> None:
        self._helpers: list[subprocess.Popen[bytes]] = []

    def start(self, run: RunConfig, config: DrafterConfig, device: torch.device) -> None:
        for layers in _LAYERS:
            job = pickle.dumps((run, replace(config, layer_types=config.layer_types[:layers]), device))
            helper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            self._helpers.append(helper)
            assert helper.stdin
            with suppress(BrokenPipeError), helper.stdin:
                helper.stdin.write(job)

    def finish(self, tell: Callable[[str], None]) -> None:
        """Wait for the helpers, so that their memory is free again."""
        with suppress(subprocess.TimeoutExpired):
            for helper in self._helpers:
                helper.wait(_PATIENCE_SECONDS)
        if any(helper.returncode != 0 for helper in self._helpers):
            tell("The drafter could not be compiled ahead, so the first step takes longer.")

    def close(self) -> None:
        for helper in self._helpers:
            helper.kill()
            helper.wait()


def _rehearse(run: RunConfig, config: DrafterConfig, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dtype = compute_dtype(run.runtime, [device])
    if not config.layer_types and uses_kernel(run.runtime, device, dtype, config.head_dim):
        check_kernel(config, device, dtype)  # First, since the run does this as soon as it has its data.
    optimiser = ShardedAdamW(run, initial_weights(config, 0, device), [device], dtype, World())
    head = torch.zeros(config.vocab_size, config.hidden_size, device=device, dtype=dtype)
    replica = Replica(run, config, optimiser.weights[device], Borrowed(head, head[0]))
    if config.layer_types:
        hidden = replica.block_hidden(replica.largest_row(), replica.new_features())
        hidden.backward(torch.ones_like(hidden))
    else:
        replica.add_row(replica.largest_row(), replica.new_features(), train=True)
        optimiser.step([replica.gradients()], replica.totals[0], replica.totals[1], 0.0)


if __name__ == "__main__":
    _rehearse(*pickle.load(sys.stdin.buffer))
    os._exit(0)  # The run is waiting, and torch takes seconds to shut down.
