"""transformers races as it is imported, as it loads a model, and when threads share a model or tokenizer.

- Each of its packages ends its import by putting a lazy module in its place in `sys.modules`. A thread that
  imports it meanwhile has already picked up the original: "cannot import name 'AutoModel' from
  'transformers'". Here the original passes such look-ups on to its replacement.
- While it builds a model it changes the default dtype, the init functions and `tie_weights`. Serving threads
  then create half-precision tensors, and overlapping loads leave weights untied or on the meta device, in
  this and every later load. Here the changes cover only the load.
- A fast tokenizer stores the truncation and padding of a call, and a rotary embedding the frequencies for the
  prompt's length. Threads that share one get each other's lengths and logits. Here they take turns.
- Some models, most of them for speech, keep a call's state on themselves. Those calls take turns too.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from .._core.attributes import Global, make_scoped, own, own_block, own_getattr, own_setattr
from .._core.compile_lock import compile_lock
from .._core.locks import lock_of
from .._editing.edits import Edits, subclasses
from .._editing.rewrite import wrap_in_place
from .._editing.source import code_tree
from .._patch import Patch
from .._patches.groundwork import MODULE_GLOBALS, OUR_FRAMES, SCOPES
from .._patches.state.hand_swaps import default_dtype, dtype_block
from ._common import for_each_subclass, turns_of, wrap_method

imports = Patch(
    "transformers_imports",
    "threads can import from transformers for the first time together",
    uses=OUR_FRAMES,
)
loading = Patch(
    "transformers_loading", "from_pretrained changes nothing for other threads", uses=SCOPES + MODULE_GLOBALS
)
sharing = Patch(
    "transformers_sharing",
    "a shared transformers model or tokenizer answers each thread as it would alone",
    uses=OUR_FRAMES,
)


@imports.step("transformers.utils.import_utils: _LazyModule")
def _lazy_modules(edits: Edits, import_utils: ModuleType) -> None:
    edits.wrap(import_utils._LazyModule, "__init__", _on_lazy_module)


def _on_lazy_module(wrapped: Any, lazy: ModuleType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    wrapped(*args, **kwargs)
    original = sys.modules.get(lazy.__name__)
    if type(original) is ModuleType:
        vars(original).setdefault("__getattr__", functools.partial(getattr, lazy))


_MODELING, _INITIALIZATION = "transformers.modeling_utils", "transformers.initialization"
_ACCESSORS = {"getattr": own_getattr, "setattr": own_setattr}


@loading.step(f"{_MODELING}: local_torch_dtype.__wrapped__", needs=[default_dtype])
def _dtype(edits: Edits, modeling: ModuleType) -> None:
    def in_own_block(original: Callable[..., Iterator[None]], /, **arguments: Any) -> Iterator[None]:
        with dtype_block():
            yield from original(**arguments)

    wrap_in_place(edits, modeling.local_torch_dtype.__wrapped__, in_own_block)


@loading.step(f"{_INITIALIZATION}: guard_torch_init_functions.__wrapped__")
def _guarded_init(edits: Edits, initialization: ModuleType) -> None:
    own_block(edits, initialization.guard_torch_init_functions, _ACCESSORS)


@loading.step(f"{_INITIALIZATION}: no_init_weights.__wrapped__", f"{_MODELING}: PreTrainedModel.init_weights")
def _no_init(edits: Edits, initialization: ModuleType, modeling: ModuleType) -> None:
    method = {"PreTrainedModel.init_weights": own(modeling.PreTrainedModel, "init_weights")}
    own_block(edits, initialization.no_init_weights, _ACCESSORS | method)


@loading.step(f"{_INITIALIZATION}: no_tie_weights.__wrapped__", f"{_MODELING}: PreTrainedModel.tie_weights")
def _no_tying(edits: Edits, initialization: ModuleType, modeling: ModuleType) -> None:
    method = {"PreTrainedModel.tie_weights": own(modeling.PreTrainedModel, "tie_weights")}
    own_block(edits, initialization.no_tie_weights, method)


@loading.step(f"{_INITIALIZATION}: meta_device_safe_creation_ops.__wrapped__", "torch: linspace")
def _linspace(edits: Edits, initialization: ModuleType) -> None:
    # Not a dispatcher, which other threads' compiles would trace and guard on.
    targets = {"torch.linspace": Global(edits, torch, "linspace").attribute}
    own_block(edits, initialization.meta_device_safe_creation_ops, targets)


@loading.step(f"{_MODELING}: _is_quantized _is_ds_init_called")
def _flags(edits: Edits, modeling: ModuleType) -> None:
    make_scoped(edits, modeling, "_is_quantized", "_is_ds_init_called")


# The arguments that a call stores in the Rust tokenizer.
_STORED = (
    *("padding_strategy", "truncation_strategy", "max_length", "stride"),
    *("pad_to_multiple_of", "padding_side", "split_special_tokens"),
)


@sharing.step(
    "transformers.tokenization_utils_tokenizers: TokenizersBackend._encode_plus",
    "transformers.tokenization_utils_tokenizers: TokenizersBackend.set_truncation_and_padding",
    "transformers.tokenization_utils_base: PreTrainedTokenizerBase.__call__",
)
def _tokenizer(edits: Edits, fast: ModuleType, base: ModuleType) -> None:
    """Calls with the same settings still run in parallel."""

    def encode(original: Callable[..., Any], /, self: Any, **arguments: Any) -> Any:
        return turns_of(self).run([arguments.get(name) for name in _STORED], original, self, **arguments)

    def store(original: Callable[..., None], /, self: Any, **arguments: Any) -> None:
        with lock_of(self):  # the first of a group stores; the others find that done
            original(self, **arguments)

    def call(original: Callable[..., Any], /, self: Any, **arguments: Any) -> Any:
        if not hasattr(type(self), "_switch_to_target_mode"):
            return original(self, **arguments)
        return turns_of(self).run(object(), original, self, **arguments)  # It stores its language too.

    wrap_in_place(edits, fast.TokenizersBackend._encode_plus, encode)
    wrap_in_place(edits, fast.TokenizersBackend.set_truncation_and_padding, store)
    wrap_in_place(edits, base.PreTrainedTokenizerBase.__call__, call)


@sharing.step("transformers.modeling_rope_utils: dynamic_rope_update")
def _rotary_frequencies(edits: Edits, rope: ModuleType) -> None:
    def decorate(original: Callable[..., Any], /, **arguments: Any) -> Any:
        return _in_turns(original(**arguments))

    decorated = set(code_tree(rope.dynamic_rope_update.__code__))
    if any(name.startswith("transformers.models.") for name in list(sys.modules)):
        for cls in subclasses(torch.nn.Module):
            forward = vars(cls).get("forward")
            while forward is not None and getattr(forward, "__code__", None) not in decorated:
                forward = getattr(forward, "__wrapped__", None)
            if forward is not None:
                edits.replace(cls, "forward", _in_turns(vars(cls)["forward"]))
    wrap_in_place(edits, rope.dynamic_rope_update, decorate)


def _in_turns(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if "longrope" in str(self.rope_type) and "dynamic" not in str(self.rope_type):
                return _on_own_frequencies(forward, self, *args, **kwargs)
            return forward(self, *args, **kwargs)  # Dynamic scaling breaks the graph, so it gets the lock.
        # The lock's holder may need to compile, so one who is tracing must not wait for it.
        if not _depends_on_length(self) or compile_lock.held():
            return forward(self, *args, **kwargs)
        with lock_of(self):
            return forward(self, *args, **kwargs)

    return wrapper


def _on_own_frequencies(forward: Callable[..., Any], embedding: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only ever traced. The graph then writes to copies, and the module's buffers never change."""
    shared = {name: buffer for name, buffer in embedding._buffers.items() if name.endswith("inv_freq")}
    try:
        for name, buffer in shared.items():
            embedding._buffers[name] = buffer.clone()
        return forward(embedding, *args, **kwargs)
    finally:
        for name, buffer in shared.items():
            embedding._buffers[name] = buffer


