"""An Inductor kernel with several configurations picks one at its first launch, outside any lock.

Threads that launch it together each benchmark it, and so disturb one another's timings, and each discards
the losing launchers while the others are still running them. Here one thread tunes and the rest wait.
"""

from types import ModuleType
from typing import Any

from ..._core.locks import lock_of
from ..._editing.edits import Edits
from ..._patch import Patch
from ..groundwork import OUR_FRAMES

patch = Patch(
    "inductor_autotuner", "an Inductor kernel is tuned by one thread at its first launch", uses=OUR_FRAMES
)


@patch.step("torch._inductor.runtime.triton_heuristics: CachingAutotuner.autotune_to_one_config")
def _tune_once(edits: Edits, heuristics: ModuleType) -> None:
    edits.wrap(heuristics.CachingAutotuner, "autotune_to_one_config", _tune)


def _tune(wrapped: Any, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    with lock_of(kernel):
        if len(kernel.launchers) != 1:
            wrapped(*args, **kwargs)
