"""Running the target as far as its last tapped layer, one document at a time.

A document is never packed with another and is padded only on the right, so nothing can leak into it,
through attention or through the recurrent state of a linear-attention layer.
"""

import copy
import itertools
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dflash_train.config import RunConfig
from dflash_train.devices import Mark, frozen_on, transfer, upload
from dflash_train.devices.compiling import allow_recompiles_per_device
from dflash_train.drafter.replica import Features
from dflash_train.drafter.rows import Ints, Row, round_up
from dflash_train.errors import UserError
from dflash_train.target.loading import decoder_layers

#: On a GPU, lengths are padded to a multiple of this, so that the target meets few shapes.
LENGTH_STEP = 128
_ATTENTION = "right_padded_sdpa"


class _LastTapReached(Exception):
    pass


class _Taps(threading.local):
    states: dict[int, Tensor]


# Threads on one device share the model and so its hooks; what the hooks collect is the calling thread's.
_taps = _Taps()


def _collect(layer: int, is_last: bool, module: nn.Module, inputs: Any, output: Any) -> None:
    _taps.states[layer] = (output[0] if isinstance(output, tuple) else output)[0]
    if is_last:
        raise _LastTapReached


def _mask_unless_causal(*, kv_length: int, local_size: int | None = None, **arguments: Any) -> Tensor | None:
    """No mask where a causal one would do, so that SDPA takes its fastest kernel.

    transformers finds that out by reading tensors, which it cannot do while a CUDA graph is recorded.
    """
    if local_size is None or kv_length <= local_size:
        return None
    return sdpa_mask(kv_length=kv_length, local_size=local_size, **arguments)


def truncate(model: Any, taps: Sequence[int]) -> Any:
    """Take `model` apart: return its decoder, with hooks on the `taps` and no layer after the last."""
    layers = decoder_layers(model)
    for index in set(taps):
        layers[index].register_forward_hook(partial(_collect, index, index == max(taps)))
    for index in range(max(taps) + 1, len(layers)):
        layers[index] = nn.Identity()
    decoder = model.get_decoder()
    if decoder.config._attn_implementation == "sdpa" and decoder.is_backend_compatible():
        AttentionInterface.register(_ATTENTION, sdpa_attention_forward)
        AttentionMaskInterface.register(_ATTENTION, _mask_unless_causal)
        decoder.set_attn_implementation(_ATTENTION)
    return decoder


def _copy_to(decoder: nn.Module, device: torch.device) -> Any:
    """A copy whose tensors go straight to `device`, and are shared with `decoder` if they are there."""
    moved: dict[int, Any] = {
        id(weight): nn.Parameter(frozen_on(weight, device), False) for weight in decoder.parameters()
    }
    moved |= {id(buffer): frozen_on(buffer, device) for buffer in decoder.buffers()}
    return copy.deepcopy(decoder, moved)


class TappedTarget:
    """A truncated target on one device, for any number of threads."""

    def __init__(self, decoder: nn.Module, taps: Sequence[int], device: torch.device, run: RunConfig) -> None:
        self.device = device
        self._decoder = _copy_to(decoder, device)
        self._embedding = self._decoder.get_input_embeddings().weight
        self._taps = taps
        # A target with learned positions has none past its limit, not even for padding.
        limit = getattr(self._decoder.config, "max_position_embeddings", None) or run.data.max_length
        self._longest = max(run.data.max_length, min(limit, round_up(run.data.max_length, LENGTH_STEP)))
        self._graphs: _Graphs | None = None
        if device.type == "cuda":
            if run.runtime.target_compile and run.runtime.compile_mode != "none":
                self._compile_small_modules()
            if run.runtime.target_graphs:
                lengths = {self.padded_length(n) for n in range(1, self._longest + 1, LENGTH_STEP)}
                own_workspace = run.runtime.compile_mode == "reduce-overhead"
                self._graphs = _Graphs(self, sorted(lengths, reverse=True), own_workspace)

    def padded_length(self, length: int) -> int:
        return min(round_up(length, LENGTH_STEP), self._longest) if self.device.type == "cuda" else length

    def fill(self, row: Row, features: Features) -> None:
        """Write the target's part of `row` into `features`, which may be on any device."""
        tapped, anchor_embeddings = features.cut_to(row)
        stops = itertools.accumulate(len(document.input_ids) for document in row.documents)
        for document, stop in zip(row.documents, stops, strict=True):
            self._tap(document.input_ids, tapped[stop - len(document.input_ids) : stop])
        tapped[stop:].zero_()  # Padding is masked, but a NaN left there by an earlier row would get through.
        transfer(self._embedding.index_select(0, upload(row.anchor_ids, self.device)), anchor_embeddings)

    @torch.no_grad()
    def states(self, input_ids: Tensor, out: Tensor | None = None) -> Tensor:
        """The joined tapped states [S, T*H] of `input_ids` [S]."""
        _taps.states = {}
        with suppress(_LastTapReached):
            self._decoder(input_ids=input_ids[None], use_cache=False)
        states, _taps.states = _taps.states, {}
        return torch.cat([states[layer] for layer in self._taps], dim=-1, out=out)

    def _tap(self, input_ids: Ints, destination: Tensor) -> None:
        padded = upload(
            np.pad(input_ids, (0, self.padded_length(len(input_ids)) - len(input_ids))), self.device
        )
        if self._graphs is not None:
            self._graphs.replay(padded, destination)
        else:
            transfer(self.states(padded)[: len(input_ids)], destination)

    def _compile_small_modules(self) -> None:
        """Norms and MLPs are most of the target's memory traffic, and compile alike in every architecture."""
        allow_recompiles_per_device()
        for module in self._decoder.modules():
            if type(module).__name__.endswith(("RMSNorm", "RMSNormGated", "MLP")):
                module.forward = torch.compile(module.forward, dynamic=True)


class _Graphs:
    """The target's pass recorded for each padded length. A replay costs the host one launch, not thousands.

    They are recorded before any worker starts, longest first, and share their memory, input and output.
    """

    def __init__(self, target: TappedTarget, lengths: Sequence[int], own_workspace: bool) -> None:
        self._device = target.device
        # Orders replays, which must not overlap. Held while they are queued, and never with another lock.
        self._lock = threading.Lock()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        stream = torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            self._input = torch.zeros(lengths[0], dtype=torch.int64, device=self._device)
            self._output = target.states(self._input)
            for length in lengths[1:]:  # Compiling and tuning cannot happen while a graph is recorded.
                target.states(self._input[:length])
            # A graph holds the address of cuBLAS's workspace, which reduce-overhead frees when it records.
            # With none cached now, theirs comes from their own pool, and lasts as long as they do.
            if own_workspace:
                torch._C._cuda_clearCublasWorkspaces()
            pool = torch.cuda.graph_pool_handle()
            for length in lengths:
                self._graphs[length] = torch.cuda.CUDAGraph()
                try:
                    with torch.cuda.graph(self._graphs[length], pool=pool, stream=stream):
                        target.states(self._input[:length], out=self._output[:length])
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    raise UserError(
                        f"this target cannot be recorded as a CUDA graph; "
                        f"set runtime.target_graphs=false ({error})"
                    ) from error
            if own_workspace:
                torch._C._cuda_clearCublasWorkspaces()
            self._free = Mark(self._device)

    def replay(self, input_ids: Tensor, destination: Tensor) -> None:
        with self._lock:
            self._free.hold_stream()
            self._input[: len(input_ids)].copy_(input_ids)
            self._graphs[len(input_ids)].replay()
            transfer(self._output[: len(destination)], destination)
            self._free = Mark(self._device)
