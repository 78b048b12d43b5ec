"""To read one key of a dict, Dynamo walks all of it in Python.

If another thread adds or drops other keys meanwhile, which eager code allows, the compile fails with
"dictionary changed size during iteration". Here Dynamo then walks a copy.
"""

import collections
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import uses, wrap_in_place
from ..._patch import NotNeeded, Patch
from ..groundwork import OUR_FRAMES

patch = Patch("changing_dicts", "a compile can read a dict that another thread is changing", uses=OUR_FRAMES)

_DICTS = (dict, collections.defaultdict, collections.OrderedDict)
_CHANGED = re.compile("(changed|changed size|mutated) during iteration")


@patch.step(
    "torch._dynamo.variables.builder: VariableBuilder._wrap",
    "torch._dynamo.side_effects: SideEffects._track_obj",
)
def _walk_a_copy(edits: Edits, builder: ModuleType, side_effects: ModuleType) -> None:
    originals: dict[int, Any] = {}  # by the id of the copy; protected by the compile lock

    def wrap(original: Callable[..., Any], /, self: Any, value: Any) -> Any:
        try:
            return original(self, value)
        except RuntimeError as error:
            if type(value) not in _DICTS or not _CHANGED.search(str(error)):
                raise
        copy = value.copy()
        originals[id(copy)] = value
        try:
            return original(self, copy)
        finally:
            del originals[id(copy)]

    def track(original: Callable[..., Any], /, self: Any, item: Any, **arguments: Any) -> Any:
        """Dynamo tells by identity whether it has met an object before."""
        return original(self, originals.get(id(item), item), **arguments)

    if uses(builder.VariableBuilder._wrap, "_dict_items_and_order"):
        raise NotNeeded("this torch walks a copy itself")
    expect_parameters(builder.VariableBuilder._wrap, "self", "value")
    expect_parameters(side_effects.SideEffects._track_obj, "self", "item")
    wrap_in_place(edits, builder.VariableBuilder._wrap, wrap)
    wrap_in_place(edits, side_effects.SideEffects._track_obj, track)
