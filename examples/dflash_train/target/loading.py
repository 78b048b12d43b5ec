"""Loading a Hugging Face target and its tokenizer, or building one with seeded random weights."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.quantizers import AutoHfQuantizer

from dflash_train.config import TargetConfig
from dflash_train.devices.memory import is_out_of_memory
from dflash_train.errors import UserError

# Random targets up to this many parameters are drawn on the CPU, so that they are the same on any device.
# Larger ones exist to be timed, and are drawn where they will run.
_DRAWN_ON_CPU = 200_000_000
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
# A quantised weight's scale. Those of the key-value cache and of a vision tower change no text weight.
_SCALE = re.compile(r"(?!(k|v|kv|layer)_scale$)\w+_scale(_inv|_2)?")
_LONGEST_TEMPLATE = 1_000_000
_SEVERAL_STREAMS = (
    "its layers pass on several residual streams, which each server joins in its own way, "
    "so no drafter can be trained or scored against it here"
)
_LOGIT_FACTORS = (
    "final_logit_softcapping",
    "logits_soft_cap",
    "logit_scale",
    "logits_scaling",
    "lm_head_multiplier",
    "output_multiplier",
)


@contextmanager
def _loading(what: str, target: TargetConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged file can make its library raise anything, even a bare Exception.
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        cause = (
            "it has code of its own; --trust-remote-code runs that"
            if "trust_remote_code=True" in str(error)
            else error
        )
        raise UserError(
            f"cannot load the {what} of the target {target.model or '(random)'}: {cause}"
        ) from error


def adapter_settings(target: TargetConfig) -> dict[str, Any] | None:
    """The ``adapter_config.json`` of a target that is a LoRA folder."""
    if target.model is None or not (path := Path(target.model, "adapter_config.json")).is_file():
        return None
    with _loading("adapter", target):
        settings = dict(json.loads(path.read_bytes()))
        if settings.get("peft_type") != "LORA" or not settings.get("base_model_name_or_path"):
            raise ValueError("only a LoRA adapter that names its base model can be a target")
    return settings


def base_model(target: TargetConfig) -> str:
    """The id or folder that has the target's config and weights, but for those of an adapter."""
    adapter = adapter_settings(target)
    return str(adapter["base_model_name_or_path"] if adapter else target.model)


def load_config(target: TargetConfig) -> Any:
    with _loading("config", target):
        if target.random is None:
            if (source := base_model(target)).startswith((".", "/")) and not os.path.isdir(source):
                if source != target.model:
                    raise OSError(
                        f"its adapter_config.json names the base model {source}, which is no folder"
                    )
                raise OSError("there is no such folder; if it has moved, give its new place with --target")
            return AutoConfig.from_pretrained(source, trust_remote_code=target.trust_remote_code)
        if "model_type" not in target.random:
            raise UserError("target.random needs a model_type, such as qwen3")
        return AutoConfig.for_model(**target.random)


def load_text_config(target: TargetConfig) -> Any:
    """The config of the target's language model, which multimodal targets nest under ``text_config``."""
    return load_config(target).get_text_config()


def load_generation_config(target: TargetConfig) -> Any:
    """What the loaded target would have as its `generation_config`."""
    try:
        return GenerationConfig.from_pretrained(base_model(target))
    except (OSError, ValueError):
        return GenerationConfig.from_model_config(load_config(target))


def load_tokenizer(target: TargetConfig) -> Any:
    """The target's tokenizer, or None if it has none: then only ready-made token ids can be used."""
    if target.model is None:
        return None
    sources = [
        source
        for source in (target.model, base_model(target))
        if not os.path.isdir(source) or any(Path(source, name).exists() for name in _TOKENIZER_FILES)
    ]
    if not sources:
        return None
    with _loading("tokenizer", target):
        tokenizer = AutoTokenizer.from_pretrained(sources[0], trust_remote_code=target.trust_remote_code)
    if target.chat_template:
        with _loading("chat template", target), open(target.chat_template, encoding="utf-8-sig") as file:
            tokenizer.chat_template = file.read(_LONGEST_TEMPLATE)
            if file.read(1) or "{" not in tokenizer.chat_template:
                raise ValueError(
                    f"{target.chat_template} is no Jinja text of up to {_LONGEST_TEMPLATE:,} characters"
                )
    # For a chat template that closes no turn.
    stops = load_generation_config(target).eos_token_id
    tokenizer.generation_stops = stops if isinstance(stops, list) else [stops] * (stops is not None)
    return tokenizer


