"""The settings of a run: their defaults, their checks, and how they are read from TOML.

Nothing here imports torch, so that a wrong key or value is refused at once.
"""

import dataclasses
import difflib
import math
import os
import re
import tomllib
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from dflash_train.errors import UserError

PRESET_FOLDER = Path(__file__).parent / "presets"

CompileMode = Literal["default", "reduce-overhead", "max-autotune-no-cudagraphs", "none"]
LayerType = Literal["full_attention", "sliding_attention"]
Settings = dict[str, dict[str, Any]]


def _number(
    default: Any, *, least: float | None = None, above: float | None = None, below: float = math.inf
) -> Any:
    return field(default=default, metadata={"least": least, "above": above, "below": below})


@dataclass(frozen=True, kw_only=True)
class TargetConfig:
    """The frozen model that the drafter learns to predict."""

    #: A Hugging Face id or a folder.
    model: str | None = None
    #: In place of `model`: ``model_type`` and other config fields of a target with random weights.
    random: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """What is trained on."""

    files: tuple[str, ...] = ()
    #: Used when there are no `files`: generated token sequences, or the bundled SmolLM2 conversations.
    builtin: Literal["synthetic", "bundled"] | None = None
    synthetic_samples: int = _number(512, least=1)
    held_out_files: tuple[str, ...] = ()
    #: Without `held_out_files`, this many training samples are set aside, but never over a tenth of them.
    held_out_samples: int = _number(256, least=0)
    max_length: int = _number(3072, least=2)
    #: Variables for the chat template, such as ``enable_thinking``.
    template_args: dict[str, Any] | None = None
    skip_bad_records: bool = False
    cache_dir: str | None = None


@dataclass(frozen=True, kw_only=True)
class ShapeConfig:
    """The drafter to build. Sizes that are left out follow from the target."""

    layers: int = _number(5, least=1)
    block_size: int = _number(16, least=2)
    intermediate_size: int | None = _number(None, least=1)
    attention_heads: int | None = _number(None, least=1)
    key_value_heads: int | None = _number(None, least=1)
    head_dim: int | None = _number(None, least=2)
    #: One entry a layer; all full attention when left out.
    layer_types: tuple[LayerType, ...] = ()
    sliding_window: int = _number(2048, least=1)
    rope_theta: float | None = _number(None, above=0)
    target_layer_ids: tuple[int, ...] = ()
    mask_token_id: int | None = _number(None, least=0)
    #: What the final norm's weights start as. Below 1, it tames the first logits of a head with long rows.
    initial_output_scale: float = _number(1.0, above=0)
    #: A drafter folder to fine-tune. Its own shape then replaces every setting above.
    init_from: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The recipe: everything here changes the losses."""

    seed: int = _number(0, least=0, below=2**63)
    #: Samples in one update, over all threads and processes.
    batch_size: int = _number(32, least=1)
    #: The most anchors drawn from one sample.
    anchors: int = _number(512, least=1)
    epochs: float = _number(6.0, above=0)
    #: The length of the run and of its schedule, in place of `epochs`.
    max_steps: int | None = _number(None, least=1)
    learning_rate: float = _number(6e-4, above=0)
    warmup_fraction: float = _number(0.04, least=0, below=1)
    beta1: float = _number(0.9, least=0, below=1)
    beta2: float = _number(0.999, least=0, below=1)
    epsilon: float = _number(1e-8, above=0)
    weight_decay: float = _number(0.0, least=0)
    clip_norm: float = _number(1.0, above=0)
    #: Slot k weighs exp(-(k - 1) / gamma). The default follows the block size: 7 for 16, 4 for 8.
    gamma: float | None = _number(None, above=0)


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig:
    """Where and how the work is done. Beyond rounding, nothing here changes the losses."""

    target_devices: tuple[str, ...] = ()
    drafter_devices: tuple[str, ...] = ()
    #: "auto" is bfloat16 on a GPU and float32 on a CPU. Master weights and moments are always float32.
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    #: "auto" is flex_attention on a GPU and a dense mask on a CPU.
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
    #: The most tokens and anchors in a packed row. At least `data.max_length` and `train.anchors`.
    row_tokens: int | None = _number(None, least=2)
    row_anchors: int | None = _number(None, least=1)
    #: Slots whose logits are held at one time.
    loss_chunk: int = _number(2048, least=2)
    #: Rows that each drafter can have in the making, waiting or in use.
    queue_depth: int = _number(5, least=2)
    #: Seconds that a thread or process waits for another before the run fails.
    timeout: float = _number(3600.0, above=0, below=1e7)
    threadsafe: bool = True


@dataclass(frozen=True, kw_only=True)
class OutputConfig:
    """What is written to the run's folder, and how often. An interval of 0 means only at the end."""

    checkpoint_every: int = _number(1000, least=0)
    keep_checkpoints: int = _number(3, least=1)
    eval_every: int = _number(500, least=0)
    tensorboard: bool = True
    plot: bool = True


