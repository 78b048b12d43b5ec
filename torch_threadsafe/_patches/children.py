"""A child that `multiprocessing` starts with spawn or forkserver is a new interpreter, and has no patches.

Its threads race as on stock torch, though the program has called `install()`. Here it gets what the parent
has, as soon as it imports torch.
"""

import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from .._editing.edits import Edits
from .._patch import Patch
from .._registry import installed_as

patch = Patch("children", "children started with spawn or forkserver get their parent's patches")

_PACKAGE = __name__.partition(".")[0]


class _Call:
    """Unpickling this makes a call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> Any:
        return self._call


@patch.step("multiprocessing.spawn: get_preparation_data prepare")
def _install_in_child(edits: Edits, spawn: ModuleType) -> None:
    def with_patches(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        data, after_import = wrapped(*args, **kwargs), wrapt.register_post_import_hook
        # The child unpickles all of this before it acts on any, so its path must be set first. Nothing here
        # is of this package, whose import brings torch's. Either of the two can come first.
        calls = [
            _Call(spawn.prepare, {"sys_path": data["sys_path"]}),
            _Call(after_import, operator.methodcaller("install", *installed_as()), _PACKAGE),
            _Call(after_import, functools.partial(__import__, _PACKAGE), "torch"),
        ]
        return {**data, _PACKAGE: calls}

    edits.wrap(spawn, "get_preparation_data", with_patches)
