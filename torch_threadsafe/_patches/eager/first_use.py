"""Set-ups that run on first use look, build and store, with no lock between the look and the store.

Two first callers of a lazy module initialise it twice, so one computes with weights that are then replaced.
`load_inline` imports an extension that the other thread has not built yet. `torch.hub.load` unpacks another
repository's archive, and caches it for good. Here they take turns, and the second finds the work done.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..._core.locks import lock_of, new_lock
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._patch import Patch
from ..groundwork import OUR_FRAMES

patch = Patch("first_use", "a lazy module, extension or hub repository is set up once", uses=OUR_FRAMES)


@patch.step("torch.nn.modules.lazy: LazyModuleMixin._infer_parameters")
def _lazy_modules(edits: Edits, lazy: ModuleType) -> None:
    def infer(original: Callable[..., None], /, self: Any, module: Any, **arguments: Any) -> None:
        with lock_of(module):
            if hasattr(module, "_initialize_hook"):
                original(self, module, **arguments)

    expect_parameters(lazy.LazyModuleMixin._infer_parameters, "self", "module")
    wrap_in_place(edits, lazy.LazyModuleMixin._infer_parameters, infer)


@patch.step("torch.utils.cpp_extension: load_inline _jit_compile")
def _extensions(edits: Edits, cpp_extension: ModuleType) -> None:
    locks: dict[str, Any] = {}

    def build(original: Callable[..., Any], /, name: str, **arguments: Any) -> Any:
        with locks.setdefault(name, new_lock()):
            return original(name, **arguments)

    for function in (cpp_extension.load_inline, cpp_extension._jit_compile):
        expect_parameters(function, "name")
        wrap_in_place(edits, function, build)


@patch.step("torch.hub: _get_cache_or_reload")
def _hub(edits: Edits, hub: ModuleType) -> None:
    lock = new_lock()  # one for all repositories: their archives are all called main.zip

    def fetch(original: Callable[..., Any], /, **arguments: Any) -> Any:
        with lock:
            return original(**arguments)

    wrap_in_place(edits, hub._get_cache_or_reload, fetch, rare=True)
