"""PEFT races as it loads an adapter, and when threads share a model.

- With `low_cpu_mem_usage=True`, it replaces `nn.Module.register_parameter` and some of torch's factories. A
  model that another thread builds or loads meanwhile gets meta weights, without an error. Here the
  replacements, and the flag that suspends them, cover only their block.
- It writes what is meant for one call or block into the layers: `adapter_names=` as hooks, and
  `disable_adapter()` and a LoRA scale as attributes. Other threads then silently get that adapter, that scale
  or none. Here each is a block, and the layers give every caller the values of the blocks that cover it.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._core.attributes import Global, own_block
from .._core.context import Block, History, here
from .._core.locks import new_lock
from .._core.slot import Slot, as_block, yield_as_block
from .._editing.edits import Edits
from .._editing.rewrite import Attribute, redirect, wrap_in_place
from .._patch import Patch
from .._patches.groundwork import SCOPES
from .._patches.state.hand_swaps import own_registration, patch
from ._common import turns_of, wrap_method

sharing = Patch(
    "peft_sharing", "an adapter or scale that is chosen for a call or block is its own", uses=SCOPES
)


class _Flags:
    """Stands for the function on which PEFT keeps its flag."""

    def __init__(self) -> None:
        self._slot = Slot(False)

    _skip = property(lambda self: self._slot.get(), lambda self, skip: self._slot.set(skip))


@patch.step("peft.utils.integrations: _init_on_device.__wrapped__ _skip_init_on_device.__wrapped__")
def _peft(edits: Edits, integrations: ModuleType) -> None:
    # Not dispatchers, which other threads' compiles would trace and guard on.
    factories = {name: Global(edits, torch, name) for name in ("empty", "zeros", "ones", "full")}

    def set_factory(module: ModuleType, name: str, factory: Any) -> None:
        factories[name].set(factory)

    flags, on_device = {"_init_on_device": _Flags()}, integrations._init_on_device.__wrapped__
    redirect(edits, on_device, flags | {"setattr": set_factory})
    own_registration(edits, on_device)
    own_block(edits, integrations._skip_init_on_device, flags)


class _Getter(dict[Any, Any]):
    """Its `__getitem__` makes a property that Dynamo takes for one in C, so reads and guards on untraced."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __missing__(self, instance: Any) -> Any:
        return self._read(instance)


_Values = dict[tuple[Any, str], Any]
_assigned: Slot[_Values] = Slot({})
"""A block's own values, by layer and attribute."""
_ABSENT: Any = object()


def _holder(key: tuple[Any, str]) -> _Values:
    return next((own for block in here().blocks if key in (own := block.values.get(_assigned, ()))), {})


def _divide(edits: Edits, cls: type, name: str) -> None:
    """Keep what a block of `_with_own_attributes` assigns to this attribute from the threads outside it."""
    default = getattr(cls, name, _ABSENT)

    def read(layer: Any) -> Any:
        value = layer.__dict__.get(name, default)
        if _assigned.blocks:
            value = _holder((layer, name)).get((layer, name), value)
        if value is _ABSENT:
            raise AttributeError(name)
        return value

    def assign(layer: Any, value: Any) -> None:
        block, key = here().recording, (layer, name)
        if block and _assigned in block.values:
            block.values[_assigned][key] = value
        elif own := _holder(key):
            own[key] = value
        else:
            layer.__dict__[name] = value

    # Under a second name, since Dynamo's guards look into a module's dict first, past any property.
    edits.add(cls, alias := f"_threadsafe{name}", property(_Getter(read).__getitem__))
    edits.add(cls, name, property(lambda layer: getattr(layer, alias), assign))


def _keep_changes(own: _Values) -> None:
    """After a block. As on stock, what it has not put back stays."""
    for (layer, name), value in own.items():
        if value != getattr(layer, name):
            setattr(layer, name, value)


