"""One drafter thread's model: takes packed rows, and adds up their gradients and totals."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_train.config import RunConfig, RuntimeConfig
from dflash_train.devices import parcel
from dflash_train.devices.compiling import Compiler
from dflash_train.devices.graphs import LAUNCH_BOUND_SIZE, ShapeGraphs
from dflash_train.drafter import fp8, masks
from dflash_train.drafter.attention import TILE, Bounds, Mask, uses_kernel
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.dflash2 import Selector
from dflash_train.drafter.model import Drafter
from dflash_train.drafter.objective import Head, Score, Totals, block_loss, score_chunk, score_states
from dflash_train.drafter.rows import Document, Padding, Row, default_gamma, pack_row, round_up
from dflash_train.errors import UserError


class Features(NamedTuple):
    """What the target contributes to a row. The embedding table itself stays with the target."""

    tapped: Tensor  # [S, T*H]; for distillation, followed by the H columns that the target's head reads
    anchor_embeddings: Tensor  # [A, H]

    def cut_to(self, row: Row) -> "Features":
        return Features(self.tapped[: row.tokens].detach(), self.anchor_embeddings[: len(row.anchors)])


class _RowTensors(NamedTuple):
    """A `Row` as it goes to the device. What follows from these is the device's work alone."""

    positions: Tensor
    masks: dict[str, Mask]  # by type of layer
    labels: Tensor
    weights: Tensor
    predecessors: Tensor
    input_ids: Tensor
    anchors: Tensor


class Borrowed(NamedTuple):
    """The frozen tensors that a drafter takes from the target."""

    head: Tensor  # [V, H]
    mask_embedding: Tensor  # [H]


def flex_trains_on(device: torch.device) -> bool:
    return device.type == "cuda"


def uses_flex(runtime: RuntimeConfig, device: torch.device) -> bool:
    if runtime.attention == "flex" and not flex_trains_on(device):
        raise UserError(
            f"runtime.attention is flex, which has no backward pass on {device}; use auto or dense"
        )
    return runtime.attention != "dense" and flex_trains_on(device)


def uses_graphs(runtime: RuntimeConfig, config: DrafterConfig, device: torch.device) -> bool:
    if runtime.drafter_graphs is not None:
        return runtime.drafter_graphs
    can_record = runtime.threadsafe and runtime.compile_mode not in ("none", "reduce-overhead")
    can_record &= not runtime.streams_are_shared
    return can_record and device.type == "cuda" and config.hidden_size <= LAUNCH_BOUND_SIZE


def scoring_head(runtime: RuntimeConfig, head: Tensor) -> Head:
    """`head` in the form that the loss multiplies by."""
    if runtime.fp8 and len(head) % fp8.MULTIPLE == 0:
        return fp8.Head.of(head)
    return nn.Parameter(head, requires_grad=False)