@dataclass(frozen=True, kw_only=True)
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
        for key in ("target_devices", "drafter_devices"):
            for name in getattr(self.runtime, key):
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

    def to_settings(self) -> Settings:
        return dataclasses.asdict(self)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "RunConfig":
        """Check every key and value of nested `settings` and fill in the defaults."""
        sections = typing.get_type_hints(cls)
        _refuse_unknown(settings, sections, prefix="")
        return cls(**{name: _section(name, kind, settings.get(name, {})) for name, kind in sections.items()})


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESET_FOLDER.glob("*.toml"))


def read_preset(name: str) -> Settings:
    if name not in preset_names():
        raise UserError(f"there is no preset {name!r}; the presets are {', '.join(preset_names())}")
    return read_settings(PRESET_FOLDER / f"{name}.toml")


def read_settings(path: Path) -> Settings:
    """Read a TOML file, on top of the preset that its ``preset`` key names, if it has one."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the config {path}: {error}") from error
    base = read_preset(settings.pop("preset")) if "preset" in settings else {}
    return merge(base, settings, relative_to=path.parent)


def parse_assignment(text: str) -> Settings:
    """Turn ``table.key=value`` into settings. The value is TOML, or else a bare string."""
    name, equals, value = text.partition("=")
    section, dot, key = name.strip().partition(".")
    if not (equals and dot):
        raise UserError(f"--set takes TABLE.KEY=VALUE, such as train.batch_size=8, not {text!r}")
    try:
        return {section: {key: tomllib.loads(f"value = {value}")["value"]}}
    except tomllib.TOMLDecodeError:
        return {section: {key: value}}


def merge(base: Settings, changes: Mapping[str, Any], *, relative_to: Path = Path()) -> Settings:
    """`base` with `changes` laid over it. Paths become absolute, so that a run resumes from any folder."""
    _refuse_unknown(changes, typing.get_type_hints(RunConfig), prefix="")
    merged = {name: dict(table) for name, table in base.items()}
    for name, table in changes.items():
        if not isinstance(table, Mapping):
            raise UserError(f"{name} must be a table, [{name}], not {table!r}")
        for key, value in table.items():
            if (replaced := _REPLACES.get(f"{name}.{key}")) and replaced not in table:
                merged.get(name, {}).pop(replaced, None)
            merged.setdefault(name, {})[key] = _absolute(f"{name}.{key}", value, relative_to)
    return merged


# Setting the key on the left drops an inherited value of the one on the right.
_REPLACES = {
    "target.model": "random",
    "target.random": "model",
    "data.files": "builtin",
    "data.builtin": "files",
    "train.epochs": "max_steps",
    "drafter.layers": "layer_types",
}
_PATHS = {"data.files", "data.held_out_files", "data.cache_dir", "drafter.init_from"}


def _absolute(name: str, value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_absolute(name, item, folder) for item in value]
    if isinstance(value, str) and (name in _PATHS or name == "target.model"):
        if not value:
            raise UserError(f"{name} is empty")
        path = os.path.abspath(folder / os.path.expanduser(value))
        if name in _PATHS or os.path.isdir(path):
            return path
        if value.startswith((".", "/", "~")):  # No Hugging Face id looks like this.
            raise UserError(f"{name}: there is no folder {path}")
    return value


def _refuse_unknown(keys: Iterable[str], known: Iterable[str], *, prefix: str) -> None:
    names = list(known)
    for key in keys:
        if key not in names:
            close = difflib.get_close_matches(key, names, n=1)
            hint = f"did you mean {prefix}{close[0]}?" if close else f"the known ones are {', '.join(names)}"
            raise UserError(f"unknown setting {prefix}{key}; {hint}")


def _section(name: str, kind: Any, table: Mapping[str, Any]) -> Any:
    hints = typing.get_type_hints(kind)
    _refuse_unknown(table, hints, prefix=f"{name}.")
    bounds = {entry.name: entry.metadata for entry in dataclasses.fields(kind)}
    values = {key: checked(f"{name}.{key}", value, hints[key]) for key, value in table.items()}
    for key, value in values.items():
        if bounds[key] and value is not None:
            _check_bounds(f"{name}.{key}", value, **bounds[key])
    return kind(**values)


def _check_bounds(name: str, value: float, *, least: float | None, above: float | None, below: float) -> None:
    if least is not None and value < least:
        raise UserError(f"{name} must be at least {least}, not {value}")
    if above is not None and value <= above:
        raise UserError(f"{name} must be above {above}, not {value}")
    if value >= below:
        raise UserError(f"{name} must be below {below}, not {value}")


_KIND_NAMES = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "a string",
    dict: "a table",
    tuple: "a list",
}


def checked(name: str, value: Any, hint: Any) -> Any:
    """Return the TOML or JSON `value` as the type `hint`, or raise an error that names it `name`."""
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (types.UnionType, typing.Union):
        return None if value is None else checked(name, value, arguments[0])
    if kind is Literal:
        if value not in arguments:
            raise UserError(f"{name} must be one of {', '.join(arguments)}, not {value!r}")
        return value
    if hint == tuple[str, ...] and isinstance(value, str):
        return (value,)
    if kind is tuple and isinstance(value, list | tuple):
        return tuple(checked(f"{name}[{index}]", item, arguments[0]) for index, item in enumerate(value))
    if kind is float and type(value) is int:
        return float(value)
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        raise UserError(f"{name} must be {_KIND_NAMES[kind]}, not {value!r}")
    return value
