"""Makes PyTorch safe to use from several threads.

    import torch_threadsafe
    torch_threadsafe.install()

Call it once, from any thread, before or after importing torch, and preferably before the threads that
use the compiler start: a trace that is already under way finishes unprotected.
"""

from . import _adapters, _patches  # noqa: F401  (importing a patch registers it)
from ._background import CompileState, compile_in_background, compile_state, wait_for_compiles, warm_up
from ._errors import PatchError, ThreadSafetyWarning, UnsupportedError
from ._registry import install, status, uninstall
from ._replicas.pool import Replicas, replica
from ._scoped import carry_scope, scoped
from ._stats import Stats, stats
from ._status import PatchStatus, State, StepStatus

__version__ = "0.3.0"

__all__ = [
    "CompileState",
    "PatchError",
    "PatchStatus",
    "Replicas",
    "State",
    "Stats",
    "StepStatus",
    "ThreadSafetyWarning",
    "UnsupportedError",
    "carry_scope",
    "compile_in_background",
    "compile_state",
    "install",
    "replica",
    "scoped",
    "stats",
    "status",
    "uninstall",
    "wait_for_compiles",
    "warm_up",
]
