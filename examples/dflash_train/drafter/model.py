"""The DFlash drafter: a few Qwen3-style layers that fill a block of mask tokens in one pass.

What is unusual about it:

- Queries come from the blocks alone. Keys and values come from the context (the target's tapped states,
  projected once and the same for every layer) followed by the blocks.
- Slot k of a block predicts the token at its own position: there is no next-token shift.
- It has no embedding and no head; both are the target's.
- DFlash 2 adds the modules of `dflash2`.
- The k/v and gate/up matrices are stored joined. `to_published` and `from_published` convert.

There is no batch axis: documents are packed into one row and kept apart by the mask. Shapes are written
with S context tokens, Q block slots, B slots a block, H hidden size, T taps and D head size.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_train.drafter.attention import Mask, attend
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.dflash2 import Convolution, Selector, unset_parameter

KeysValues = tuple[Tensor, Tensor]  # each [tokens, key-value heads, D]
#: What computes the large matrix products: `F.linear`, or `fp8.linear`.
Linear = Callable[[Tensor, Tensor], Tensor]


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = states.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(states.dtype)


def rotary_table(config: DrafterConfig, positions: Tensor) -> Tensor:
    """Cosines and signed sines at `positions`: [tokens, 2, D] in float32."""
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    angles = positions[:, None] * (1.0 / config.rope_theta**exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos, -sin, sin], dim=1).view(-1, 2, config.head_dim)


def _rotate(heads: Tensor, table: Tensor) -> Tensor:
    # A flip swaps the halves by indexing alone, so that it fuses with the norm before it.
    swapped: Tensor = heads.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return (heads * table[:, None, 0] + swapped * table[:, None, 1]).to(heads.dtype)


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig, linear: Linear = F.linear) -> None:
        super().__init__()
        self.linear = linear
        hidden, self.head_dim, self.eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        self.input_layernorm = unset_parameter(hidden)
        self.q_proj = unset_parameter(config.num_attention_heads * self.head_dim, hidden)
        self.kv_proj = unset_parameter(2 * config.num_key_value_heads * self.head_dim, hidden)
        self.q_norm = unset_parameter(self.head_dim)
        self.k_norm = unset_parameter(self.head_dim)
        self.o_proj = unset_parameter(hidden, config.num_attention_heads * self.head_dim)
        self.post_attention_layernorm = unset_parameter(hidden)
        self.gate_up_proj = unset_parameter(2 * config.intermediate_size, hidden)
        self.down_proj = unset_parameter(hidden, config.intermediate_size)
        self.attention_conv = Convolution(config, config.dflash2) if config.dflash2 else None
        self.mlp_conv = Convolution(config, config.dflash2) if config.dflash2 else None

    def forward(self, hidden: Tensor, context: Tensor, rotary: Tensor, mask: Mask) -> Tensor:
        """Blocks [Q, H] attend to `context` [S, H] and to themselves. `rotary` covers all S + Q."""

        def attention(normed: Tensor) -> Tensor:
            keys_values = self.keys_values(torch.cat([context, normed]), rotary)
            return self._attend(normed, rotary[context.shape[0] :], keys_values, mask)

        return self._add_sublayers(hidden, attention)

    def decode(self, hidden: Tensor, context: KeysValues, rotary: Tensor, mask: Tensor | None) -> Tensor:
        """As `forward`, for a context whose keys and values are known. `rotary` covers the block."""

        def attention(normed: Tensor) -> Tensor:
            keys, values = self.keys_values(normed, rotary)
            keys_values = torch.cat([context[0], keys]), torch.cat([context[1], values])
            return self._attend(normed, rotary, keys_values, mask)

        return self._add_sublayers(hidden, attention)

    def keys_values(self, states: Tensor, rotary: Tensor) -> KeysValues:
        keys, values = self.linear(states, self.kv_proj).unflatten(-1, (2, -1, self.head_dim)).unbind(1)
        return _rotate(rms_norm(keys, self.k_norm, self.eps), rotary), values.contiguous()

    def _add_sublayers(self, hidden: Tensor, attention: Callable[[Tensor], Tensor]) -> Tensor:
        for sublayer, norm, convolution in (
            (attention, self.input_layernorm, self.attention_conv),
            (self._mlp, self.post_attention_layernorm, self.mlp_conv),
        ):
            normed = rms_norm(hidden, norm, self.eps)
            hidden = hidden + (
                sublayer(normed) if convolution is None else convolution.around(sublayer, normed)
            )
        return hidden

    def _attend(self, normed: Tensor, rotary: Tensor, keys_values: KeysValues, mask: Mask | None) -> Tensor:
        queries = self.linear(normed, self.q_proj).unflatten(-1, (-1, self.head_dim))
        queries = _rotate(rms_norm(queries, self.q_norm, self.eps), rotary)
        return self.linear(attend(queries, *keys_values, mask).flatten(1), self.o_proj)

    def _mlp(self, normed: Tensor) -> Tensor:
        gate, up = self.linear(normed, self.gate_up_proj).chunk(2, dim=-1)
        return self.linear(F.silu(gate) * up, self.down_proj)


def normed_projection(
    tapped: Tensor, fc: Tensor, weight: Tensor, eps: float, linear: Linear = F.linear
) -> Tensor:
    return rms_norm(linear(tapped, fc), weight, eps)


class Drafter(nn.Module):
    """A drafter over `weights`, which are not copied: drafters can share them, each with its own `.grad`."""

    def __init__(
        self, config: DrafterConfig, weights: Mapping[str, Tensor] | None = None, linear: Linear = F.linear
    ) -> None:
        super().__init__()
        self.config, self.linear = config, linear
        self.fc = unset_parameter(config.hidden_size, config.tapped_size)
        self.hidden_norm = unset_parameter(config.hidden_size)
        self.norm = unset_parameter(config.hidden_size)
        self.layers = nn.ModuleList(Layer(config, linear) for _ in config.layer_types)
        self.candidate_selector = Selector(config, config.dflash2) if config.dflash2 else None
        if weights is not None:
            self.load_state_dict({name: weight.detach() for name, weight in weights.items()}, assign=True)

    def forward(
        self,
        tapped: Tensor,
        blocks: Tensor,
        positions: Tensor,
        masks: Mapping[str, Mask],
        run: Callable[..., Tensor] = lambda part, *arguments: part(*arguments),
    ) -> Tensor:
        """The final hidden states [Q, H] of embedded `blocks` [Q, H], given `tapped` states [S, T*H].

        `positions` [S + Q] are each token's place in its document, and `masks` has one entry a layer type.
        Each part goes through `run`, which lets the trainer compile one layer and use it for all.
        """
        eps = self.config.rms_norm_eps
        context = run(normed_projection, tapped, self.fc, self.hidden_norm, eps, self.linear)
        rotary = rotary_table(self.config, positions)
        hidden = blocks
        for layer, layer_type in zip(self.layers, self.config.layer_types, strict=True):
            hidden = run(Layer.forward, layer, hidden, context, rotary, masks[layer_type])
        return run(rms_norm, hidden, self.norm, eps)

    def project_context(self, tapped: Tensor, start: int | Tensor = 0) -> list[KeysValues]:
        """For decoding: each layer's keys and values of `tapped` [n, T*H], at positions `start` onwards."""
        context = normed_projection(tapped, self.fc, self.hidden_norm, self.config.rms_norm_eps)
        rotary = rotary_table(self.config, start + torch.arange(len(tapped), device=tapped.device))
        return [layer.keys_values(context, rotary) for layer in self.layers]  # type: ignore[operator]

    def draft(self, block: Tensor, context: Sequence[KeysValues], anchor: Tensor | None = None) -> Tensor:
        """For decoding: the final hidden states [B, H] of one embedded `block` [B, H].

        `context` holds, for each layer, the keys and values of every position before the anchor. Given the
        `anchor`'s position, it may be longer, and the rest is ignored.
        """
        held = len(context[0][0])
        slots = torch.arange(len(block), device=block.device) + (held if anchor is None else anchor)
        masks = {
            layer_type: _decoding_mask(slots, held, self.config.window(layer_type), self.config.two_way)
            for layer_type in set(self.config.layer_types)
        }
        rotary = rotary_table(self.config, slots)
        hidden = block
        for layer, layer_type, known in zip(self.layers, self.config.layer_types, context, strict=True):
            hidden = layer.decode(hidden, known, rotary, masks[layer_type])  # type: ignore[operator]
        return rms_norm(hidden, self.norm, self.config.rms_norm_eps)


