"""Compiles keep many captured stacks, whose code objects torch's C++ releases under one mutex.

Freeing generated code runs Dynamo's weakref callbacks, and these can pass the GIL to another thread. If that
one captures or drops a stack, as it does when it compiles, collects garbage or ends, it waits for the mutex
with the GIL held, and the process freezes. Here the last reference to the code is never the C++ one.
"""

import sys
from types import FrameType, ModuleType
from typing import Any

from torch.utils._traceback import CapturedTraceback

from .._patch import Patch
from .._primitives.edits import Edits
from .._primitives.rewrite import redirect

patch = Patch("tracebacks", "dropping a stack that a compile captured cannot freeze the process")


class _HoldsItsCode(CapturedTraceback):
    __slots__ = ("_codes",)

    def __init__(self, tb: Any, skip: int) -> None:
        super().__init__(tb, skip)
        self._codes = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            self._codes.append(frame.f_code)
            frame = frame.f_back

    def cleanup(self) -> None:
        self.tb = None  # first
        self._codes = []

    __del__ = cleanup

    def __reduce__(self) -> tuple[Any, ...]:
        return CapturedTraceback, (None, self.skip)  # torch pickles one without its frames too


@patch.step("torch.utils._traceback")
def _free_code_outside_the_mutex(edits: Edits, traceback: ModuleType) -> None:
    redirect(edits, traceback.CapturedTraceback.extract, {"CapturedTraceback": _HoldsItsCode})
