"""What each role costs a GPU, in bfloat16: counts of bytes and operations, and constants fitted to one H200.

docs/dflash/planning.md says which measurement each constant comes from.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from dflash_train.config import RunConfig
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import is_table, joined_parts, weight_shapes
from dflash_train.drafter.replica import uses_graphs
from dflash_train.optimiser import shards
from dflash_train.target.sizes import TargetSize
from dflash_train.target.stages import share_out
from dflash_train.target.tapping import layers_run

_BF16, _MASTER_AND_MOMENTS = 2, 12
# Operations a second in matrix products, with all other work counted in, for a model of endless width.
_TARGET_RATE, _DRAFTER_RATE, _MUON_RATE = 510e12, 635e12, 577e12
# The hidden size at which a model reaches half of that.
_HALF_RATE_WIDTH = 560
_ADAMW_SECONDS_A_PARAMETER = 7e-12
# What DFlash 2 adds beside its products, for each value of each layer's output.
_DFLASH2_SECONDS_A_VALUE = 6.5e-11
_LINK_BYTES_A_SECOND = 53e9
#: The threads' CPU time, which no number of GPUs shortens.
HOST_SECONDS_A_SAMPLE = 0.019 / 32
# Values that a layer keeps of each slot for the backward pass, in units of its two widths.
_KEPT_OF_MLP, _KEPT_OF_HIDDEN, _KEPT_BY_DFLASH2 = 3, 10, 10
# And of each slot and token, in units of the keys' width.
_KEPT_OF_KEYS = 4
# Rows of features that a recording thread holds beside its queue: its graphs' inputs, and the first row's.
_ROWS_FOR_GRAPHS = 3.5
#: What the allocator reserves for each byte in use.
RESERVED = 1.05


class Load(NamedTuple):
    """The mean step."""

    tokens: float
    anchors: float


def _largest_shard(sizes: Mapping[str, int], gpus: int) -> list[int]:
    return max(([sizes[name] for name in names] for names in shards(sizes, gpus)), key=sum)


def shared_update_seconds(
    sizes: Mapping[str, int], gpus: int, alone: float, link: float = _LINK_BYTES_A_SECOND
) -> float:
    """What the drafters wait for an update that takes one GPU `alone`, with its copies, on that many GPUs.

    `sizes` count each tensor's values, and `link` the bytes a second that a GPU can send, and receive.
    The GPU that owns most sets the pace. It receives its tensors' gradients from every other, and sends every
    other the new weights while it updates; but nothing leaves before the first tensor is done.
    """
    shard = _largest_shard(sizes, gpus)
    copying = (gpus - 1) * _BF16 * sum(shard) / link
    updating = alone * sum(shard) / sum(sizes.values())
    return copying + max(copying, updating) + min(copying, updating) * max(shard) / sum(shard)


class Costs:
    def __init__(self, run: RunConfig, drafter: DrafterConfig, target: TargetSize) -> None:
        self.run, self._drafter, self._target = run, drafter, target
        self.target_layers = layers_run(run, drafter)
        shapes = weight_shapes(drafter)
        self._matrices = {
            name: shape for name, shape in shapes.items() if len(shape) == 2 and not is_table(name)
        }
        self._sizes = {name: shape.numel() for name, shape in shapes.items()}
        self.parameters = sum(self._sizes.values())
        self._head = drafter.vocab_size * drafter.hidden_size
        self._tapped = drafter.tapped_size + (drafter.hidden_size if run.train.distillation else 0)
        self._share_of_rate = drafter.hidden_size / (drafter.hidden_size + _HALF_RATE_WIDTH)

    def target_seconds(self, load: Load) -> float:
        operations = 2 * sum(self._target.active[: self.target_layers]) * load.tokens
        return operations / (_TARGET_RATE * self._share_of_rate)

    def drafter_seconds(self, load: Load) -> float:
        """The rows of a step. A matrix takes three products: forward, and one for each gradient."""
        slots = load.anchors * self._drafter.block_size
        products = (4 if self.run.train.distillation else 2) * self._head * (slots - load.anchors)
        for name, shape in self._matrices.items():
            passes = 2 * load.tokens if name == "fc" else 3 * (slots + load.tokens * name.endswith("kv_proj"))
            products += shape.numel() * passes
        seconds = 2 * products / (_DRAFTER_RATE * self._share_of_rate)
        if self._drafter.dflash2:
            values = slots * self._drafter.hidden_size * self._drafter.num_hidden_layers
            seconds += _DFLASH2_SECONDS_A_VALUE * values
        return seconds

    def update_seconds(self, gpus: int = 1) -> float:
        seconds = _ADAMW_SECONDS_A_PARAMETER * self.parameters
        if self.run.train.optimiser == "muon":
            for name, (rows, columns) in self._matrices.items():
                short, long = sorted((rows // (parts := joined_parts(name)), columns))
                operations = parts * 5 * 2 * short**2 * (2 * long + short)
                seconds += operations / (_MUON_RATE * self._share_of_rate)
        return shared_update_seconds(self._sizes, gpus, seconds)

    def hand_over_seconds(self, load: Load) -> float:
        return _BF16 * self._tapped * load.tokens / _LINK_BYTES_A_SECOND

    def target_bytes(self, stages: int) -> int:
        """On the fullest GPU of one copy. Each stage has a thread, with a document in the making."""
        sizes, embedding = self._target.layers[: self.target_layers], self._target.embedding
        weights = [sum(sizes[run.start : run.stop]) for run in share_out(sizes, embedding, stages)]
        weights[0] += embedding
        document = self.run.data.max_length * (3 * self._drafter.intermediate_size + 2 * self._tapped)
        return _BF16 * (max(weights) + stages * document)

    def resident_bytes(self, gpus: int) -> int:
        """On the fullest of that many drafter GPUs, whatever its threads.

        Its share of the state, room for the others' gradients of that, the weights and the target's head.
        """
        owned = sum(_largest_shard(self._sizes, gpus))
        return _MASTER_AND_MOMENTS * owned + _BF16 * ((gpus - 1) * owned + self.parameters + self._head)

    def row_bytes(self) -> int:
        """What the largest row holds when its backward pass begins."""
        drafter = self._drafter
        slots = min(self.run.row_anchors, self.run.row_tokens) * drafter.block_size
        hidden = _KEPT_OF_HIDDEN + (_KEPT_BY_DFLASH2 if drafter.dflash2 else 0)
        layer = _KEPT_OF_MLP * drafter.intermediate_size + hidden * drafter.hidden_size
        logits = min(slots, self.run.runtime.loss_chunk) * drafter.vocab_size
        keys = (slots + self.run.row_tokens) * drafter.num_key_value_heads * drafter.head_dim
        return _BF16 * (drafter.num_hidden_layers * (slots * layer + _KEPT_OF_KEYS * keys) + logits)

    def drafter_bytes(self, gpus: int, threads: int) -> int:
        """On each of that many GPUs, with that many threads on it."""
        records = uses_graphs(self.run.runtime, self._drafter, torch.device("cuda"))
        rows = self.run.runtime.queue_depth + (_ROWS_FOR_GRAPHS if records else 0)
        queue = int(rows * self.run.row_tokens * self._tapped)
        return self.resident_bytes(gpus) + threads * (self.row_bytes() + _BF16 * (self.parameters + queue))

    def host_bytes(self) -> int:
        """The whole target passes through host memory, beside the drafter's first weights in float32."""
        return _BF16 * self._target.total + 4 * self.parameters

    def disk_bytes(self) -> int:
        """The kept checkpoints, the one being written, and the exported drafter."""
        checkpoints = self.run.output.keep_checkpoints + self.run.output.keep_best + 1
        return (_MASTER_AND_MOMENTS * checkpoints + _BF16) * self.parameters
