"""An FX graph generates its Python code by renaming its own nodes for the duration.

A compiled graph does so lazily, at its first call and outside the compile lock. Threads that make that call
together undo each other's names, and the code fails with "NameError: name 'primals_4' is not defined", or
reads the wrong variable. Here they take turns on a lock of that one graph.
"""

from types import ModuleType
from typing import Any

from .._patch import Patch
from .._primitives.edits import Edits
from .._primitives.forks import lock_of

patch = Patch("graph_code", "one thread at a time generates the code of an FX graph")


@patch.step("torch.fx.graph")
def _lock_generation(edits: Edits, graph: ModuleType) -> None:
    edits.wrap(graph.Graph, "python_code", _generate)


def _generate(wrapped: Any, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with lock_of(graph):
        return wrapped(*args, **kwargs)
