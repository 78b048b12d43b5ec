"""How far a fast operation is from the plain one, for the checks that a run makes before it starts."""

from collections.abc import Sequence

import torch
from torch import Tensor


def with_gradients(output: Tensor, inputs: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
    """`output`, and then the gradients that `inputs` get from its `gradient`."""
    with torch.autograd.set_multithreading_enabled(False):  # On autograd's new thread, cuBLAS would warn.
        return [output.detach(), *torch.autograd.grad(output, inputs, gradient)]


def worst_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The largest relative error, or NaN if any is."""
    errors = [(ours - plain).norm() / plain.norm() for ours, plain in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())
