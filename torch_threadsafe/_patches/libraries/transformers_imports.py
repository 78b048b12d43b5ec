"""Each package of transformers ends its import by putting a lazy module in its place in `sys.modules`.

A thread that imports it meanwhile has already picked up the original, waits for the import to end, and
then looks for names there: "cannot import name 'AutoModel' from 'transformers'". Here the original passes
such look-ups on to its replacement.
"""

import functools
import sys
from types import ModuleType
from typing import Any

from ..._patch import Patch
from ..._primitives.edits import Edits
from ..groundwork import OUR_FRAMES

patch = Patch(
    "transformers_imports",
    "threads can import from transformers for the first time together",
    uses=OUR_FRAMES,
)


@patch.step("transformers.utils.import_utils: _LazyModule")
def _lazy_modules(edits: Edits, import_utils: ModuleType) -> None:
    edits.wrap(import_utils._LazyModule, "__init__", _on_lazy_module)


def _on_lazy_module(wrapped: Any, lazy: ModuleType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    wrapped(*args, **kwargs)
    original = sys.modules.get(lazy.__name__)
    if type(original) is ModuleType:
        vars(original).setdefault("__getattr__", functools.partial(getattr, lazy))
