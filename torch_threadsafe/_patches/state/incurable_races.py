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
from ..._primitives.rewrite import wrap_in_place
from ..._primitives.threads import other_threads
from ..groundwork import OUR_FRAMES

patch = Patch("limits", "warns when the program meets a race that has no cure", uses=OUR_FRAMES)

_EXPORT = (
    "Other threads ran during torch.export, which switches off cuDNN, oneDNN and NNPACK for the whole "
    "process. Meanwhile their operators used other kernels, which are slower and may round differently. "
    "Export also puts fake tensors into the module, which a compiled call of that same module can pick up. "
    "Export before the threads start, or in another process."
)
_COMPILED_AUTOGRAD = (
    "Other threads ran while compiled autograd was enabled, which it is for the whole process. Their "
    "backward passes go through it too, and two at once raise or crash. Run backward passes on one thread "
    "only, or leave compiled autograd off."
)


def _warn_if_others_run(edits: Edits, context_manager: Any, message: str) -> None:
    def watched(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        try:
            yield from original(**arguments)
        finally:  # an error may be the race's doing
            if other_threads():
                warnings.warn(message, ThreadSafetyWarning, stacklevel=1)

    wrap_in_place(edits, context_manager.__wrapped__, watched)


@patch.step("torch.export._trace: _ignore_backend_decomps.__wrapped__")
def _export(edits: Edits, trace: ModuleType) -> None:
    _warn_if_others_run(edits, trace._ignore_backend_decomps, _EXPORT)


@patch.step("torch._dynamo.compiled_autograd: _enable.__wrapped__")
def _compiled_autograd(edits: Edits, compiled_autograd: ModuleType) -> None:
    _warn_if_others_run(edits, compiled_autograd._enable, _COMPILED_AUTOGRAD)
