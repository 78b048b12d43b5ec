"""Matrix products in FP8, for ``runtime.fp8``. Each operand gets one scale, from its own largest value.

Weights and activations are E4M3, and gradients E5M2, which has the wider range. Results, and everything
that is stored or summed, stay in the run's own precision.
"""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_train.drafter.comparing import with_gradients, worst_error
from dflash_train.errors import UserError

#: cuBLAS takes only sizes that are multiples of this. In the backward pass that includes the number of rows.
MULTIPLE = 16
#: Cross-entropy's gradient lies between -1 and 1. Times this, it fills E4M3's range and needs no other scale.
GAIN = 448.0
# E5M2 rounds by up to an eighth, and by about a twentieth on average.
_TOLERANCE = 0.15


def _room(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    values, transposed = (matrix.new_empty(shape, dtype=dtype) for shape in (matrix.shape, matrix.T.shape))
    return values, transposed, matrix.new_empty((), dtype=torch.float32)


@torch.library.custom_op("dflash_train::fp8_rounded", mutates_args=())
def rounded(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`matrix` in `dtype`, the same transposed, and their scale. A backward pass needs both layouts."""
    # Of a float32 matrix, Triton 3.6 gets a quarter of the transposed bytes wrong.
    if matrix.is_cuda and matrix.dtype == torch.bfloat16:
        from dflash_train.drafter import fp8_kernel

        fp8_kernel.round_into(matrix, *(results := _room(matrix, dtype)))
        return results
    scale = matrix.abs().amax().float().clamp(min=1e-30) / torch.finfo(dtype).max
    values = (matrix.float() / scale).to(dtype).contiguous()
    return values, values.T.clone(memory_format=torch.contiguous_format), scale


rounded.register_fake(_room)


def _product(
    left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor], dtype: torch.dtype, *, forward: bool = False
) -> Tensor:
    """left @ right.T. cuBLAS wants both with the summed axis innermost.

    A `forward` product adds up in the tensor cores' own short precision. The gradients' sums are too long.
    """
    return torch._scaled_mm(left[0], right[0].T, left[1], right[1], out_dtype=dtype, use_fast_accum=forward)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor) -> Tensor:
        (left, left_t, left_scale), (right, right_t, right_scale) = (
            rounded(matrix, torch.float8_e4m3fn) for matrix in (states, weight)
        )
        context.save_for_backward(left_t, left_scale, right_t, right_scale)
        return _product((left, left_scale), (right, right_scale), states.dtype, forward=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        states, weight = context.saved_tensors[:2], context.saved_tensors[2:]
        values, transposed, scale = rounded(gradient, torch.float8_e5m2)
        of_states = _product((values, scale), weight, gradient.dtype) if context.needs_input_grad[0] else None
        return of_states, _product((transposed, scale), states, gradient.dtype)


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
        parts = rounded(head - head.mean(0, dtype=torch.float32), torch.float8_e4m3fn)
        # As Parameters they keep their sizes when compiled.
        return cls(*(nn.Parameter(part, False) for part in parts))

    @property
    def dtype(self) -> torch.dtype:
        return self.by_token.dtype

    def logits(self, states: Tensor) -> Tensor:
        values, _, scale = rounded(states, self.dtype)
        return _product((values, scale), (self.by_token, self.scale), states.dtype, forward=True)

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
        for shape in ((160, 48), (272, 48), (160, 272))
    )
    try:
        ours = with_gradients(linear(states, weight), (states, weight), gradient)
    except Exception as error:  # Triton's errors are no RuntimeErrors.
        raise UserError(f"runtime.fp8 is set, but {device} has no FP8 matrix products ({error})") from error
    exact = with_gradients(F.linear(states, weight), (states, weight), gradient)
    if not worst_error(ours, exact) < _TOLERANCE:
        raise UserError(f"runtime.fp8 is set, but FP8 matrix products give wrong results on {device}")
