"""Loading a Hugging Face target and its tokenizer, or building one with seeded random weights."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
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
        raise UserError(
            f"cannot load the {what} of the target {target.model or '(random)'}: {error}"
        ) from error


def _full_config(target: TargetConfig) -> Any:
    with _loading("config", target):
        if target.random is None:
            if str(target.model).startswith((".", "/")) and not os.path.isdir(str(target.model)):
                raise OSError("there is no such folder; if it has moved, give its new place with --target")
            return AutoConfig.from_pretrained(str(target.model))
        if "model_type" not in target.random:
            raise UserError("target.random needs a model_type, such as qwen3")
        return AutoConfig.for_model(**target.random)


def load_text_config(target: TargetConfig) -> Any:
    """The config of the target's language model, which multimodal targets nest under ``text_config``."""
    return _full_config(target).get_text_config()


def load_generation_config(target: TargetConfig) -> Any:
    """What the loaded target would have as its `generation_config`."""
    try:
        return GenerationConfig.from_pretrained(str(target.model))
    except (OSError, ValueError):
        return GenerationConfig.from_model_config(_full_config(target))


def load_tokenizer(target: TargetConfig) -> Any:
    """The target's tokenizer, or None if it has none: then only ready-made token ids can be used."""
    if target.model is None:
        return None
    if os.path.isdir(target.model) and not any(
        os.path.exists(os.path.join(target.model, name)) for name in _TOKENIZER_FILES
    ):
        return None
    with _loading("tokenizer", target):
        return AutoTokenizer.from_pretrained(target.model)


def check_loadable(target: TargetConfig) -> None:
    """Refuse, from its config alone, a target that transformers would load wrongly or not at all."""
    config = _full_config(target)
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
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    ):
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return AutoModelForImageTextToText  # Mistral 3 and Qwen3-VL have no class for text alone.
    raise ValueError(f"its model_type, {config.model_type}, is not a causal language model")


def load_target(
    target: TargetConfig, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Any:
    """The whole causal language model, frozen and in eval mode."""
    check_loadable(target)
    with _loading("weights", target):
        if target.model is None:
            model = _random_target(load_text_config(target), torch.device(device), dtype)
        else:
            loaded: Any = _model_class(_full_config(target)).from_pretrained(
                target.model, dtype=dtype, output_loading_info=True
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
    return model.to(device).eval().requires_grad_(False)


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