def _depends_on_length(embedding: Any) -> bool:
    kinds = str(embedding.rope_type)  # a name, or a dict with one for each type of layer
    return "dynamic" in kinds or "longrope" in kinds


# By method, the classes that store a call's state on their instance and read it back. They come from a search
# of transformers 5.27 for assignments to `self`. What every call would assign alike is left out.
_STATEFUL = {
    "generate": (
        r"(Dia|GlmImage|Moshi|Qwen\w+Talker|VoxtralRealtime)ForConditionalGeneration"
        r"|RecurrentGemmaForCausalLM|DiffusionGemmaFor\w+|\w+For(RNNT|TDT)"
    ),
    "forward": (
        r"(Clvp|\w+Conformer|Wav2Vec2Bert)(Rotary|Rel)\w*(Embedding|Encoding)|\w+SinusoidalPositionalEmbedding"
        r"|Funnel(Encoder|Decoder)|NllbMoeTop2Router|RecurrentGemma(Model|ForCausalLM)"
    ),
    "_rescale_layers": "RwkvModel",
}


@sharing.step(f"{_MODELING}: PreTrainedModel", "transformers.generation.utils: GenerationMixin.generate")
def _state_of_a_call(edits: Edits, modeling: ModuleType, generation: ModuleType) -> None:
    seen: set[type] = set()

    def mend(model: type) -> None:
        """A file defines its layers before the models that use them."""
        if not (file := model.__module__).startswith("transformers.models.") or file not in sys.modules:
            return
        classes = [each for each in vars(sys.modules[file]).values() if isinstance(each, type)]
        for cls in {each for each in (*classes, model) if each.__module__ == file} - seen:
            seen.add(cls)
            for name, pattern in _STATEFUL.items():
                if hasattr(cls, name) and re.fullmatch(pattern, cls.__name__):
                    wrap_method(edits, cls, name, _alone)
            if cls.__name__ == "WhisperForConditionalGeneration":
                wrap_method(edits, cls, "generate", _generate)

    wrap_method(edits, generation.GenerationMixin, "generate", _generate)
    for_each_subclass(edits, modeling.PreTrainedModel, mend)


def _alone(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return turns_of(module).run(object(), original, module, *args, **kwargs)


def _generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls run together, except with an option that changes the model's configuration."""
    settings = kwargs.get("generation_config") or getattr(model, "generation_config", None)
    exits_early = kwargs.get("assistant_early_exit", getattr(settings, "assistant_early_exit", None))
    if exits_early or (
        kwargs.get("return_token_timestamps") and model.config._attn_implementation != "eager"
    ):
        return _alone(original, model, *args, **kwargs)
    stored = {name: value for name, value in kwargs.items() if name.startswith("depth_decoder_")}  # by CSM
    return turns_of(model).run(stored, original, model, *args, **kwargs)
