"""`torch._dynamo`, `torch._inductor` and transformers import one another in cycles.

Python locks each module separately. Two threads that enter a cycle at different points would wait for
each other, so Python lets one go on with a half-imported module: "cannot import name ... from partially
initialized module". Giving all these modules one and the same import lock admits one importer at a time.
It is a lock of Python's own kind, so Python still detects cycles that run through other packages.
"""

import importlib._bootstrap
from typing import Any

from ..._patch import Patch
from ..._primitives.edits import Edits, expect_parameters
from ..._primitives.forks import after_fork
from ..groundwork import OUR_FRAMES

patch = Patch(
    "imports", "one thread at a time imports modules of torch, Triton and transformers", uses=OUR_FRAMES
)

_PACKAGES = ("torch", "functorch", "triton", "transformers")
_bootstrap: Any = importlib._bootstrap
_shared: list[Any] = []  # the lock, made on first use

after_fork(_shared.clear)


@patch.step("importlib: _bootstrap._get_module_lock _bootstrap._module_locks _bootstrap._ModuleLock")
def _one_lock(edits: Edits) -> None:
    own_lock, in_use, new_lock = _bootstrap._get_module_lock, _bootstrap._module_locks, _bootstrap._ModuleLock
    expect_parameters(own_lock, "name")

    def get_module_lock(name: str) -> Any:
        if name.partition(".")[0] not in _PACKAGES or name in in_use:  # in use: begun before install()
            return own_lock(name)
        if not _shared:
            _shared.append(new_lock(", ".join(_PACKAGES)))
        return _shared[0]

    edits.replace(_bootstrap, "_get_module_lock", get_module_lock)
