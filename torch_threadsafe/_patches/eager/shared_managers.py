"""`@torch.autocast(...)` enters one and the same object in every call, as does a shared `with amp:`.

It keeps what it must restore in attributes. Overlapping callers get each other's autocast state back, for the
rest of their thread's life. Here those attributes are per thread.
"""

from threading import get_ident
from types import ModuleType
from typing import Any

from ..._editing.edits import Edits
from ..._editing.rewrite import uses
from ..._patch import Patch, Unrecognised
from ..groundwork import OUR_FRAMES

patch = Patch(
    "shared_managers", "an autocast object or decorator restores each caller's own state", uses=OUR_FRAMES
)


class _OwnAttribute:
    """Not a `property`, which TorchScript would try to compile along with the class.

    A thread that has stored nothing reads the latest value, since a generator can end its block there.
    """

    def __init__(self, name: str) -> None:
        self._name, self._by_thread = name, f"_threadsafe_{name}"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        state = instance.__dict__
        if self._name not in state:
            raise AttributeError(self._name)
        return state.get(self._by_thread, {}).get(get_ident(), state[self._name])

    def __set__(self, instance: object, value: Any) -> None:
        state = instance.__dict__
        state[self._name] = state.setdefault(self._by_thread, {})[get_ident()] = value


@patch.step("torch.amp.autocast_mode: autocast.__enter__ autocast.__exit__")
def _autocast(edits: Edits, autocast_mode: ModuleType) -> None:
    for name in ("prev", "prev_fastdtype", "prev_cache_enabled"):
        if not uses(autocast_mode.autocast.__exit__, name):
            raise Unrecognised(f"autocast.__exit__ does not use {name}")
        edits.add(autocast_mode.autocast, name, _OwnAttribute(name))
