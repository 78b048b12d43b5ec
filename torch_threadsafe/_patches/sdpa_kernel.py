"""`sdpa_kernel` saves the process-wide choice of attention backends, sets it, and restores it.

Overlapping blocks restore each other's choice, so that flash attention, say, stays disabled for good, and
the first to end takes away the backends of the second. The choice lives in C++ and cannot be made per
thread. Here a backend is enabled while any thread's block wants it, and the last block to end restores.
"""

import threading
import warnings
from types import ModuleType
from typing import Any

from .._errors import ThreadSafetyWarning
from .._patch import Patch
from .._primitives.edits import Edits
from .._primitives.forks import ForkSafeLock
from .._primitives.rewrite import redirect

patch = Patch("sdpa_kernel", "overlapping sdpa_kernel() blocks leave the attention backends as they were")

_lock = ForkSafeLock()  # protects the open blocks and torch's flags; a leaf


class _Block(list[Any]):
    """What `sdpa_kernel` saves on entry and passes back on exit."""

    thread: int
    wants: list[Any]


@patch.step("torch.nn.attention")
def _count_blocks(edits: Edits, attention: ModuleType) -> None:
    read, write = attention._cur_sdpa_kernel_backends, attention._sdpa_kernel
    blocks: list[_Block] = []
    before_all: list[Any] = []

    def begin(with_priority: bool = False) -> _Block:
        with _lock:
            block = _Block(read(with_priority))
            block.thread, block.wants = threading.get_ident(), list(block)
            if not blocks:
                before_all[:] = read(True)
            blocks.append(block)
            return block

    def choose(backends: list[Any], set_priority: bool = False) -> None:
        with _lock:
            if isinstance(backends, _Block):
                blocks[:] = [block for block in blocks if block is not backends]
            else:
                next(b for b in reversed(blocks) if b.thread == threading.get_ident()).wants = backends
            innermost = {block.thread: block.wants for block in blocks}.values()
            enabled = list(dict.fromkeys(b for wants in innermost for b in wants)) if blocks else before_all
            write(enabled, set_priority)
        if any(set(wants) != set(enabled) for wants in innermost):
            warnings.warn(
                "Threads are in sdpa_kernel() blocks with different backends. torch keeps one choice for the "
                "process, so each may get a backend that only the other asked for.",
                ThreadSafetyWarning,
                stacklevel=1,
            )

    targets = {"_cur_sdpa_kernel_backends": begin, "_sdpa_kernel": choose}
    redirect(edits, attention.sdpa_kernel.__wrapped__, targets)