def _decoding_mask(slots: Tensor, held: int, window: int | None, two_way: bool) -> Tensor:
    """What the slots at positions `slots` [B] see of `held` context positions and of each other."""
    positions = torch.arange(held, device=slots.device)
    context = (positions < slots[0]).expand(len(slots), -1)
    if window is not None:
        context = context & (slots[:, None] - positions < window)
    if window is None or two_way:
        return F.pad(context, (0, len(slots)), value=True)
    return torch.cat([context, slots[:, None] >= slots], dim=1)


def weight_shapes(config: DrafterConfig) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in Drafter(config).named_parameters()}


def initial_weights(
    config: DrafterConfig, seed: int, device: torch.device | str = "cpu"
) -> dict[str, Tensor]:
    """Float32 weights of an untrained drafter, drawn from a generator of their own.

    What DFlash 2 adds starts out changing nothing, so it computes what DFlash does with the same seed.
    """
    generator = torch.Generator(device).manual_seed(seed)
    weights = {name: torch.zeros(shape, device=device) for name, shape in weight_shapes(config).items()}
    for name, weight in weights.items():
        if weight.ndim == 1:
            weight.fill_(1)
        elif name.endswith("base_kernel"):
            weight[:, 0] = 1
        elif not name.endswith(("kernel_projection", "successor_codebook")):
            weight.normal_(0, 0.02, generator=generator)
    return weights


_PUBLISHED_PARTS = {
    "q_proj": ["self_attn.q_proj"],
    "kv_proj": ["self_attn.k_proj", "self_attn.v_proj"],
    "o_proj": ["self_attn.o_proj"],
    "q_norm": ["self_attn.q_norm"],
    "k_norm": ["self_attn.k_norm"],
    "gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
    "down_proj": ["mlp.down_proj"],
}


def is_table(name: str) -> bool:
    """Whether a weight with several axes is something else than the matrix of a product."""
    return name.endswith(("_codebook", "base_kernel"))


def joined_parts(name: str) -> int:
    """How many of the published tensors a weight holds, one above the other."""
    return len(_published_names(name))


def _published_names(name: str) -> list[str]:
    if is_table(name):
        return [name]
    prefix, dot, last = name.rpartition(".")
    return [f"{prefix}{dot}{part}.weight" for part in _PUBLISHED_PARTS.get(last, [last])]


def to_published(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of `weights` (or of their gradients) under the published tensor names."""
    published: dict[str, Tensor] = {}
    for name, weight in weights.items():
        names = _published_names(name)
        published.update(zip(names, weight.detach().chunk(len(names)), strict=True))
    return published


def from_published(config: DrafterConfig, published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: torch.cat([published[part] for part in _published_names(name)])
        for name in weight_shapes(config)
    }
