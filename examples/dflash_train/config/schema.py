"""Every setting of a run, with its default and its limits."""

import dataclasses
import datetime
import json
import os
import re
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from dflash_train.config.checks import STRICT, as_field, naming
from dflash_train.errors import UserError

CompileMode = Literal["default", "reduce-overhead", "max-autotune-no-cudagraphs", "none"]
LayerType = Literal["full_attention", "sliding_attention"]
Settings = dict[str, dict[str, Any]]
#: That of the published drafters.
USUAL_WINDOW = 2048
# The upper limits lie far beyond any real run. They stop a slip of the keyboard before it fills the memory.
MOST_IN_A_BLOCK = 1024
Count = Annotated[int, Field(ge=1, le=1 << 22)]
TwoOrMore = Annotated[int, Field(ge=2, le=1 << 22)]
Layers = Annotated[int, Field(ge=1, le=256)]
Positive = Annotated[float, Field(gt=0, le=1e30)]
Devices = Annotated[tuple[str, ...], Field(max_length=256)]
Day = Annotated[str, AfterValidator(lambda text: datetime.date.fromisoformat(text).isoformat())]
#: TOML's dates become text, as which the run's folder would store them.
JsonTable = Annotated[
    dict[str, Any], AfterValidator(lambda table: json.loads(json.dumps(table, default=str)))
]
Fraction = Annotated[float, Field(ge=0, lt=1)]
_MAY_CHANGE_ON_RESUME = {
    "train.max_steps",
    "train.epochs",
    "drafter.init_from",
    "drafter.initial_output_scale",
}


@dataclass(frozen=True, kw_only=True, config=STRICT)
class TargetConfig:
    """The frozen model that the drafter learns to predict."""

    #: A Hugging Face id or a folder.
    model: str | None = None
    #: In place of `model`: ``model_type`` and other config fields of a target with random weights.
    random: JsonTable | None = None
    #: Run the code that comes with `model`.
    trust_remote_code: bool = False
    #: A Jinja file, in place of the tokenizer's own template.
    chat_template: str | None = None

    @property
    def hub_name(self) -> str | None:
        """The `model`, unless that is a folder."""
        return None if self.model is None or os.path.isabs(self.model) else self.model


@dataclass(frozen=True, kw_only=True, config=STRICT)
class DataConfig:
    """What is trained on."""

    #: Files, folders, or names of Hub data sets.
    files: tuple[str, ...] = ()
    #: The keys of a record's question and answer, where they are none of the usual ones.
    question_column: str | None = None
    answer_column: str | None = None
    #: Used when there are no `files`: generated token sequences, or the bundled SmolLM2 conversations.
    builtin: Literal["synthetic", "bundled"] | None = None
    synthetic_samples: Count = 512
    held_out_files: tuple[str, ...] = ()
    #: Without `held_out_files`, whole conversations of up to this many samples, or a tenth, are set aside.
    held_out_samples: NonNegativeInt = 256
    max_length: TwoOrMore = 3072
    #: Variables for the chat template, such as ``enable_thinking``.
    template_args: JsonTable | None = None
    #: What the chat template gets for today. `train` sets it to the day on which the run starts.
    date: Day | None = None
    #: The version of the rules by which records become samples. A run keeps the one that it began with.
    rules: Literal[1, 2, 3] = 3
    #: Count any weight but 0 as 1. Otherwise a record with such a weight is bad.
    round_weights: bool = False
    skip_bad_records: bool = False
    cache_dir: str | None = None


@dataclass(frozen=True, kw_only=True, config=STRICT)
class ShapeConfig:
    """The drafter to build. Sizes that are left out follow from the target."""

    #: "dflash2" adds convolutions and a selector, also to a DFlash drafter that is given as `init_from`.
    architecture: Literal["dflash", "dflash2"] = "dflash"
    conv_kernel_size: Count = 2
    conv_group_size: Count = 16
    selector_rank: Count = 256
    selector_top_k: TwoOrMore = 16
    layers: Layers = 5
    block_size: Annotated[int, Field(ge=2, le=MOST_IN_A_BLOCK)] = 16
    intermediate_size: Count | None = None
    attention_heads: Count | None = None
    key_value_heads: Count | None = None
    head_dim: TwoOrMore | None = None
    #: One entry a layer. When it is left out, all are of the one `layer_type`.
    layer_types: tuple[LayerType, ...] = ()
    layer_type: LayerType = "full_attention"
    #: With None it follows the data, so that training meets every distance that the drafter will see.
    sliding_window: Annotated[int, Field(ge=1, le=1 << 30)] | None = USUAL_WINDOW
    #: Let a slot of a sliding layer see its whole block, as those of full layers do.
    two_way: bool = False
    rope_theta: Positive | None = None
    target_layer_ids: tuple[int, ...] = ()
    mask_token_id: NonNegativeInt | None = None
    #: What the final norm's weights start as. By default 1, or less for a head with long rows.
    initial_output_scale: Annotated[float, Field(gt=0, le=100)] | None = None
    #: A drafter folder to fine-tune. Its own shape then replaces the settings from `layers` on.
    init_from: str | None = None