def _with_own_attributes(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
    if is_dynamo_compiling():
        return (yield from original(**arguments))
    own: _Values = {}
    try:
        yield from yield_as_block(original(**arguments), {_assigned: own})
    finally:
        _keep_changes(own)


@sharing.step(
    "peft.peft_model: PeftModel.disable_adapter.__wrapped__",
    "peft.mixed_model: PeftMixedModel.disable_adapter.__wrapped__",
    "peft.tuners.tuners_utils: BaseTunerLayer._disable_adapters",
    "peft.utils.other: AuxiliaryTrainingWrapper.disable_adapters",
)
def _disable_adapter(
    edits: Edits, models: ModuleType, mixed: ModuleType, tuners: ModuleType, other: ModuleType
) -> None:
    def disable(original: Callable[..., Iterator[None]], /, self: Any) -> Iterator[None]:
        if self.active_peft_config.is_prompt_learning:
            _switch(self, "forward", "base_model.forward")
            _switch(self, "prepare_inputs_for_generation", "base_model_prepare_inputs_for_generation")
        return _with_own_attributes(original, self=self)

    _divide(edits, tuners.BaseTunerLayer, "_disable_adapters")
    _divide(edits, other.AuxiliaryTrainingWrapper, "_disable_adapters")
    _divide(edits, models.PeftModel, "_adapters_disabled")
    block, nowhere = models.PeftModel.disable_adapter.__wrapped__, Attribute(_Nowhere(), "value")
    redirect(edits, block, {"self.forward": nowhere, "self.prepare_inputs_for_generation": nowhere})
    wrap_in_place(edits, block, disable)
    wrap_in_place(edits, mixed.PeftMixedModel.disable_adapter.__wrapped__, _with_own_attributes)


class _Nowhere:
    value = property(lambda self: None, lambda self, value: None)


def _switch(model: Any, name: str, plain: str) -> None:
    """To disable a learnt prompt, PEFT replaces methods of the model. This has each call choose instead."""
    if getattr(tuned := getattr(model, name), "func", None) is not _choose:
        choose = functools.partial(_choose, model, tuned, operator.attrgetter(plain))
        setattr(model, name, functools.update_wrapper(choose, tuned))


def _choose(model: Any, tuned: Any, plain: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (plain(model) if model._adapters_disabled else tuned)(*args, **kwargs)


_lock, _calls_with_gradients = new_lock(), History()
_frozen: Slot[list[torch.Tensor]] = Slot([])


@sharing.step(
    "peft.peft_model: PeftModel._enable_peft_forward_hooks",
    "peft.utils.other: _set_layer_requires_grad",
    needs=[_disable_adapter],
)
def _gradients(edits: Edits, models: ModuleType, other: ModuleType) -> None:
    """`disable_adapter()` also freezes the adapter. It must not while an overlapping thread trains that."""

    def freeze(original: Callable[..., None], /, layer: Any, requires_grad: bool) -> None:
        if is_dynamo_compiling() or requires_grad or (block := here().recording) not in _assigned.blocks:
            return original(layer, requires_grad)
        with _lock:
            if here().known.get(_calls_with_gradients, 0) == _calls_with_gradients.last:
                weights = [layer] if isinstance(layer, torch.Tensor) else layer.parameters()
                _frozen.set_in(block, frozen := block.values.get(_frozen, []))
                frozen += [weight for weight in weights if weight.requires_grad]
                original(layer, requires_grad)
        return None

    def call(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            with _lock:
                _calls_with_gradients.note(here())
                for block in set(_frozen.blocks).difference(here().blocks):
                    while frozen := block.values.get(_frozen):
                        frozen.pop().requires_grad_(True)
        return original(model, *args, **kwargs)

    wrap_in_place(edits, other._set_layer_requires_grad, freeze)
    wrap_method(edits, models.PeftModel, "_enable_peft_forward_hooks", call)


@sharing.step("peft.peft_model: PeftModelForCausalLM.generate PeftModelForSeq2SeqLM.generate")
def _learnt_prompts(edits: Edits, models: ModuleType) -> None:
    """With a learnt prompt, `generate` replaces a method of the base model while it runs."""

    def generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not model.active_peft_config.is_prompt_learning:
            return original(model, *args, **kwargs)
        return turns_of(model.base_model).run(object(), original, model, *args, **kwargs)

    wrap_method(edits, models.PeftModelForCausalLM, "generate", generate)
    wrap_method(edits, models.PeftModelForSeq2SeqLM, "generate", generate)


class _OwnHook:
    """Passes an option to a layer, in the calls that its block covers."""

    def __init__(self, block: Block, hook: Callable[..., Any]) -> None:
        self.block, self.hook = block, hook

    applies = property(_Getter(lambda self: self.block.is_open and self.block in here().blocks).__getitem__)

    def __call__(self, *arguments: Any) -> Any:  # torch leaves out `kwargs` if the hook has just been removed
        return self.hook(*arguments) if self.applies else None


def _make_hook(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Those for gradient checkpointing have positional arguments, and outlast the call."""
    hook = functools.partial(function, *args, **kwargs)
    if is_dynamo_compiling() or args or (block := here().recording) is None:
        return hook
    return _OwnHook(block, hook)


def _with_own_hooks(original: Callable[..., Iterator[None]], /, *args: Any, **kwargs: Any) -> Iterator[None]:
    if kwargs.get("adapter_names") is None and kwargs.get("alora_offsets") is None:
        return original(*args, **kwargs)
    return as_block(original, *args, **kwargs)


def _adapter_names(edits: Edits, tuner: ModuleType) -> None:
    hooks = getattr(tuner, f"{tuner.__name__.split('.')[2].title()}Model")._enable_peft_forward_hooks
    redirect(edits, hooks.__wrapped__, {"partial": _make_hook})
    wrap_in_place(edits, hooks.__wrapped__, _with_own_hooks)


for _name in ("lora", "road", "glora"):
    _touches = f"peft.tuners.{_name}.model: {_name.title()}Model._enable_peft_forward_hooks.__wrapped__"
    sharing.step(_touches, name=f"{_name}_names")(_adapter_names)


@sharing.step("peft.tuners.lora.layer: LoraLayer")
def _scaling(edits: Edits, lora: ModuleType) -> None:
    _divide(edits, lora.LoraLayer, "scaling")


@sharing.step("peft.helpers: rescale_adapter_scale.__wrapped__", needs=[_scaling])
def _rescale(edits: Edits, helpers: ModuleType) -> None:
    wrap_in_place(edits, helpers.rescale_adapter_scale.__wrapped__, _with_own_attributes)


@sharing.step(
    "diffusers.utils.peft_utils: scale_lora_layers unscale_lora_layers",
    "peft.tuners.lora.layer: LoraLayer",
    needs=[_scaling],
)
def _scale_of_a_call(edits: Edits, utils: ModuleType, lora: ModuleType) -> None:
    """diffusers multiplies each layer's scale before a forward, and divides it afterwards."""

    def scale(original: Callable[..., None], /, model: Any, weight: Any) -> None:
        if not is_dynamo_compiling() and weight != 1:
            layers = [each for each in model.modules() if isinstance(each, lora.LoraLayer)]
            Block({_assigned: {(layer, "scaling"): dict(layer.scaling) for layer in layers}}, owner=model)
        original(model, weight)

    def unscale(original: Callable[..., None], /, model: Any, weight: Any) -> None:
        original(model, weight)
        if is_dynamo_compiling() or weight is None or weight == 1:
            return
        if block := next((block for block in here().blocks if block.owner is model), None):
            own = block.values[_assigned]
            block.end()
            _keep_changes(own)

    wrap_in_place(edits, utils.scale_lora_layers, scale)
    wrap_in_place(edits, utils.unscale_lora_layers, unscale)
