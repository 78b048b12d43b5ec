"""Running out of memory, told as an error that names the settings to lower."""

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