@dataclass(frozen=True, kw_only=True, config=STRICT)
class TrainConfig:
    """The recipe: everything here changes the losses."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    #: Samples in one update, over all threads and processes.
    batch_size: Annotated[int, Field(ge=1, le=1 << 14)] = 32
    #: The most anchors drawn from one sample.
    anchors: Count = 512
    epochs: Annotated[float, Field(gt=0, le=1e6)] = 6.0
    #: The length of the run and of its schedule, in place of `epochs`.
    max_steps: Annotated[int, Field(ge=1, le=1 << 40)] | None = None
    learning_rate: Annotated[float, Field(gt=0, le=100)] = 6e-4
    warmup_fraction: Fraction = 0.04
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: Positive = 1e-8
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0.0
    clip_norm: Positive = 1.0
    #: Slot k weighs exp(-(k - 1) / gamma). The default follows the block size: 7 for 16, 4 for 8.
    gamma: Positive | None = None
    #: "dpace" weighs a slot by what it adds to the expected acceptance length, and not by `gamma`.
    slot_weights: Literal["decay", "dpace"] = "decay"
    #: The least chance of acceptance that D-PACE assumes for a slot.
    dpace_alpha: Annotated[float, Field(gt=0, le=1)] = 0.5
    #: The share of each slot's label that is the target's distribution, and not the data's token.
    distillation: Annotated[float, Field(ge=0, le=1)] = 0.0
    #: The chance that a rare token of a prompt is replaced throughout its sample, anew in each epoch.
    renaming: Annotated[float, Field(ge=0, le=1)] = 0.0
    #: "muon" updates the matrices by Muon, at the same rate and decay, and the rest by AdamW.
    optimiser: Literal["adamw", "muon"] = "adamw"


@dataclass(frozen=True, kw_only=True, config=STRICT)
class RuntimeConfig:
    """Where and how the work is done. Beyond rounding, nothing here changes the losses."""

    #: An entry such as ``cuda:0+cuda:1`` splits a target over those devices, and has a thread for each.
    target_devices: Devices = ()
    drafter_devices: Devices = ()
    #: "auto" is bfloat16 on a GPU and float32 on a CPU. Master weights and moments are always float32.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    #: Round the operands of the drafter's large matrix products to FP8.
    fp8: bool = False
    #: "auto" is a dense mask on a CPU. On a GPU it is flex_attention, unless `uses_kernel` holds.
    attention: Literal["auto", "flex", "dense"] = "auto"
    #: How flex_attention's block lists are made: straight from the anchors, or from the whole grid.
    block_lists: Literal["direct", "create_block_mask"] = "direct"
    compile_mode: CompileMode = "default"
    #: The torch.compile backend on a CPU. "aot_eager" starts sooner and needs no C++ compiler.
    cpu_backend: Literal["inductor", "aot_eager"] = "inductor"
    #: Replay the target from CUDA graphs, one for each padded length.
    target_graphs: bool = True
    #: Compile the target's norms and MLPs on a GPU.
    target_compile: bool = True
    #: Run the target once for a whole row, and not once for each of its documents. By default: on a GPU, for
    #: a small target that allows it.
    target_packing: bool | None = None
    #: Replay a drafter's work on a whole row from a CUDA graph. By default: on a GPU, for a small drafter.
    drafter_graphs: bool | None = None
    #: The most tokens and anchors in a packed row. At least `data.max_length` and `train.anchors`.
    row_tokens: TwoOrMore | None = None
    row_anchors: Count | None = None
    #: Slots whose logits are held at one time.
    loss_chunk: TwoOrMore = 2048
    #: Rows that each drafter can have in the making, waiting or in use.
    queue_depth: Annotated[int, Field(ge=2, le=256)] = 5
    #: Seconds that a thread or process waits for another before the run fails.
    timeout: Annotated[float, Field(gt=0, lt=1e7)] = 3600.0
    threadsafe: bool = True

    @property
    def streams_are_shared(self) -> bool:
        """torch hands out a device's 32 streams in turn, so further threads get one that is in use."""
        return sum(1 + entry.count("+") for entry in self.target_devices + self.drafter_devices) > 32


