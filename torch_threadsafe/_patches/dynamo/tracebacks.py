"""Compiles keep many captured stacks, whose code objects torch's C++ releases while it holds a mutex.

Freeing generated code runs Dynamo's weakref callbacks, and these can pass the GIL to another thread. If that
thread captures or drops a stack, it waits for the mutex while it holds the GIL, and the process freezes.
Here a captured stack also holds its code objects from Python, so they are freed after the mutex is released.
"""

import gc
import sys
from types import FrameType, ModuleType
from typing import Any

from ..._editing.edits import Edits
from ..._editing.rewrite import redirect
from ..._patch import Patch
from ..groundwork import OUR_FRAMES

patch = Patch(
    "tracebacks", "dropping a stack that a compile captured cannot freeze the process", uses=OUR_FRAMES
)


@patch.step(
    "torch.utils._traceback: CapturedTraceback.extract CapturedTraceback.cleanup CapturedTraceback.tb"
)
def _hold_code(edits: Edits, traceback: ModuleType) -> None:
    base = traceback.CapturedTraceback
    holding = type("CapturedTraceback", (_HoldsItsCode, base), {"__slots__": ("_codes",)})
    redirect(edits, base.extract, {"CapturedTraceback": holding})


_older: list[Any] = []


@patch.step("torch.utils._traceback: CapturedTraceback.tb")
def _keep_older(edits: Edits, traceback: ModuleType) -> None:
    """A stack that was captured before `install()` does not tell its code objects, so it is never freed."""
    if "torch._dynamo" in sys.modules:  # Else there are none, and looking takes time.
        base = traceback.CapturedTraceback
        _older.extend(stack.tb for stack in gc.get_referrers(base) if type(stack) is base)


class _HoldsItsCode:
    __slots__ = ()

    def __init__(self: Any, tb: Any, skip: int) -> None:
        super().__init__(tb, skip)  # type: ignore[call-arg]
        self._codes = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            self._codes.append(frame.f_code)
            frame = frame.f_back

    def cleanup(self: Any) -> None:
        self.tb = None  # the C++ references go first
        self._codes = []

    __del__ = cleanup

    def __reduce__(self: Any) -> tuple[Any, ...]:
        return type(self).__bases__[-1], (None, self.skip)  # torch pickles one without its frames too