def check_loadable(target: TargetConfig) -> None:
    """Refuse, from its config alone, a target that transformers would load wrongly or not at all."""
    config = load_config(target)
    with _loading("weights", target):
        _model_class(config if target.model else config.get_text_config())
        for part in (config, config.get_text_config()):
            quantization = getattr(part, "quantization_config", None)
            if quantization and not AutoHfQuantizer.supports_quant_method(quantization):
                raise ValueError(
                    f"transformers does not know its quant_method, {quantization['quant_method']!r}, "
                    "and would drop the scales; train against the unquantised model"
                )


def _model_class(config: Any) -> Any:
    own_code = getattr(config, "auto_map", ())
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own_code:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return AutoModelForImageTextToText  # Mistral 3 and Qwen3-VL have no class for text alone.
    raise ValueError(f"its model_type, {config.model_type}, is not a causal language model")


def build_hollow(target: TargetConfig) -> Any:
    """The model on the meta device: its shapes, without its weights."""
    config = load_config(target) if target.model else load_text_config(target)
    with _loading("shapes", target), torch.device("meta"):
        return _model_class(config).from_config(config, trust_remote_code=target.trust_remote_code)


def load_target(
    target: TargetConfig, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Any:
    """The whole causal language model, frozen and in eval mode."""
    check_loadable(target)
    with _loading("weights", target):
        if target.model is None:
            model = _random_target(load_text_config(target), torch.device(device), dtype)
        else:
            loaded: Any = _model_class(load_config(target)).from_pretrained(
                base_model(target),
                dtype=dtype,
                output_loading_info=True,
                trust_remote_code=target.trust_remote_code,
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{len(missing)} tensors are missing, among them {missing[0]}")
            unused = sorted(report["unexpected_keys"])
            if scales := [name for name in unused if _SCALE.fullmatch(name.rpartition(".")[2])]:
                raise ValueError(
                    f"they are quantised, but {len(scales)} scales would be dropped, among them {scales[0]}; "
                    "train against the unquantised model"
                )
            if adapter_settings(target):
                model = _merged(model, target.model)
    return model.to(device).eval().requires_grad_(False)


def _merged(model: Any, folder: str) -> Any:
    """`model` with the LoRA adapter in `folder` added to its weights."""
    try:
        import peft
    except ImportError:
        raise UserError(f"{folder} is a LoRA adapter; to load it, run `pip install peft`") from None
    adapted = peft.PeftModel(model, peft.LoraConfig.from_pretrained(folder))
    report = adapted.load_adapter(folder, "default", torch_device="cpu")
    if wrong := sorted([*report.missing_keys, *report.unexpected_keys]):
        raise ValueError(
            f"{len(wrong)} tensors of the adapter do not fit its base model, among them {wrong[0]}"
        )
    return adapted.merge_and_unload()


def _random_target(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size <= _DRAWN_ON_CPU:
        device = torch.device("cpu")
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device:
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def decoder_layers(model: Any) -> nn.ModuleList:
    """The target's stack of decoder layers. The output of layer n is what tap n sees."""
    depth = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise UserError(f"{type(model).__name__} has no plain stack of {depth} decoder layers to tap")


def check_tappable(text_config: Any) -> None:
    """Refuse, from its config, a target whose layers pass on more than one state for each token."""
    for name in ("hc_count", "hc_mult", "altup_num_inputs"):
        if (count := getattr(text_config, name, None) or 1) > 1:
            raise UserError(f"{text_config.model_type} has {name} = {count}: {_SEVERAL_STREAMS}")


def tapped_states(layer: nn.Module, output: Any, width: int) -> Tensor:
    """The states [S, H] in what a decoder `layer` gave for one sequence."""
    states: Tensor = output[0] if isinstance(output, tuple) else output
    if states.ndim != 3 or states.shape[::2] != (1, width):
        raise UserError(
            f"{type(layer).__name__} gives states of shape {list(states.shape)}: {_SEVERAL_STREAMS}"
        )
    return states[0]


def output_scale(head: Tensor) -> float:
    """The weight of the drafter's final norm at which its first logits spread by no more than 1.

    The first loss then lies near ln(vocabulary).
    """
    rows = head[:: max(1, len(head) // 4096)].to("cpu", torch.float64)
    return float(f"{1 / max(1.0, float(rows.var(0).sum().sqrt())):.2g}")


def frozen_tables(model: Any) -> tuple[Tensor, Tensor]:
    """The embedding and the head, each [V, H], that the drafter borrows: bare, without scale or bias."""
    return model.get_input_embeddings().weight.detach(), model.get_output_embeddings().weight.detach()


def check_bare_head(model: Any) -> None:
    """Distillation takes the target's logits to be its last states times the head, and nothing more."""
    config = model.config.get_text_config()
    extras = [name for name in _LOGIT_FACTORS if getattr(config, name, None) not in (None, 0, 1)]
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        extras.append("a bias")
    if extras:
        raise UserError(f"train.distillation must be 0 for this target, whose head also applies {extras[0]}")
