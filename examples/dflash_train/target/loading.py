"""Loading a Hugging Face target and its tokenizer, or building one with seeded random weights."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from dflash_train.config import TargetConfig
from dflash_train.errors import UserError

# Random targets up to this many parameters are drawn on the CPU, so that they are the same on any device.
# Larger ones exist to be timed, and are drawn where they will run.
_DRAWN_ON_CPU = 200_000_000
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@contextmanager
def _loading(what: str, target: TargetConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, StrictDataclassError) as error:
        raise UserError(
            f"cannot load the {what} of the target {target.model or '(random)'}: {error}"
        ) from error


def _full_config(target: TargetConfig) -> Any:
    with _loading("config", target):
        if target.random is None:
            return AutoConfig.from_pretrained(str(target.model))
        if "model_type" not in target.random:
            raise UserError("target.random needs a model_type, such as qwen3")
        return AutoConfig.for_model(**target.random)


def load_text_config(target: TargetConfig) -> Any:
    """The config of the target's language model, which multimodal targets nest under ``text_config``."""
    return _full_config(target).get_text_config()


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


def load_target(
    target: TargetConfig, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Any:
    """The whole causal language model, frozen and in eval mode."""
    with _loading("weights", target):
        if target.model is None:
            model = _random_target(load_text_config(target), torch.device(device), dtype)
        else:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                target.model, dtype=dtype, output_loading_info=True
            )
            model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise ValueError(f"{len(missing)} tensors are missing, among them {missing[0]}")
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
