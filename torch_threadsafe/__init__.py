"""Makes PyTorch's compile stack safe to use from several threads.

    import torch_threadsafe
    torch_threadsafe.install()

Call it once, from any thread, before or after importing torch, and preferably before the threads that
use the compiler start: a trace that is already under way finishes unprotected.
"""

from ._errors import PatchError, ThreadSafetyWarning, UnsupportedError
from ._registry import PatchStatus, State, install, status, uninstall
from ._stats import Stats, stats

__version__ = "0.1.1"

__all__ = [
    "PatchError",
    "PatchStatus",
    "State",
    "Stats",
    "ThreadSafetyWarning",
    "UnsupportedError",
    "install",
    "stats",
    "status",
    "uninstall",
]
