"""Many small tensors, sent to a device in one copy. The host pays by the copy more than by the byte."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from dflash_train.devices.streams import upload


class Layout(NamedTuple):
    nesting: TreeSpec
    parts: tuple[tuple[torch.dtype, torch.Size], ...]


def send(tensors: Any, device: torch.device) -> tuple[Tensor, Layout]:
    """The bytes of the host's `tensors` on `device`. They may be nested in tuples and dicts."""
    leaves, nesting = tree_flatten(tensors)
    joined = np.frombuffer(bytearray().join(leaf.numpy().tobytes() for leaf in leaves), np.uint8)
    return upload(joined, device), Layout(nesting, tuple((leaf.dtype, leaf.shape) for leaf in leaves))


def unpack(parcel: Tensor, layout: Layout) -> Any:
    """What was sent. This is the device's work alone, and can be recorded."""
    pieces = parcel.split([dtype.itemsize * shape.numel() for dtype, shape in layout.parts])
    # As copies they are aligned, and the compiler meets no offsets that it would guard on.
    leaves = (
        piece.clone().view(dtype).view(shape).detach()
        for piece, (dtype, shape) in zip(pieces, layout.parts, strict=True)
    )
    return tree_unflatten(leaves, layout.nesting)
