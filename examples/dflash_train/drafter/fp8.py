"""Matrix products in FP8, for ``runtime.fp8``. Each operand gets one scale, from its own largest value.

Weights and activations are E4M3, and gradients E5M2, which has the wider range. Results, and everything
that is stored or summed, stay in the run's own precision.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_train.errors import UserError

#: cuBLAS takes only sizes that are multiples of this. In the backward pass that includes the number of rows.
MULTIPLE = 16
#: Cross-entropy's gradient lies between -1 and 1. Times this, it fills E4M3's range and needs no other scale.
GAIN = 448.0
# E5M2 rounds by up to an eighth, and by about a twentieth on average.
_TOLERANCE = 0.15


def _quantise(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values in `dtype`, and the scale that restores them."""
    largest = torch.finfo(dtype).max
    scale = tensor.abs().amax().float().clamp(min=1e-20) / largest
    return (tensor.float() / scale).clamp(-largest, largest).to(dtype), scale


def _product(
    left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor], dtype: torch.dtype, *, forward: bool = False
) -> Tensor:
    """left @ right.T. cuBLAS wants both with the summed axis innermost.

    A `forward` product adds up in the tensor cores' own short precision. The gradients' sums are too long.
    """
    operands = left[0].contiguous(), right[0].contiguous().T
    return torch._scaled_mm(*operands, left[1], right[1], out_dtype=dtype, use_fast_accum=forward)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        left, right = (_quantise(tensor, torch.float8_e4m3fn) for tensor in (states, weight))
        context.save_for_backward(*left, *right)
        return _product(left, right, states.dtype, forward=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        states, states_scale, weight, weight_scale = context.saved_tensors
        values, scale = _quantise(gradient, torch.float8_e5m2)
        of_states = None
        if context.needs_input_grad[0]:
            of_states = _product((values, scale), (weight.T, weight_scale), gradient.dtype)
        return of_states, _product((values.T, scale), (states.T, states_scale), gradient.dtype)


def linear(states: Tensor, weight: Tensor) -> Tensor:
    """As `F.linear` of two matrices."""
    product: Tensor = _Linear.apply(states, weight)
    return product


class Head(NamedTuple):
    """The target's frozen head, rounded once and held in the layout of each of its two products.

    Its mean row is taken off first. That changes neither the softmax nor the gradient, and in a trained head
    it is so long that its rounding would drown the differences between tokens.
    """

    by_token: Tensor  # [V, H]
    by_channel: Tensor  # [H, V]
    scale: Tensor

    @classmethod
    def of(cls, head: Tensor) -> Self:
        values, scale = _quantise(head - head.mean(0, dtype=torch.float32), torch.float8_e4m3fn)
        # As Parameters they keep their sizes when compiled.
        return cls(*(nn.Parameter(part, False) for part in (values, values.T.contiguous(), scale)))

    @property
    def dtype(self) -> torch.dtype:
        return self.by_token.dtype

    def logits(self, states: Tensor) -> Tensor:
        rounded = _quantise(states, self.dtype)
        return _product(rounded, (self.by_token, self.scale), states.dtype, forward=True)

    def to_states(self, gradient: Tensor, dtype: torch.dtype) -> Tensor:
        """The states' gradient, from that of the logits, which is given times `GAIN`."""
        return _product(
            (gradient, torch.full_like(self.scale, 1 / GAIN)), (self.by_channel, self.scale), dtype
        )


def check_works(device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a device on which a product or its gradients fail, or come out wrong."""
    generator = torch.Generator().manual_seed(0)
    states, weight, gradient = (
        torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()
        for shape in ((32, 48), (64, 48), (32, 64))
    )

    def results(product: Tensor) -> list[Tensor]:
        return [product, *torch.autograd.grad(product, (states, weight), gradient)]

    try:
        ours = results(linear(states, weight))
    except RuntimeError as error:
        raise UserError(f"runtime.fp8 is set, but {device} has no FP8 matrix products ({error})") from error
    for found, exact in zip(ours, results(F.linear(states, weight)), strict=True):
        if not (found - exact).norm() < _TOLERANCE * exact.norm():
            raise UserError(f"runtime.fp8 is set, but FP8 matrix products give wrong results on {device}")