@dataclass(frozen=True, kw_only=True, config=STRICT)
class OutputConfig:
    """What is written to the run's folder, and how often. An interval of 0 means only at the end."""

    checkpoint_every: NonNegativeInt = 1000
    #: Also save once this long has passed since the last checkpoint. 0 means never.
    checkpoint_minutes: NonNegativeFloat = 30.0
    keep_checkpoints: PositiveInt = 3
    #: Beside those, keep the checkpoint with the highest held-out acceptance.
    keep_best: bool = True
    eval_every: NonNegativeInt = 500
    tensorboard: bool = True
    plot: bool = True
    #: Also log the metrics to this project of Weights & Biases.
    wandb_project: str | None = None
    #: The target's name on the Hub, for the model card, if `target.model` is a folder.
    base_model: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All settings; each field is a table of the TOML file."""

    target: TargetConfig
    data: DataConfig
    drafter: ShapeConfig
    train: TrainConfig
    runtime: RuntimeConfig
    output: OutputConfig

    def __post_init__(self) -> None:
        if (self.target.model is None) == (self.target.random is None):
            raise UserError(
                "name one target: --target, or either target.model or target.random in the config"
            )
        if not self.data.files and self.data.builtin is None:
            raise UserError("there is nothing to train on: give --data FILE, or data.files in the config")
        if self.drafter.layer_types and len(self.drafter.layer_types) != self.drafter.layers:
            raise UserError(
                f"drafter.layer_types has {len(self.drafter.layer_types)} entries, "
                f"but drafter.layers is {self.drafter.layers}"
            )
        if self.runtime.drafter_graphs and self.runtime.compile_mode == "reduce-overhead":
            raise UserError("runtime.drafter_graphs and reduce-overhead both record CUDA graphs; choose one")
        if self.runtime.drafter_graphs and self.runtime.streams_are_shared:
            raise UserError("runtime.drafter_graphs needs a stream for each thread, so at most 32 threads")
        if self.runtime.target_packing and any("+" in entry for entry in self.runtime.target_devices):
            raise UserError("a split target reads one document at a time; unset runtime.target_packing")
        stages = [name for entry in self.runtime.target_devices for name in entry.split("+")]
        for key, names in (("target_devices", stages), ("drafter_devices", self.runtime.drafter_devices)):
            for name in names:
                if not re.fullmatch(r"cpu(:[1-9]?[0-9])?|cuda(:(0|[1-9][0-9]*))?", name):
                    raise UserError(
                        f"runtime.{key}: {name!r} is not a device; use cuda, cuda:N, cpu, or cpu:0 to cpu:99"
                    )

    @property
    def row_tokens(self) -> int:
        return max(self.runtime.row_tokens or 0, self.data.max_length)

    @property
    def row_anchors(self) -> int:
        return max(self.runtime.row_anchors or 0, self.train.anchors)

    def kept_on_resume(self) -> dict[str, Any]:
        """The settings, as JSON has them, that a resumed run must keep. Its target and data go by content."""
        settings = json.loads(json.dumps(self.to_settings()))
        named = {
            f"{table}.{key}": value
            for table in ("drafter", "train")
            for key, value in settings[table].items()
        }
        kept = {name: value for name, value in named.items() if name not in _MAY_CHANGE_ON_RESUME}
        return {"target.random": settings["target"]["random"], **kept}

    def changes_from(self, kept: Mapping[str, Any]) -> list[str]:
        """A complaint for each setting that differs from what an earlier run `kept_on_resume`."""
        return [
            f"cannot resume with {name} = {value!r}: the run was started with {kept[name]!r}"
            for name, value in self.kept_on_resume().items()
            if kept.get(name, value) != value
        ]

    def to_settings(self) -> Settings:
        return dataclasses.asdict(self)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "RunConfig":
        """Check every key and value of nested `settings` and fill in the defaults."""
        sections = typing.get_type_hints(cls)
        return cls(**{name: _section(name, kind, settings.get(name, {})) for name, kind in sections.items()})


def _section(name: str, kind: Any, table: Mapping[str, Any]) -> Any:
    hints = typing.get_type_hints(kind)
    with naming(name, hints):
        return kind(**{key: as_field(value, hints.get(key)) for key, value in table.items()})
