"""FX, export and what else runs a program in order to record it."""

from . import (
    block_mask,
    entry_points,
    export_backends,
    export_module,
    fx_flag,
    fx_patches,
    graph_code,
    swapped_functions,
    torchscript,
)
