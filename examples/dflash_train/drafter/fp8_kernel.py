"""`fp8.rounded` in Triton: one pass for the scale, and one that writes both layouts.

Inductor would write the transposed copy from inside whichever kernel makes the tensor, a byte at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_RUN, _TILE, _WARPS = 16384, 128, 8


@triton.jit
def _peak(source, peak, size, RUN: tl.constexpr):  # type: ignore[no-untyped-def]
    places = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)
    sizes = tl.abs(tl.load(source + places, places < size, 0.0).to(tl.float32))
    # As integers these have the same order, and NaN is the largest, so it reaches the scale.
    tl.atomic_max(peak, tl.max(sizes.to(tl.int32, bitcast=True)), sem="relaxed")


@triton.jit
def _round(  # type: ignore[no-untyped-def]
    source, peak, values, transposed, scale, rows, columns, LARGEST: tl.constexpr, TILE: tl.constexpr
):
    column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    row = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    inside = (row < rows) & (column < columns)
    step = tl.maximum(tl.load(peak).to(tl.float32, bitcast=True), 1e-30, tl.PropagateNan.ALL) / LARGEST
    tile = tl.load(source + row * columns + column, inside).to(tl.float32) * (1 / step)
    tile = tile.to(values.dtype.element_ty)
    tl.store(values + row * columns + column, tile, inside)
    tl.store(transposed + column * rows + row, tile, inside)
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.store(scale, step)


def round_into(matrix: Tensor, values: Tensor, transposed: Tensor, scale: Tensor) -> None:
    matrix, (rows, columns) = matrix.contiguous(), matrix.shape
    peak, largest = torch.zeros_like(scale, dtype=torch.int32), torch.finfo(values.dtype).max
    with torch.cuda.device_of(matrix):
        _peak[(triton.cdiv(rows * columns, _RUN),)](matrix, peak, rows * columns, _RUN, num_warps=_WARPS)
        _round[triton.cdiv(columns, _TILE), triton.cdiv(rows, _TILE)](
            matrix, peak, values, transposed, scale, rows, columns, largest, _TILE, num_warps=_WARPS
        )
