"""Python shuts every executor down when the main thread ends, even if other threads go on serving.

Inductor builds its kernels on one, so their next compile fails with "cannot schedule new futures after
interpreter shutdown". Here the compiling thread then builds the kernels itself.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import OUR_FRAMES

patch = Patch("late_compiles", "a thread that outlives the main thread can compile", uses=OUR_FRAMES)


class _BuiltOnDemand:
    """Stands in for a future. The task cannot run at once: it needs a file lock that its submitter holds."""

    def __init__(self, task: Callable[[], Any]) -> None:
        self.result = functools.cache(task)


@patch.step(
    "torch._inductor.async_compile: AsyncCompile.submit AsyncCompile.use_process_pool",
    "threading: _SHUTTING_DOWN",
)
def _build_here(edits: Edits, async_compile: ModuleType, python: Any) -> None:
    def submit(original: Callable[..., Any], /, cls: type, task: Callable[[], Any]) -> Any:
        try:
            return original(cls, task)
        except RuntimeError:
            if not python._SHUTTING_DOWN:
                raise
        return _BuiltOnDemand(task)

    def use_process_pool(original: Callable[..., bool], /, cls: type) -> bool:
        return not python._SHUTTING_DOWN and original(cls)

    wrap_in_place(edits, async_compile.AsyncCompile.submit, submit)
    wrap_in_place(edits, async_compile.AsyncCompile.use_process_pool, use_process_pool)
