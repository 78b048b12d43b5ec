"""Running the target as far as its last tapped layer, or for distillation to its end.

A document gets a pass of its own and is padded only on the right, so nothing can leak into it, through
attention or through the recurrent state of a linear-attention layer. With `packing`, one pass reads the row.
"""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dflash_train.config import RunConfig
from dflash_train.devices import frozen_on, transfer, upload
from dflash_train.devices.compiling import allow_recompiles_per_device
from dflash_train.devices.graphs import LAUNCH_BOUND_SIZE
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.replica import Features
from dflash_train.drafter.rows import Ints, Row, round_up
from dflash_train.target.graphs import Graphs
from dflash_train.target.loading import decoder_layers, tapped_states
from dflash_train.target.packing import CannotPack, Packer

#: On a GPU, lengths are padded to a multiple of this, so that the target meets few shapes.
LENGTH_STEP = 128
_ATTENTION = "right_padded_sdpa"
#: By their ids, the tensors of a module that go to another device than the rest.
_Places = Mapping[int, torch.device]


class _LastTapReached(Exception):
    pass


class _Taps(threading.local):
    states: dict[int, Tensor]


# Threads on one device share the model and so its hooks; what the hooks collect is the calling thread's.
_taps = _Taps()


def hand_over(source: Tensor, destination: Tensor) -> None:
    """How states go from a target's device to a drafter's."""
    transfer(source, destination)


def _collect(layer: int, is_last: bool, width: int, module: nn.Module, inputs: Any, output: Any) -> None:
    _taps.states[layer] = tapped_states(module, output, width)
    if is_last:
        raise _LastTapReached


def _mask_unless_causal(*, kv_length: int, local_size: int | None = None, **arguments: Any) -> Tensor | None:
    """No mask where a causal one would do, so that SDPA takes its fastest kernel.

    transformers finds that out by reading tensors, which it cannot do while a CUDA graph is recorded.
    """
    if local_size is None or kv_length <= local_size:
        return None
    return sdpa_mask(kv_length=kv_length, local_size=local_size, **arguments)


def layers_run(run: RunConfig, drafter: DrafterConfig) -> int:
    """How many of the target's layers training needs."""
    return drafter.num_target_layers if run.train.distillation else max(drafter.target_layer_ids) + 1


def truncate(model: Any, taps: Sequence[int], whole: bool = False) -> Any:
    """Take `model` apart: its decoder, with hooks on the `taps` and, unless `whole`, no later layer."""
    layers = decoder_layers(model)
    last, width = len(layers) if whole else max(taps), model.config.get_text_config().hidden_size
    for index in set(taps):
        layers[index].register_forward_hook(partial(_collect, index, index == last, width))
    for index in range(last + 1, len(layers)):
        layers[index] = nn.Identity()
    decoder = model.get_decoder()
    if decoder.config._attn_implementation == "sdpa" and decoder.is_backend_compatible():
        AttentionInterface.register(_ATTENTION, sdpa_attention_forward)
        AttentionMaskInterface.register(_ATTENTION, _mask_unless_causal)
        decoder.set_attn_implementation(_ATTENTION)
    return decoder


def copy_to(module: nn.Module, device: torch.device, elsewhere: _Places | None = None) -> Any:
    """A copy whose tensors go straight to `device`, and are shared with `module` if they are there."""

    def placed(tensor: Tensor) -> Tensor:
        return frozen_on(tensor, (elsewhere or {}).get(id(tensor), device))

    moved: dict[int, Any] = {
        id(weight): nn.Parameter(placed(weight), False) for weight in module.parameters()
    }
    moved |= {id(buffer): placed(buffer) for buffer in module.buffers()}
    return copy.deepcopy(module, moved)


