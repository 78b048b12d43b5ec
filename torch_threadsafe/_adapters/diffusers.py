"""diffusers races as it loads a model, and when threads share a pipeline.

- While it loads a model it changes the default dtype and switches torch's init functions off. Other threads
  then build half-precision or uninitialised models, and loads that overlap leave the process that way for
  good. Here both changes cover only the load.
- A pipeline keeps a call's options on itself, and its steps in the scheduler. Some also cast their VAE, or
  fill caches in their models. Calls that overlap get wrong pictures, or an `IndexError`. Here the first call
  works on these very objects, where a progress bar looks for it, and the others on copies.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .._core.attributes import own_block, own_setattr
from .._core.context import is_threaded
from .._core.locks import after_fork, lock_of
from .._editing.edits import Edits
from .._editing.rewrite import wrap_in_place
from .._patch import Patch
from .._patches.groundwork import SCOPES
from .._patches.state.hand_swaps import default_dtype, dtype_block, patch
from .._replicas.copying import by_class, copy_sharing_weights
from ._common import for_each_subclass, last_caller_restores, wrap_method

sharing = Patch("diffusers_sharing", "a shared pipeline answers each thread as it would alone", uses=SCOPES)

_MODELING = "diffusers.models.modeling_utils"


@patch.step(f"{_MODELING}: no_init_weights.__wrapped__")
def _diffusers_init(edits: Edits, modeling: ModuleType) -> None:
    own_block(edits, modeling.no_init_weights, {"setattr": own_setattr})


@patch.step(f"{_MODELING}: ModelMixin.from_pretrained.__wrapped__", needs=[default_dtype])
def _diffusers_dtype(edits: Edits, modeling: ModuleType) -> None:
    def load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with dtype_block():
            return original(*args, **kwargs)

    wrap_in_place(edits, modeling.ModelMixin.from_pretrained.__wrapped__, load)


@sharing.step("diffusers.hooks.layerwise_casting: LayerwiseCastingHook.post_forward")
def _casting(edits: Edits, casting: ModuleType) -> None:
    last_caller_restores(edits, casting.LayerwiseCastingHook, only_casts=True)


class _Call(NamedTuple):
    thread: int
    pipeline: Any
    view: Any
    """What it runs on: the pipeline, or a shallow copy."""


_calls: dict[object, _Call] = {}
_in_use: dict[int, Any] = {}
"""By id, the objects that a call is changing. Each has what other calls are to copy in its place."""
_CAST = object()
"""That for a model which is only cast from float16 and back. No value changes, so they copy the model."""
_has_gil = getattr(sys, "_is_gil_enabled", lambda: True)


@sharing.step(
    "diffusers.pipelines.pipeline_utils: DiffusionPipeline.__setattr__", "torch: Tensor._make_subclass"
)
def _pipelines(edits: Edits, pipelines: ModuleType) -> None:
    def mend(cls: type) -> None:
        if "__call__" in vars(cls) and cls.__module__.startswith(("diffusers.", "diffusers_modules.")):
            wrap_method(edits, cls, "__call__", _call)

    def assign(original: Callable[..., None], pipeline: Any, name: str, value: Any) -> None:
        """A call's callback cancels that call. Anybody else cancels all."""
        calls = [call for call in list(_calls.values()) if call.pipeline is pipeline]
        if name != "_interrupt" or not value or not calls:
            return original(pipeline, name, value)
        for call in [call for call in calls if call.thread == threading.get_ident()] or calls:
            original(call.view, name, value)
        return None

    wrap_method(edits, pipelines.DiffusionPipeline, "__setattr__", assign)
    for_each_subclass(edits, pipelines.DiffusionPipeline, mend)


def _call(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    thread = threading.get_ident()
    if any(call.view is pipeline and call.thread == thread for call in list(_calls.values())):
        return original(pipeline, *args, **kwargs)  # through super(), or from a callback
    models = [each for each in list(vars(pipeline).values()) if isinstance(each, torch.nn.Module)]
    with ExitStack() as stack:
        if hasattr(pipeline, "_offload_device") or any(map(_is_offloaded, models)):
            for model in sorted(models, key=id):  # There is room on the device for one call's weights.
                stack.enter_context(lock_of(model))
            view = pipeline
        else:
            view = _view(pipeline, stack)
        stack.callback(_calls.pop, stack, None)
        _calls[stack] = _Call(thread, pipeline, view)
        return original(view, *args, **kwargs)


def _view(pipeline: Any, stack: ExitStack) -> Any:
    """The pipeline if all that the call changes is free, and else one with copies of what is not."""
    state, copies = vars(pipeline).copy(), {}
    for name, part in state.items():
        is_model = isinstance(part, torch.nn.Module)
        change = _change(part, pipeline) if is_model else hasattr(part, "set_timesteps") or name == "guider"
        if not change:
            continue
        with lock_of(part):
            if (source := _in_use.get(id(part))) is _CAST:
                copies[name] = torch.nn.Module.half(copy_sharing_weights(part))
            elif source is not None:
                copies[name] = copy_sharing_weights(source)
            else:  # A scheduler begins each call afresh. A model must be copied before it is changed.
                stack.callback(_in_use.pop, id(part), None)
                if change is _CAST and _has_gil():  # without which a cast cannot be read in one piece
                    _in_use[id(part)] = _CAST
                else:
                    _in_use[id(part)] = copy_sharing_weights(part) if is_model and is_threaded() else part
    if not copies and _in_use.setdefault(id(pipeline), stack) is stack:
        stack.callback(_in_use.pop, id(pipeline), None)
        return pipeline
    view = object.__new__(type(pipeline))
    vars(view).update(state | copies, _interrupt=False)
    return view


def _hooks(model: torch.nn.Module) -> list[Any]:
    if "_diffusers_hook" not in vars(model):
        return []
    registries = [vars(module).get("_diffusers_hook") for module in model.modules()]
    return [hook for registry in registries if registry is not None for hook in registry.hooks.values()]


def _is_offloaded(model: torch.nn.Module) -> bool:
    hooks = [vars(model).get("_hf_hook"), *_hooks(model)]
    return any(type(hook).__name__ in ("CpuOffload", "GroupOffloadingHook") for hook in hooks)


def _change(model: Any, pipeline: Any) -> object:
    """Whether a call casts `model`, swaps its attention, or keeps a cache in it. `_CAST` if it only casts."""
    if id(model) in _in_use or any(hook._is_stateful for hook in _hooks(model)):
        return True
    if not hasattr(type(model), "decode"):
        return "pag_applied_layers" in vars(pipeline) and hasattr(type(model), "set_attn_processor")
    if not _names_in(type(model)).isdisjoint(("_feat_map", "_clear_conv_cache")):
        return True
    if "force_upcast" not in _names_in(type(pipeline)) or not getattr(model.config, "force_upcast", True):
        return False
    if getattr(next(model.parameters(), None), "dtype", None) is torch.float16:
        return _CAST
    return model.dtype == torch.float16 or id(model) in _in_use  # A call may have cast it just now.


@by_class
def _names_in(cls: Any) -> set[str]:
    """The attributes that diffusers' own methods of a class mention."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("diffusers")]
    methods = [
        inspect.unwrap(each) for base in own for each in vars(base).values() if inspect.isfunction(each)
    ]
    return {name for method in methods for name in method.__code__.co_names}


after_fork(_in_use.clear)
