"""How large a target is, from its config alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from dflash_train.config import TargetConfig
from dflash_train.target.loading import build_hollow, decoder_layers, load_config


@dataclass(frozen=True)
class TargetSize:
    """In parameters."""

    layers: list[int]
    #: Those of each layer that a token passes: of a mixture, only the chosen experts'.
    active: list[int]
    embedding: int
    total: int
    #: If so, the loaded weights take less room than these counts say.
    is_quantised: bool

    def kept(self, layers: int) -> int:
        """What a copy holds of which training runs that many `layers`."""
        return self.embedding + sum(self.layers[:layers])


def size_of(target: TargetConfig) -> TargetSize:
    model, config = build_hollow(target), load_config(target)
    text, counted, sizes = config.get_text_config(), set[int](), []
    for layer in decoder_layers(model):  # Layers may share weights.
        sizes.append(sum(weight.numel() for weight in layer.parameters() if id(weight) not in counted))
        counted |= set(map(id, layer.parameters()))
    return TargetSize(
        layers=sizes,
        active=[_active(layer, text) for layer in decoder_layers(model)],
        embedding=model.get_input_embeddings().weight.numel(),
        total=sum(map(torch.numel, model.parameters())),
        is_quantised=any(getattr(part, "quantization_config", None) for part in (config, text)),
    )


def _active(layer: nn.Module, config: Any) -> int:
    """transformers stacks a layer's experts along the first of three axes."""
    chosen = getattr(config, "num_experts_per_tok", None)
    return sum(
        chosen * math.prod(weight.shape[1:])
        if isinstance(chosen, int) and weight.ndim == 3 and "experts" in name
        else weight.numel()
        for name, weight in layer.named_parameters()
    )
