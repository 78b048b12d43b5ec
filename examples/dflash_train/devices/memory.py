"""Running out of memory, told as an error that names the settings to lower."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dflash_train.errors import UserError


def is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator, cuBLAS and the compiler report it as a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


@contextmanager
def explaining_out_of_memory(what: str, remedies: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            cause = str(error).partition("\n")[0]
            raise UserError(f"{what} ran out of memory. To need less, {remedies}. ({cause})") from error
        raise


def capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_memory(device: torch.device, needs: dict[str, int]) -> None:
    """Refuse what `device` could never hold. `needs` has bytes, by the settings that they follow from."""
    if (needed := sum(needs.values())) > (total := capacity(device)):
        raise UserError(
            f"the drafters need at least {needed / 2**30:,.0f} GiB on {device}, which has "
            f"{total / 2**30:,.0f}; lower {max(needs, key=needs.__getitem__)}"
        )
