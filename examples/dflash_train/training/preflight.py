"""Everything that can be refused before the target's weights load, and what the run then starts from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_train.config import USUAL_WINDOW, RunConfig
from dflash_train.corpus import Corpus, Subset, load_corpus, matching_corpus
from dflash_train.data.chat import template
from dflash_train.devices import Placement, compute_dtype, explaining_out_of_memory
from dflash_train.devices.links import check_links
from dflash_train.devices.memory import capacity, require_memory
from dflash_train.devices.placement import chain_name
from dflash_train.devices.processes import World
from dflash_train.display import Display
from dflash_train.drafter import export, fp8
from dflash_train.drafter.attention import uses_kernel
from dflash_train.drafter.attention_check import check_kernel
from dflash_train.drafter.config import DFlash2, DrafterConfig
from dflash_train.drafter.model import initial_weights, weight_shapes
from dflash_train.drafter.replica import uses_flex
from dflash_train.errors import UserError
from dflash_train.migrations import former_weights
from dflash_train.output import checkpoint
from dflash_train.output.folder import RunFolder
from dflash_train.output.publishing import check_replaceable
from dflash_train.output.tracking import import_wandb
from dflash_train.target.identity import Identity, difference, identify, weights_digest
from dflash_train.target.loading import check_loadable, check_tappable, load_text_config, load_tokenizer
from dflash_train.target.serving import serving_warning
from dflash_train.target.sizes import size_of
from dflash_train.target.tapping import hand_over, layers_run
from dflash_train.training import rehearsal

_WINDOW_STEP = 64


@dataclass(frozen=True)
class Start:
    drafter: DrafterConfig
    corpus: Corpus
    resumed: checkpoint.Checkpoint | None
    init_from: Path | None
    #: What the chat template gets for today, if it asks.
    date: str | None = None
    target: Identity = field(default_factory=Identity)

    @property
    def step(self) -> int:
        return self.resumed.step if self.resumed else 0

    def weights(self, run: RunConfig) -> dict[str, Tensor]:
        with explaining_out_of_memory(
            "building the drafter", "lower drafter.layers or drafter.intermediate_size"
        ):
            if self.init_from:
                stored = export.load_config(self.init_from)
                fresh = {} if stored == self.drafter else initial_weights(self.drafter, run.train.seed)
                return fresh | export.load_weights(self.init_from, stored)
            return initial_weights(self.drafter, run.train.seed)


def check(
    run: RunConfig,
    folder: RunFolder,
    placement: Placement,
    world: World,
    display: Display,
    ahead: rehearsal.Rehearsal,
    *,
    resume: bool,
) -> Start:
    by_flex = [uses_flex(run.runtime, device) for device in placement.drafters]
    if world.is_leader and folder.holds_results() and not resume:
        raise UserError(f"{folder.path} already holds a run; add --resume, or choose another --output")
    if world.is_leader and run.output.wandb_project:
        import_wandb()
    folder.check_own()
    check_replaceable(folder.drafter, folder)
    target, tokenizer = load_text_config(run.target), load_tokenizer(run.target)
    check_loadable(run.target)
    check_tappable(target)
    if warning := serving_warning(target):
        display.tell(warning)
    resumed = _checkpoint_to_resume(folder, display) if resume else None
    # A run keeps the arguments that it began with.
    begun = folder.read_config().data.template_args if resume and folder.settings.exists() else None
    template.check_arguments(
        tokenizer, [name for name in run.data.template_args or () if name not in (begun or ())]
    )
    if not resumed and run.data.rules > 1 and run.data.date is None and template.reads_date(tokenizer):
        run = replace(run, data=replace(run.data, date=template.today()))
    drafter, init_from = (
        (resumed.drafter, None) if resumed else new_drafter(run, target, tokenizer, display.tell)
    )
    drafter.check_fits(target)
    if len(longest := max(placement.chains, key=len)) > (layers := layers_run(run, drafter)):
        raise UserError(
            f"runtime.target_devices: {chain_name(longest)} has more devices than the {layers} layers that "
            "the target runs"
        )
    if any(by_flex) and drafter.head_dim < 16:
        raise UserError(
            "flex_attention needs a drafter.head_dim of 16 or more; or set runtime.attention=dense"
        )
    if run.runtime.fp8:
        _check_fp8_sizes(drafter)
    _check_memory(run, drafter, placement)
    if rehearses := rehearsal.pays(run, drafter, placement.drafters[0]):
        ahead.start(run, drafter, placement.drafters[0])
    check_links(placement, world, hand_over)
    if not rehearses:
        _check_kernels(run, drafter, placement)

    with display.progress("Reading") as update:
        corpus = load_corpus(run, tokenizer, target.vocab_size, update)
    display.tell(*corpus.notes)
    _check_lengths(corpus, target)
    if rehearses:  # A helper has compiled them meanwhile.
        _check_kernels(run, drafter, placement)
    if drafter.sliding_window and not (run.drafter.sliding_window or resumed or init_from):
        drafter = replace(drafter, sliding_window=window_for(corpus.train))
        display.tell(
            f"Each layer sees the last {drafter.sliding_window:,} tokens, to suit the samples' lengths."
        )
    identity = identify(run.target)
    if resumed:
        _check_same_run(run, identity, resumed, folder, display)
    if resumed and resumed.data_fingerprint != corpus.fingerprint:
        found = matching_corpus(run, tokenizer, target.vocab_size, resumed.data_fingerprint, folder.path)
        if not found:
            raise UserError(
                f"the training data is not what {resumed.folder} was trained on, so it cannot resume"
            )
        run, corpus = found

    start = Start(drafter, corpus, resumed, init_from, run.data.date, identity)
    world.require_same(start.step, "the processes found different checkpoints; give them one shared --output")
    shared = corpus.fingerprint, drafter, run.train, run.output, run.row_tokens, run.row_anchors
    world.require_same(shared, "the processes were given different data or settings")
    return start


def new_drafter(
    run: RunConfig, target: Any, tokenizer: Any, tell: Callable[[str], None]
) -> tuple[DrafterConfig, Path | None]:
    """The drafter that a new run trains, and the folder of its first weights if it is fine-tuned."""
    init_from = None
    if run.drafter.init_from:
        init_from = Path(run.drafter.init_from)
        if RunFolder(init_from).settings.exists():
            init_from = RunFolder(init_from).drafter
        drafter = export.load_config(init_from, _refuse_unread)
        tell(f"Fine-tuning {init_from}. Its own shape is used, whatever the drafter.* settings say.")
        if not drafter.dflash2 and (added := DFlash2.asked_for(run.drafter)):
            drafter = replace(drafter, dflash2=added)
            tell("It gets the convolutions and the selector of DFlash 2, which start out changing nothing.")
    else:
        drafter = DrafterConfig.for_target(run.drafter, target, tokenizer)
        if drafter.target_layer_ids != drafter.served_taps:
            raise UserError(
                "drafter.target_layer_ids must rise, since the servers collect each layer once and in order: "
                f"give {list(drafter.served_taps)}, not {list(drafter.target_layer_ids)}"
            )
    return drafter, init_from


def window_for(samples: Subset) -> int:
    """About the mean position of a trained token, so that half of training is done with the window full."""
    position = np.average(samples.lengths - samples.candidates / 2, weights=samples.candidates)
    return min(USUAL_WINDOW, max(1, round(float(position) / _WINDOW_STEP)) * _WINDOW_STEP)


def _refuse_unread(names: str) -> None:
    raise UserError(
        f"--init-from: its config.json has {names}, which the trainer does not implement and the new drafter "
        "would lack. If no server acts on that, delete it from a copy of the file"
    )


def _check_memory(run: RunConfig, drafter: DrafterConfig, placement: Placement) -> None:
    """By a lower bound, so that nothing is refused that could have run."""
    size = compute_dtype(run.runtime, placement.drafters).itemsize
    parameters, devices = sum(map(math.prod, weight_shapes(drafter).values())), set(placement.drafters)
    slots = min(run.row_anchors, run.row_tokens) * drafter.block_size
    row = run.row_tokens * drafter.tapped_size + run.row_anchors * drafter.hidden_size
    drafting = {}
    for device in devices:
        threads = placement.drafters.count(device)
        state, buffers = 12 * parameters // len(devices), size * threads * run.runtime.queue_depth * row
        needs = {
            "drafter.layers, drafter.intermediate_size or another of its sizes": state,
            "data.max_length, runtime.row_tokens or runtime.queue_depth": buffers,
            "train.anchors or drafter.block_size": size * slots * drafter.intermediate_size,
        }
        require_memory(device, needs)
        # Of several devices, one holds at least an even share of the state, but it may be any.
        drafting[device] = buffers + (state if len(devices) == 1 else 0)
    _check_target_memory(run, drafter, placement, drafting)


def _check_target_memory(
    run: RunConfig, drafter: DrafterConfig, placement: Placement, drafting: dict[torch.device, int]
) -> None:
    """By its weights alone. They are no bound if quantised, nor on a CPU, which can map them from disk."""
    chains = [chain for chain in placement.chains if all(device.type == "cuda" for device in chain)]
    if not chains:
        return
    try:
        size = size_of(run.target)
    except UserError:  # A model's own code may need real tensors. Loading it will tell.
        return
    weights = (
        size.kept(layers_run(run, drafter)) * compute_dtype(run.runtime, placement.target_devices).itemsize
    )
    for chain in () if size.is_quantised else chains:
        beside, total = sum(drafting.get(device, 0) for device in chain), sum(map(capacity, chain))
        if weights + beside > total:
            raise UserError(
                f"the target{' and the drafters need' if beside else ' needs'} at least "
                f"{(weights + beside) / 2**30:,.1f} GiB on {chain_name(chain)}, which has "
                f"{total / 2**30:,.1f}. `dflash-train plan` looks for a layout that fits"
            )


def _check_fp8_sizes(drafter: DrafterConfig) -> None:
    for name in ("hidden_size", "intermediate_size", "head_dim"):
        if (size := getattr(drafter, name)) % fp8.MULTIPLE:
            raise UserError(
                f"runtime.fp8 needs a multiple of {fp8.MULTIPLE} for the drafter's {name}, not {size}"
            )


def _check_kernels(run: RunConfig, drafter: DrafterConfig, placement: Placement) -> None:
    dtype = compute_dtype(run.runtime, placement.drafters)
    for device in dict.fromkeys(placement.drafters):
        if uses_kernel(run.runtime, device, dtype, drafter.head_dim):
            check_kernel(drafter, device, dtype)
        if run.runtime.fp8:
            fp8.check_works(device, dtype)


def _check_same_run(
    run: RunConfig, identity: Identity, resumed: checkpoint.Checkpoint, folder: RunFolder, display: Display
) -> None:
    """By what the checkpoint itself says that it came from, or else by the run's settings."""
    if resumed.origin:
        earlier = Identity(*resumed.origin["target"])
        if changes := run.changes_from(resumed.origin["settings"]):
            raise UserError(changes[0])
    elif not folder.settings.exists():
        raise UserError(
            f"without {folder.settings}, nothing says what {resumed.folder} was trained against; "
            "put that file back"
        )
    elif not (earlier := Identity(*folder.read_target())).weights:
        earlier = Identity(
            former_weights(folder.read_config().target, run.target, weights_digest, display.tell)
        )
    if change := difference(earlier, identity, run.target):
        raise UserError(
            f"cannot resume with target.model = {run.target.model!r}: {change}. "
            "To adapt the drafter to it, use --init-from and another --output"
        )


def _checkpoint_to_resume(folder: RunFolder, display: Display) -> checkpoint.Checkpoint | None:
    resumed = checkpoint.find_latest(folder.checkpoints, display.tell)
    if resumed:
        display.tell(f"Resuming after step {resumed.step}.")
    elif folder.drafter.exists():
        raise UserError(
            f"{folder.path} holds a drafter but no checkpoint; use --init-from and another --output"
        )
    else:
        display.tell(f"{folder.path} holds no checkpoint yet; starting from step 0.")
    return resumed


def _check_lengths(corpus: Corpus, target: Any) -> None:
    longest = max(corpus.train.lengths.max(), corpus.held_out.lengths.max(initial=0))
    limit = getattr(target, "max_position_embeddings", None)
    if limit and longest > limit:
        raise UserError(
            f"a sample has {longest} tokens, but the target reads at most {limit}; lower data.max_length"
        )
