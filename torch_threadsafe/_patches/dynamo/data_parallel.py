"""`nn.DataParallel` runs a copy of a module on a thread for each GPU, and leaves two things behind.

A copy of a compiled module still calls the original, with its weights on the first GPU. And the threads are
told that autocast is on but not in which dtype, so under bfloat16 they compute in float16, and overflow.
"""

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._core.context import Block
from ..._core.slot import Slot
from ..._editing.edits import Edits
from ..._editing.rewrite import redirect, wrap_in_place
from ..._patch import Patch
from ..groundwork import SCOPES
from .contexts import context_of

patch = Patch(
    "data_parallel", "nn.DataParallel's replicas are compiled and keep autocast's dtype", uses=SCOPES
)


@patch.step("torch.nn.parallel.parallel_apply: parallel_apply")
def _autocast_dtype(edits: Edits, module: ModuleType) -> None:
    dtype: Slot[torch.dtype | None] = Slot(None)

    def apply(original: Callable[..., Any], /, **arguments: Any) -> Any:
        with Block({dtype: torch.get_autocast_dtype("cuda")}):
            return original(**arguments)

    def autocast(device_type: str, **options: Any) -> torch.autocast:
        return torch.autocast(device_type, dtype.get() if device_type == "cuda" else None, **options)

    redirect(edits, module.parallel_apply, {"torch.amp.autocast": autocast})
    wrap_in_place(edits, module.parallel_apply, apply)


@patch.step("torch.nn.modules.module: Module._replicate_for_data_parallel Module._compiled_call_impl")
def _compiled_in_place(edits: Edits, module: ModuleType) -> None:
    """For `module.compile()`."""

    def replicate(original: Callable[..., Any], /, self: Any) -> Any:
        replica = original(self)
        if (context := context_of(self._compiled_call_impl)) is not None:
            own: Any = weakref.ref(replica)  # a cycle would keep its weights on the GPU until a collection
            replica._compiled_call_impl = lambda *args, **kwargs: context(own()._call_impl)(*args, **kwargs)
        return replica

    wrap_in_place(edits, module.Module._replicate_for_data_parallel, replicate)


@patch.step("torch._dynamo.eval_frame: OptimizedModule._replicate_for_data_parallel")
def _compiled_wrapper(edits: Edits, eval_frame: ModuleType) -> None:
    """For `torch.compile(module)`. It passes assignments on, so torch's way would edit the original."""

    def replicate(self: Any) -> Any:
        # The inner module is a stand-in. The caller replaces it with a complete replica afterwards.
        modules, context = {"_orig_mod": self._orig_mod._replicate_for_data_parallel()}, self.dynamo_ctx
        replica = object.__new__(type(self))
        vars(replica).update(vars(self), _modules=modules, _is_replica=True)
        replica.forward = lambda *args, **kwargs: context(modules["_orig_mod"]).forward(*args, **kwargs)
        return replica

    edits.replace(eval_frame.OptimizedModule, "_replicate_for_data_parallel", replicate)
