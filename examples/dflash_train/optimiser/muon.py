"""Muon: momentum, orthogonalised by five Newton-Schulz steps, as in `torch.optim.Muon`.

That class would not do here. The step must be refused on the device if it is not finite, joined matrices must
be orthogonalised apart, and a small drafter needs its matrices batched, or launching is all the cost.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from dflash_train.drafter.model import is_table, joined_parts

_MOMENTUM, _STEPS = 0.95, 5
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
# Gives the update the size of AdamW's, so that both can take one rate.
_LIKE_ADAMW = 0.2
# A batch has a few float32 temporaries of its own size.
_MOST_VALUES = 2**25


def batches(weights: Mapping[str, Tensor]) -> Iterator[list[str]]:
    """The names of the matrices among `weights`, in lists that `muon_update` can take at once."""
    alike: dict[tuple[int, torch.Size], list[str]] = {}
    for name, weight in weights.items():
        if weight.ndim == 2 and not is_table(name):
            alike.setdefault((joined_parts(name), weight.shape), []).append(name)
    for (_, shape), names in alike.items():
        size = max(1, _MOST_VALUES // shape.numel())
        yield from (names[start : start + size] for start in range(0, len(names), size))


def orthogonalised(matrices: Tensor) -> Tensor:
    """`matrices` [n, rows, columns], with their singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_STEPS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=_LINEAR)
    return matrices


def muon_update(
    gradients: Sequence[Tensor],
    masters: Sequence[Tensor],
    momenta: Sequence[Tensor],
    parts: int,
    factors: Tensor,
    weight_decay: float,
) -> None:
    """Update weights of one shape, each of which joins `parts` matrices. `factors` are as for AdamW."""
    finite, scale, rate = factors[:3].unbind()
    gradient, master, momentum = (torch.stack(list(tensors)) for tensors in (gradients, masters, momenta))
    dtype, gradient = gradient.dtype, gradient.float() * scale
    new_momentum = momentum.lerp(gradient, 1 - _MOMENTUM)
    ahead = gradient.lerp_(new_momentum, _MOMENTUM).to(dtype).view(len(master) * parts, -1, master.shape[2])
    direction = orthogonalised(ahead).reshape(master.shape).float()
    step_size = rate * _LIKE_ADAMW * math.sqrt(max(ahead.shape[1:]))
    new_master = master * (1 - rate * weight_decay) - step_size * direction
    for states, old, new in ((masters, master, new_master), (momenta, momentum, new_momentum)):
        torch._foreach_copy_(list(states), torch.where(finite > 0, new, old).unbind())
