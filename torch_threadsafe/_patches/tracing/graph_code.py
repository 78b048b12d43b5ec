"""An FX graph generates its Python code by renaming its own nodes for the duration.

A compiled graph does so lazily, at its first call and outside the compile lock. Threads that make that call
together undo each other's names, and the code fails with "NameError: name 'primals_4' is not defined", or
reads the wrong variable. Here they take turns on a lock of that one graph.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._core.locks import lock_of
from ..._editing.edits import Edits
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import OUR_FRAMES

patch = Patch("graph_code", "one thread at a time generates the code of an FX graph", uses=OUR_FRAMES)


@patch.step("torch.fx.graph: Graph.python_code")
def _generation(edits: Edits, graph: ModuleType) -> None:
    wrap_in_place(edits, graph.Graph.python_code, _generate)


def _generate(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    with lock_of(self):
        return original(self, *args, **kwargs)
