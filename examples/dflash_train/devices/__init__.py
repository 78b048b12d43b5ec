"""Where the work runs: placement, streams and copies, compiling for a device, and torchrun's processes."""

from dflash_train.devices.memory import explaining_out_of_memory
from dflash_train.devices.placement import DRAFTER_THREADS, TARGET_THREADS, Placement, compute_dtype, place
from dflash_train.devices.streams import Mark, frozen_on, moved, own_stream, transfer, upload

__all__ = [
    "DRAFTER_THREADS",
    "TARGET_THREADS",
    "Mark",
    "Placement",
    "compute_dtype",
    "explaining_out_of_memory",
    "frozen_on",
    "moved",
    "own_stream",
    "place",
    "transfer",
    "upload",
]