class Replica:
    def __init__(
        self,
        run: RunConfig,
        config: DrafterConfig,
        weights: Mapping[str, Tensor],
        borrowed: Borrowed,
        device: torch.device | None = None,
        scoring: Head | None = None,
    ) -> None:
        """`weights`, `borrowed` and its `scoring_head` are on `device`, and shared by the replicas there."""
        self.drafter = Drafter(config, weights, fp8.linear if run.runtime.fp8 else F.linear)
        self.device = device or borrowed.head.device
        self.totals = torch.zeros(Totals.size(config.block_size), device=self.device)
        self._run = run
        self._head = nn.Parameter(borrowed.head, requires_grad=False)
        self._scoring_head = scoring_head(run.runtime, borrowed.head) if scoring is None else scoring
        self._mask_embedding = borrowed.mask_embedding
        self._compiler = Compiler(run.runtime, self.device)
        self._score: Score = partial(self._compiler.run, score_chunk)
        if self.device.type == "cuda" and run.runtime.compile_mode != "none":
            from dflash_train.drafter import loss_kernel

            self._score = loss_kernel.score_chunk
        # A mask is begun on the host, and some forms are completed on the device.
        self._begin_mask: Callable[[Row, int | None, torch.device, bool], Mask] = masks.bounds_of
        self._complete_mask: Callable[[Bounds, int], Mask] | None = masks.grid_of
        self.padding = Padding(tokens=2, blocks=2)  # Dynamo would compile a length of 1 apart.
        if uses_flex(run.runtime, self.device):
            if uses_kernel(run.runtime, self.device, self._head.dtype, config.head_dim):
                self._complete_mask = None
            elif run.runtime.block_lists == "direct":
                self._begin_mask, self._complete_mask = masks.direct_mask, None
            else:
                self._complete_mask = masks.tiles_of
            blocks = math.lcm(TILE // math.gcd(TILE, config.block_size), 2)
            self.padding = Padding(tokens=TILE, blocks=blocks, least_blocks=TILE // config.block_size + 1)
        elif run.runtime.fp8:
            self.padding = Padding(tokens=fp8.MULTIPLE, blocks=fp8.MULTIPLE)
        self._graphs: ShapeGraphs | None = None
        if self._compiler.uses_cuda_graphs:
            self._allow_sizes(tokens=4, blocks=2)
        elif uses_graphs(run.runtime, config, self.device):
            self._allow_sizes(tokens=4, blocks=8)
            self._graphs = ShapeGraphs(self._add, self.device)
            self.reset()

    def _allow_sizes(self, *, tokens: int, blocks: int) -> None:
        """Every shape is recorded apart, so pad rows to only that many sizes of each kind."""
        self.padding = Padding(
            tokens=round_up(math.ceil(self._run.row_tokens / tokens), self.padding.tokens),
            blocks=round_up(math.ceil(self._run.row_anchors / blocks), self.padding.blocks),
            least_blocks=self.padding.least_blocks,
        )

    def pack(self, documents: list[Document]) -> Row:
        block_size = self.drafter.config.block_size
        return pack_row(
            documents, block_size, self._run.train.gamma or default_gamma(block_size), self.padding
        )

    def new_features(self) -> Features:
        """Room for the features of the largest row."""
        tokens, blocks = self.padding.padded(self._run.row_tokens, self._run.row_anchors)
        config = self.drafter.config
        width = config.tapped_size + (config.hidden_size if self._run.train.distillation else 0)
        return Features(self._head.new_zeros(tokens, width), self._head.new_zeros(blocks, config.hidden_size))

    def block_hidden(self, row: Row, features: Features) -> Tensor:
        """The drafter's output for every slot: [A*B, H]."""
        return self._hidden(parcel.unpack(*self._send(row)), features.cut_to(row))

    def add_row(self, row: Row, features: Features, *, train: bool) -> None:
        """Add the row to `totals` and, if `train`, the gradient of its weighted sum to `gradients`."""
        if self._compiler.uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        sent, layout = self._send(row)
        (self._graphs or self._add)(sent, features.cut_to(row), layout=layout, train=train)

    def _send(self, row: Row) -> tuple[Tensor, parcel.Layout]:
        config, host = self.drafter.config, torch.device("cpu")
        by_type: dict[str, Mask] = {
            layer_type: self._begin_mask(row, config.window(layer_type), host, config.two_way)
            for layer_type in dict.fromkeys(config.layer_types)
        }
        arrays = row.labels, row.weights, row.predecessors.ravel(), row.input_ids, row.anchors
        tensors = _RowTensors(torch.from_numpy(row.positions), by_type, *map(torch.from_numpy, arrays))
        return parcel.send(tensors, self.device)

    def _hidden(self, row: _RowTensors, features: Features) -> Tensor:
        config = self.drafter.config
        tapped = features.tapped[:, : config.tapped_size].detach()
        blocks = self._mask_embedding.repeat(len(row.anchors) * config.block_size, 1)
        blocks[:: config.block_size] = features.anchor_embeddings
        # The first layer's input needs no gradient, but without one that layer would be compiled apart.
        blocks.requires_grad_()
        run = partial(self._compiler.run, graphed=True)
        by_type: dict[str, Any] = row.masks
        if self._complete_mask:
            by_type = {name: self._complete_mask(mask, len(row.positions)) for name, mask in by_type.items()}
        hidden: Tensor = self.drafter(tapped, blocks, row.positions, by_type, run)
        return hidden

    def _add(self, sent: Tensor, features: Features, *, layout: parcel.Layout, train: bool) -> None:
        row: _RowTensors = parcel.unpack(sent, layout)
        # Held-out rows also run with gradients on, which spares compiling everything a second time.
        hidden = self._hidden(row, features)
        recipe, selector = self._run.train, self.drafter.candidate_selector
        # On this thread: autograd's one thread per device would queue replicas behind each other.
        with torch.autograd.set_multithreading_enabled(False):
            totals, gradient = block_loss(
                hidden.detach(),
                self._scoring_head,
                row.labels,
                row.weights,
                chunk=self._run.runtime.loss_chunk,
                with_gradient=train,
                score=self._score if selector is None else partial(self._score_candidates, selector.top_k),
                dpace_alpha=recipe.dpace_alpha if recipe.slot_weights == "dpace" else None,
                select=None if selector is None else partial(self._select, row),
                teacher_gradients=self._teacher_gradients(row, features)
                if train and recipe.distillation
                else None,
            )
            self.totals += totals
            if train:
                hidden.backward(gradient)

    def _score_candidates(self, top_k: int, *chunk: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._score(*chunk, top_k)

    def _select(self, row: _RowTensors, states: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        arguments = states, self._head, row.predecessors, candidates, row.labels.flatten().detach()
        scored: tuple[Tensor, Tensor] = self._compiler.run(
            Selector.score, self.drafter.candidate_selector, *arguments
        )
        return scored

    def _teacher_gradients(self, row: _RowTensors, features: Features) -> Tensor:
        """They are computed once a token, however many blocks cover it."""
        states = features.tapped[:, self.drafter.config.tapped_size :].contiguous()
        *_, gradients = score_states(
            states,
            self._scoring_head,
            row.input_ids.roll(-1),
            torch.full((len(states),), self._run.train.distillation, device=self.device),
            chunk=self._run.runtime.loss_chunk,
            with_gradient=True,
            score=self._score,
        )
        # The target predicts the label of slot k from the position before it.
        positions = row.anchors[:, None] + torch.arange(row.labels.shape[1], device=self.device)
        return gradients.index_select(0, positions.flatten().clamp(max=len(states) - 1))

    def gradients(self) -> dict[str, Tensor]:
        return {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for name, parameter in self.drafter.named_parameters()
        }

    def reset(self) -> None:
        self.totals.zero_()
        if self._graphs or self._compiler.uses_cuda_graphs:
            # Autograd would adopt a graph's output as `.grad`, and the next replay would overwrite it.
            gradients = list(self.gradients().values())
            torch._foreach_zero_(gradients)
            for parameter, gradient in zip(self.drafter.parameters(), gradients, strict=True):
                parameter.grad = gradient
        else:
            self.drafter.zero_grad()

    def largest_row(self) -> Row:
        tokens = self._run.row_tokens
        anchors = np.linspace(0, tokens - 2, self._run.row_anchors).astype(np.int64)
        return self.pack([Document(np.zeros(tokens, np.int64), np.ones(tokens, np.bool_), anchors)])

    def warm_up(self) -> None:
        """Run the largest row, so that kernels are tuned for it and a lack of memory shows before step 1."""
        row, features = self.largest_row(), self.new_features()
        self.reset()
        for _ in range(2):  # The second time, the first one's gradients are held too.
            self.add_row(row, features, train=True)
        self.reset()
