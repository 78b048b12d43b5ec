"""Races on state that lives in C++ and that Python cannot divide between threads.

They cannot be cured from here, but they can be noticed, so that they are not silent.
"""

import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..._errors import ThreadSafetyWarning
from ..._patch import Patch
from ..._primitives.edits import Edits
from ..._primitives.per_thread import ThreadState, this_thread
from ..._primitives.rewrite import wrap_in_place
from ..groundwork import PER_THREAD

patch = Patch("limits", "warns when the program meets a race that has no cure", uses=PER_THREAD)

_COMPILED_AUTOGRAD = (
    "This backward pass began while another thread had compiled autograd enabled, which it is for the whole "
    "process. The pass goes through it too, and two at once raise or crash. Run backward passes on one "
    "thread only, or leave compiled autograd off."
)


@patch.step(
    "torch._dynamo.compiled_autograd: _enable.__wrapped__", "torch.autograd.graph: _engine_run_backward"
)
def _compiled_autograd(edits: Edits, compiled_autograd: ModuleType, graph: ModuleType) -> None:
    enabled_by: list[ThreadState] = []

    def enable(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        enabled_by.append(thread := this_thread())
        try:
            yield from original(**arguments)
        finally:
            enabled_by.remove(thread)

    def watch_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if enabled_by and any(thread is not this_thread() for thread in enabled_by.copy()):
            warnings.warn(_COMPILED_AUTOGRAD, ThreadSafetyWarning, stacklevel=1)
        return original(*args, **kwargs)

    wrap_in_place(edits, compiled_autograd._enable.__wrapped__, enable)
    wrap_in_place(edits, graph._engine_run_backward, watch_backward)
