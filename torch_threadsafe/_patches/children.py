"""A child that `multiprocessing` starts with spawn or forkserver is a new interpreter, and has no patches.

Its threads race as on stock torch, though the program has called `install()`. Here it gets what the parent
has, before it imports the main module.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._patch import Patch
from .._primitives.edits import Edits

patch = Patch("children", "children started with spawn or forkserver get their parent's patches")


class _Call:
    """Unpickling this makes a call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


@patch.step("multiprocessing.spawn: get_preparation_data prepare")
def _install_in_child(edits: Edits, spawn: ModuleType) -> None:
    def with_patches(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from .._registry import install, installed_as  # which imports this module

        data = wrapped(*args, **kwargs)
        # The child unpickles all of this before it acts on any, so its path must be set first.
        path = _Call(spawn.prepare, {"sys_path": data["sys_path"]})
        return {**data, "torch_threadsafe": [path, _Call(install, *installed_as())]}

    edits.wrap(spawn, "get_preparation_data", with_patches)
