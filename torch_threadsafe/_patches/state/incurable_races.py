"""Races on state that lives in C++ and that Python cannot divide between threads.

They cannot be cured from here, but they can be noticed, so that they are not silent.
"""

import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..._core.context import Context, here
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._errors import ThreadSafetyWarning
from ..._patch import Patch
from ..groundwork import PER_THREAD, handover

patch = Patch("limits", "warns when the program meets a race that has no cure", uses=PER_THREAD)

_COMPILED_AUTOGRAD = (
    "This backward pass began while another thread had compiled autograd enabled, which it is for the whole "
    "process. The pass goes through it too, and two at once raise or crash. Run backward passes on one "
    "thread only, or leave compiled autograd off."
)


@patch.step("torch._dynamo.compiled_autograd: _enable.__wrapped__", needs=[handover.autograd])
def _compiled_autograd(edits: Edits, compiled_autograd: ModuleType) -> None:
    enabled_by: list[Context] = []

    def enable(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        enabled_by.append(context := here())
        try:
            yield from original(**arguments)
        finally:
            enabled_by.remove(context)

    def watch_backward(engine: Callable[..., Any]) -> Callable[..., Any]:
        if enabled_by and any(context is not here() for context in enabled_by.copy()):
            warnings.warn(_COMPILED_AUTOGRAD, ThreadSafetyWarning, stacklevel=1)
        return engine

    wrap_in_place(edits, compiled_autograd._enable.__wrapped__, enable)
    handover.before_backward(edits, watch_backward)