def agree(found: Tensor, expected: Tensor) -> bool:
    """Whether two sets of states [S, N] differ by no more than rounding could explain."""
    errors = (found - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    return bool(errors.mean() < torch.finfo(found.dtype).eps ** 0.5)


@contextmanager
def _refusing_failed_compiles() -> Iterator[None]:
    try:
        yield
    except torch._dynamo.exc.TorchDynamoException as error:
        cause = str(error).strip().partition("\n")[0]
        raise CannotPack(f"that attention cannot be compiled for it ({cause})") from error


class TappedTarget:
    """A truncated target on one device, for any number of threads."""

    def __init__(
        self,
        decoder: nn.Module,
        taps: Sequence[int],
        device: torch.device,
        run: RunConfig,
        elsewhere: _Places | None = None,
    ) -> None:
        self.device = device
        #: All that it computes on.
        self.devices: tuple[torch.device, ...] = (device,)
        self._decoder = copy_to(decoder, device, elsewhere)
        self._embedding = self._decoder.get_input_embeddings().weight
        self._taps = taps
        # A target with learned positions has none past its limit, not even for padding.
        limit = getattr(self._decoder.config, "max_position_embeddings", None) or run.data.max_length
        self._longest = max(run.data.max_length, min(limit, round_up(run.data.max_length, LENGTH_STEP)))
        self._pads = device.type == "cuda"
        self._packer: Packer | None = None
        self._graphs: Graphs | None = None
        #: Why packing, which was left to the default, was tried and given up.
        self.unpacked_because: str | None = None
        on_gpu, compiles = device.type == "cuda", run.runtime.compile_mode != "none"
        if fuses := on_gpu and compiles and run.runtime.target_compile:
            # Most of the target's memory traffic, and they compile alike in every architecture.
            self._compile("RMSNorm", "RMSNormGated", "MLP")
        packs = run.runtime.target_packing
        if packs is None:
            is_small = self._embedding.shape[1] <= LAUNCH_BOUND_SIZE
            packs = on_gpu and compiles and is_small and run.runtime.attention != "dense"
        if packs:
            self._try_packing(run, fuses)
        if not self._packer:
            self._record(run)

    def padded_length(self, length: int) -> int:
        if self._packer and self._packer.uses_flex:  # A single tile would be compiled apart.
            return max(round_up(length, LENGTH_STEP), 2 * LENGTH_STEP)
        return min(round_up(length, LENGTH_STEP), self._longest) if self._pads else length

    def computed_tokens(self, row: Row) -> int:
        return sum(self.padded_length(sum(map(len, documents))) for documents in self._passes(row))

    def fill(self, row: Row, features: Features) -> None:
        """Write the target's part of `row` into `features`, which may be on any device."""
        tapped, anchor_embeddings = features.cut_to(row)
        stop = 0
        for documents in self._passes(row):
            start, stop = stop, stop + sum(map(len, documents))
            self._tap(documents, tapped[start:stop])
        tapped[stop:].zero_()  # Padding is masked, but a NaN left there by an earlier row would get through.
        hand_over(self._embedding.index_select(0, upload(row.anchor_ids, self.device)), anchor_embeddings)

    @torch.no_grad()
    def states(self, input_ids: Tensor, out: Tensor | None = None, **inputs: Any) -> Tensor:
        """The joined tapped states [S, T*H] of `input_ids` [S], and the last ones if the decoder is whole."""
        _taps.states, last = {}, []
        with suppress(_LastTapReached):
            last = [self._decoder(input_ids=input_ids[None], use_cache=False, **inputs)[0][0]]
        states, _taps.states = _taps.states, {}
        return torch.cat([*(states[layer] for layer in self._taps), *last], dim=-1, out=out)

    def _passes(self, row: Row) -> list[list[Ints]]:
        documents = [document.input_ids for document in row.documents]
        return [documents] if self._packer else [[ids] for ids in documents]

    def _pass(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        input_ids, positions = inputs
        return self.states(input_ids, out, **(self._packer.inputs(positions) if self._packer else {}))

    def _tap(self, documents: Sequence[Ints], destination: Tensor) -> None:
        inputs = np.concatenate([[ids, np.arange(len(ids))] for ids in documents], axis=1)
        padding = self.padded_length(len(destination)) - len(destination)
        padded = upload(np.pad(inputs, ((0, 0), (0, padding))), self.device)
        if self._graphs is not None:
            self._graphs.replay(padded, destination)
        else:
            hand_over(self._pass(padded)[: len(destination)], destination)

    def _record(self, run: RunConfig) -> None:
        if self.device.type == "cuda" and run.runtime.target_graphs:
            lengths = {self.padded_length(n) for n in range(1, self._longest + 1, LENGTH_STEP)}
            own_workspace = run.runtime.compile_mode == "reduce-overhead"
            self._graphs = Graphs(self._pass, sorted(lengths, reverse=True), self.device, own_workspace)

    def _try_packing(self, run: RunConfig, fuses: bool) -> None:
        """Set all of it up, and keep it if the very path that will train gives the right states."""
        trial = self._trial_documents(run.data.max_length)
        alone = [self.states(upload(ids, self.device)) for ids in trial]
        attention, longest, fused = self._decoder.config._attn_implementation, self._longest, []
        try:
            self._packer = Packer(self._decoder, run.runtime, self.device)
            self._longest = round_up(run.row_tokens, LENGTH_STEP)
            if fuses:  # Packed targets are small, and then their rotary embedding matters too.
                fused = self._compile("Attention")
            with _refusing_failed_compiles():
                self._record(run)
                self._check_packed(trial, alone)
        except CannotPack as refusal:
            if run.runtime.target_packing:
                raise
            self._packer, self._graphs, self._longest = None, None, longest
            self.unpacked_because = refusal.reason
            self._decoder.set_attn_implementation(attention)
            for module in fused:
                del module.forward

    def _trial_documents(self, longest: int) -> list[Ints]:
        """One that crosses a tile, and a short one behind it, in which a leak would show most."""
        generator, sizes = np.random.default_rng(0), (LENGTH_STEP + 2, 16)
        return [generator.integers(len(self._embedding), size=min(size, longest // 2)) for size in sizes]

    def _check_packed(self, documents: Sequence[Ints], alone: Sequence[Tensor]) -> None:
        packed = torch.zeros_like(torch.cat(list(alone)))
        self._tap(documents, packed)
        if not all(map(agree, packed.split(list(map(len, alone))), alone)):
            raise CannotPack("a document then gets other states than it gets alone")

    def _compile(self, *kinds: str) -> list[nn.Module]:
        allow_recompiles_per_device()
        modules = [module for module in self._decoder.modules() if type(module).__name__.endswith(kinds)]
        for module in modules:
            module.forward = torch.compile(module.forward, dynamic=True)
        return modules
