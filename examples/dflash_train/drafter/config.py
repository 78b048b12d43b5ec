"""The drafter's shape, and its form in a published ``config.json``."""

import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from dflash_train.config import MOST_IN_A_BLOCK, USUAL_WINDOW, Count, Layers, LayerType, ShapeConfig, checked
from dflash_train.errors import UserError

_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "num_target_layers",
)
_DFLASH2_CLASS = "DFlash2DraftModel"
_TABLES = ("dflash_config", "rope_scaling", "rope_parameters")
# What transformers writes into every config, and what is written again from the other fields.
_INCIDENTAL = {
    "_name_or_path", "architectures", "attention_dropout", "auto_map", "chunk_size_feed_forward", "dtype",
    "id2label", "initializer_range", "is_encoder_decoder", "label2id", "max_window_layers", "model_type",
    "num_hidden_layers", "output_attentions", "output_hidden_states", "problem_type", "return_dict",
    "tie_word_embeddings", "torch_dtype", "transformers_version", "use_cache", "use_sliding_window",
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class DFlash2:
    """The sizes of what DFlash 2 adds, named as in ``dflash_config`` and in the settings."""

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int

    @classmethod
    def read(cls, table: Mapping[str, Any]) -> "DFlash2":
        return cls(**{entry.name: checked(entry.name, table.get(entry.name), Count) for entry in fields(cls)})

    @classmethod
    def asked_for(cls, shape: ShapeConfig) -> "DFlash2 | None":
        return cls.read(asdict(shape)) if shape.architecture == "dflash2" else None


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """Fields are named as in ``config.json``."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    block_size: int
    layer_types: tuple[LayerType, ...]
    #: Counts the query itself. None unless some layer slides.
    sliding_window: int | None = None
    mask_token_id: int
    #: Target layers whose output is tapped, counted from 0.
    target_layer_ids: tuple[int, ...]
    #: The depth of the target, not the number of taps.
    num_target_layers: int
    rope_theta: float
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 40960
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    #: Whether a slot of a sliding layer sees the later slots of its block. Published as is_causal = false.
    two_way: bool = False
    dflash2: DFlash2 | None = None

    def __post_init__(self) -> None:
        for name in _SIZES:
            if getattr(self, name) < 1:
                raise UserError(f"the drafter's {name} must be at least 1, not {getattr(self, name)}")
        if not 2 <= self.block_size <= MOST_IN_A_BLOCK:
            raise UserError(
                f"the drafter's block_size must lie in 2..{MOST_IN_A_BLOCK}, not {self.block_size}"
            )
        if self.num_attention_heads % self.num_key_value_heads:
            raise UserError(
                f"drafter.attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"drafter.key_value_heads ({self.num_key_value_heads})"
            )
        if self.head_dim % 2:
            raise UserError(f"drafter.head_dim must be even, not {self.head_dim}")
        if not 0 <= self.mask_token_id < self.vocab_size:
            raise UserError(
                f"drafter.mask_token_id ({self.mask_token_id}) is outside the target's "
                f"{self.vocab_size} embedding rows"
            )
        if "sliding_attention" in self.layer_types and not self.sliding_window:
            raise UserError("the drafter has sliding layers but no sliding_window")
        # What transformers reports for the last layer has passed the final norm, so that loaders would
        # disagree on what the drafter is fed.
        if not self.target_layer_ids or not all(
            0 <= layer < self.num_target_layers - 1 for layer in self.target_layer_ids
        ):
            raise UserError(
                f"drafter.target_layer_ids must lie in 0..{self.num_target_layers - 2} (the target has "
                f"{self.num_target_layers} layers and its last is never tapped), "
                f"not {list(self.target_layer_ids)}"
            )
        if self.dflash2:
            self._check_sizes(self.dflash2)

    def _check_sizes(self, sizes: DFlash2) -> None:
        if self.hidden_size % sizes.conv_group_size:
            raise UserError(
                f"drafter.conv_group_size ({sizes.conv_group_size}) must divide "
                f"the hidden size, {self.hidden_size}"
            )
        for name, limit, most in (
            ("conv_kernel_size", "block size", self.block_size),
            ("selector_top_k", "vocabulary", self.vocab_size),
        ):
            if getattr(sizes, name) > most:
                raise UserError(f"drafter.{name} ({getattr(sizes, name)}) is above the {limit}, {most}")

    @property
    def num_hidden_layers(self) -> int:
        return len(self.layer_types)

    @property
    def tapped_size(self) -> int:
        """The width of the tapped states once they are joined."""
        return len(self.target_layer_ids) * self.hidden_size

    @property
    def served_taps(self) -> tuple[int, ...]:
        """What vLLM and SGLang collect: each tapped layer once, in order, whatever the config lists."""
        return tuple(sorted(set(self.target_layer_ids)))

    def window(self, layer_type: LayerType) -> int | None:
        return self.sliding_window if layer_type == "sliding_attention" else None

    @property
    def is_causal(self) -> bool | None:
        """Whether a slot is kept from the later ones of its block. None if the layers differ in that."""
        return _is_causal(self.layer_types, self.two_way)

    def check_fits(self, target: Any) -> None:
        """Refuse a target, given by its text config, that this drafter was not made for."""
        for name, ours, theirs in (
            ("hidden size", self.hidden_size, target.hidden_size),
            ("vocabulary", self.vocab_size, target.vocab_size),
            ("number of layers", self.num_target_layers, target.num_hidden_layers),
        ):
            if ours != theirs:
                raise UserError(f"the drafter was made for a target whose {name} is {ours}, not {theirs}")

    def to_published(self, dtype: str) -> dict[str, Any]:
        """The fields that the authors' loader and the servers read; some go in two places."""
        return {
            "architectures": [_DFLASH2_CLASS if self.dflash2 else "DFlashDraftModel"],
            "model_type": "qwen3",
            **{name: getattr(self, name) for name in _SIZES},
            "block_size": self.block_size,
            "dflash_config": {
                "block_size": self.block_size,
                "mask_token_id": self.mask_token_id,
                "target_layer_ids": list(self.target_layer_ids),
                **(asdict(self.dflash2) if self.dflash2 else {}),
            },
            # Left out, it makes sliding layers causal in vLLM and SGLang, but not in llama.cpp.
            **({"is_causal": self.is_causal} if self.two_way or self.is_causal else {}),
            "num_hidden_layers": self.num_hidden_layers,
            "layer_types": list(self.layer_types),
            "use_sliding_window": self.sliding_window is not None,
            "sliding_window": self.sliding_window,
            "max_window_layers": self.num_hidden_layers,
            "rope_theta": self.rope_theta,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "max_position_embeddings": self.max_position_embeddings,
            "hidden_act": "silu",
            "rms_norm_eps": self.rms_norm_eps,
            "attention_bias": False,
            "attention_dropout": 0.0,
            "tie_word_embeddings": False,
            "initializer_range": 0.02,
            "dtype": dtype,
            "bos_token_id": self.bos_token_id,
            "eos_token_id": self.eos_token_id,
            "pad_token_id": self.pad_token_id,
        }

    @classmethod
    def from_published(cls, published: Mapping[str, Any]) -> "DrafterConfig":
        if not isinstance(published.get("dflash_config"), Mapping):
            raise UserError("it has no dflash_config, so it is not a DFlash drafter")
        rope = {**(published.get("rope_parameters") or {}), **(published.get("rope_scaling") or {})}
        found = {**published, **rope, **published["dflash_config"]}
        layers = checked("num_hidden_layers", found.get("num_hidden_layers"), Layers)
        found["layer_types"] = found.get("layer_types") or ["full_attention"] * layers
        if "sliding_attention" not in found["layer_types"]:
            found["sliding_window"] = None
        found["two_way"] = published.get("is_causal") is False and "sliding_attention" in found["layer_types"]
        _refuse_variants(
            published, _supported(found["layer_types"], found.get("sliding_window"), found["two_way"])
        )
        if "target_layer_ids" not in found:
            depth = checked("num_target_layers", found.get("num_target_layers"), int)
            found["target_layer_ids"] = _spread_taps(layers, depth)
        found["eos_token_id"] = _first(found.get("eos_token_id"))
        hints = typing.get_type_hints(cls)
        del hints["dflash2"]
        classes = checked("architectures", published.get("architectures") or [], tuple[str, ...])
        return cls(
            **{name: checked(name, found.get(name, getattr(cls, name, None)), hints[name]) for name in hints},
            dflash2=DFlash2.read(found) if _DFLASH2_CLASS in classes else None,
        )

    @classmethod
    def for_target(cls, shape: ShapeConfig, target: Any, tokenizer: Any) -> "DrafterConfig":
        """Fill in what `shape` leaves open, from the target's text config and its tokenizer (or None).

        Only widths carry over from the target. Its head layout, layer types and rotary scheme may be
        ones that the drafter's loaders do not implement.
        """
        hidden = target.hidden_size
        head_dim = shape.head_dim or (128 if hidden >= 1024 else 64 if hidden >= 128 else 16)
        heads = shape.attention_heads or max(1, min(32, hidden // head_dim))
        layer_types = shape.layer_types or (shape.layer_type,) * shape.layers
        slides = "sliding_attention" in layer_types
        mask_token_id = shape.mask_token_id
        return cls(
            hidden_size=hidden,
            intermediate_size=shape.intermediate_size or _mlp_width(target),
            num_attention_heads=heads,
            num_key_value_heads=shape.key_value_heads
            or heads // next(n for n in (4, 3, 2, 1) if heads % n == 0),
            head_dim=head_dim,
            vocab_size=target.vocab_size,
            block_size=shape.block_size,
            layer_types=layer_types,
            sliding_window=(shape.sliding_window or USUAL_WINDOW) if slides else None,
            two_way=shape.two_way and slides,
            mask_token_id=_spare_token(tokenizer, target.vocab_size)
            if mask_token_id is None
            else mask_token_id,
            target_layer_ids=shape.target_layer_ids or default_taps(shape.layers, target.num_hidden_layers),
            num_target_layers=target.num_hidden_layers,
            rope_theta=shape.rope_theta or 1e6,
            max_position_embeddings=getattr(target, "max_position_embeddings", cls.max_position_embeddings),
            bos_token_id=getattr(target, "bos_token_id", None),
            eos_token_id=_first(getattr(target, "eos_token_id", None)),
            pad_token_id=getattr(target, "pad_token_id", None),
            dflash2=DFlash2.asked_for(shape),
        )


def _mlp_width(target: Any) -> int:
    """The target's own, unless that is narrow, as one expert of a mixture is."""
    width = getattr(target, "intermediate_size", None)
    return (
        width if isinstance(width, int) and width >= 2 * target.hidden_size else 3 * int(target.hidden_size)
    )


def unread_fields(published: Mapping[str, Any]) -> list[str]:
    """The fields of a ``config.json`` that `DrafterConfig` neither keeps nor knows to mean nothing."""
    known = {
        *typing.get_type_hints(DrafterConfig),
        *typing.get_type_hints(DFlash2),
        *_supported([], None, False),
    }
    known = (known | _INCIDENTAL | {*_TABLES}) - {"two_way", "dflash2"}
    tables = {"": published, **{f"{name}.": dict(published.get(name) or {}) for name in _TABLES}}
    return [
        prefix + name
        for prefix, table in tables.items()
        for name, value in table.items()
        if name not in known and value is not None
    ]


def _is_causal(layer_types: Any, two_way: bool) -> bool | None:
    causal = {layer_type == "sliding_attention" and not two_way for layer_type in layer_types}
    return causal.pop() if len(causal) == 1 else None


def _supported(layer_types: Any, window: int | None, two_way: bool) -> dict[str, list[Any]]:
    """The fields by which the servers can run another model than `Drafter` is, and the values that do not."""
    causal = _is_causal(layer_types, two_way)
    return {
        "hidden_act": ["silu"],
        "attention_bias": [False],
        "is_causal": [] if causal is None else [causal],
        "causal": [] if causal is None else [causal],
        "use_swa": [False],
        "swa_window_size": [window] if window else [],
        "sample_from_anchor": [False],
        "input_embedding_scale": [1],
        "output_multiplier": [1],
        "final_logit_softcapping": [0],
        "partial_rotary_factor": [1],
        "rope_type": ["default"],
        "type": ["default"],  # the older name of rope_type
    }


def _refuse_variants(published: Mapping[str, Any], supported: dict[str, list[Any]]) -> None:
    tables = {f"{name}.": published.get(name) for name in _TABLES}
    for prefix, table in {"": published, **tables}.items():
        for name, values in supported.items():
            if isinstance(table, Mapping) and table.get(name) not in (None, *values):
                allowed = f"only {values[0]!r} is supported" if values else "it must be left out"
                raise UserError(f"{prefix}{name} is {table[name]!r}; {allowed}")


def default_taps(count: int, depth: int) -> tuple[int, ...]:
    """`count` different layers, or fewer if a target of `depth` layers has too few to choose from."""
    return tuple(dict.fromkeys(_spread_taps(count, depth)))


def _spread_taps(count: int, depth: int) -> tuple[int, ...]:
    """The published rule: evenly from the second layer to the third from last, with repeats if need be."""
    if depth < 4:  # Too shallow for the published rule.
        return tuple(range(max(1, depth - 1)))
    if count == 1:
        return (depth // 2,)
    return tuple(round(1 + index * (depth - 4) / (count - 1)) for index in range(count))


def _first(ids: Any) -> Any:
    return next(iter(ids), None) if isinstance(ids, list | tuple) else ids


def _spare_token(tokenizer: Any, vocab_size: int) -> int:
    """An embedding row to stand for the mask: one that text does not use, if there is any."""
    if tokenizer is None:
        return vocab_size - 1
    if tokenizer.mask_token_id is not None:
        return int(tokenizer.mask_token_id)
    if len(tokenizer) < vocab_size:
        return len(tokenizer)
    for token in (tokenizer.unk_token_id, tokenizer.pad_token_id, tokenizer.eos_token_id):
        if token is not None:
            return int(token)
    raise UserError("the target has no spare or special token to use as the mask; set drafter.mask_token_id")
