"""A compile saves the default dtype, determinism and matmul precision, and puts them back afterwards.

A setting that another thread chose meanwhile is lost, or the compile, which saw both values, fails with
"Global state changed while dynamo tracing". A graph is traced for one set of values, so here a change
waits for the compile in progress. Setting a value that already holds does not wait.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits
from ..._editing.rewrite import redirect, wrap_in_place
from ..._patch import Patch
from ..groundwork import LOCK

patch = Patch(
    "settings", "a compile does not revert a process-wide setting made by another thread", uses=LOCK
)

_ALREADY_HOLDS: dict[str, Callable[..., bool]] = {
    "set_default_tensor_type": lambda t: False,
    "set_deterministic_debug_mode": lambda debug_mode: debug_mode == torch.get_deterministic_debug_mode(),
    "set_float32_matmul_precision": lambda precision: precision == torch.get_float32_matmul_precision(),
    "use_deterministic_algorithms": lambda mode, warn_only: (
        mode is torch.are_deterministic_algorithms_enabled()
        and warn_only is torch.is_deterministic_algorithms_warn_only_enabled()
    ),
}


def _wait_in(name: str, already_holds: Callable[..., bool]) -> None:
    @patch.step(f"torch: {name}", name=name)
    def apply(edits: Edits, root: ModuleType) -> None:
        wrap_in_place(edits, getattr(root, name), _between_compiles(already_holds))


for _name, _already_holds in _ALREADY_HOLDS.items():
    _wait_in(_name, _already_holds)


@patch.step("torch: set_default_dtype _C._set_default_dtype _C.get_default_dtype")
def _set_default_dtype(edits: Edits, root: ModuleType) -> None:
    """Waits at the C function. With `hand_swaps` applied, the call does not get there: that waits itself."""
    change, real = _between_compiles(lambda dtype: dtype is real()), root._C.get_default_dtype
    setter = functools.partial(change, root._C._set_default_dtype)
    redirect(edits, root.set_default_dtype, {"_C._set_default_dtype": setter})


@patch.step("torch.backends.cuda: cuBLASModule.__setattr__")
def _matmul_flags(edits: Edits, cuda_backend: ModuleType) -> None:
    def assign(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with compile_lock:
            return wrapped(*args, **kwargs)

    edits.wrap(cuda_backend.cuBLASModule, "__setattr__", assign)


def _between_compiles(already_holds: Callable[..., bool]) -> Callable[..., None]:
    def change(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            harmless = already_holds(*args, **kwargs)
        except (RuntimeError, TypeError):  # a value that cannot be read, or arguments that are new to us
            harmless = False
        if harmless:
            return original(*args, **kwargs)
        with compile_lock:
            return original(*args, **kwargs)

    return change
