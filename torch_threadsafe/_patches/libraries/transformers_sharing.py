"""Calls that look read-only keep the state of one request on a transformers model or tokenizer.

A fast tokenizer stores the truncation and padding, and a rotary embedding the frequencies for the prompt's
length. Threads that share the object get each other's lengths and logits, without an error.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._patch import Patch
from ..._primitives.edits import Edits, subclasses
from ..._primitives.forks import lock_of
from ..._primitives.lock import compile_lock
from ..._primitives.rewrite import wrap_in_place
from ..._primitives.source import code_tree
from ..._primitives.turns import Turns
from ..groundwork import OUR_FRAMES

patch = Patch(
    "transformers_sharing",
    "a shared transformers model or tokenizer answers each thread as it would alone",
    uses=OUR_FRAMES,
)

# The arguments that a call stores in the Rust tokenizer.
_STORED = (
    *("padding_strategy", "truncation_strategy", "max_length", "stride"),
    *("pad_to_multiple_of", "padding_side", "split_special_tokens"),
)
_turns: weakref.WeakKeyDictionary[Any, Turns] = weakref.WeakKeyDictionary()


def _turns_of(tokenizer: object) -> Turns:
    return _turns.get(tokenizer) or _turns.setdefault(tokenizer, Turns())


@patch.step(
    "transformers.tokenization_utils_tokenizers: TokenizersBackend._encode_plus",
    "transformers.tokenization_utils_tokenizers: TokenizersBackend.set_truncation_and_padding",
    "transformers.tokenization_utils_base: PreTrainedTokenizerBase.__call__",
)
def _tokenizer(edits: Edits, fast: ModuleType, base: ModuleType) -> None:
    """Calls with the same settings still run in parallel."""

    def encode(original: Callable[..., Any], /, self: Any, **arguments: Any) -> Any:
        with _turns_of(self).take([arguments.get(name) for name in _STORED]):
            return original(self, **arguments)

    def store(original: Callable[..., None], /, self: Any, **arguments: Any) -> None:
        with lock_of(self):  # the first of a group stores; the others find that done
            original(self, **arguments)

    def call(original: Callable[..., Any], /, self: Any, **arguments: Any) -> Any:
        if not hasattr(type(self), "_switch_to_target_mode"):
            return original(self, **arguments)
        with _turns_of(self).take(object()):  # a translation tokenizer stores its language too
            return original(self, **arguments)

    wrap_in_place(edits, fast.TokenizersBackend._encode_plus, encode)
    wrap_in_place(edits, fast.TokenizersBackend.set_truncation_and_padding, store)
    wrap_in_place(edits, base.PreTrainedTokenizerBase.__call__, call)


@patch.step("transformers.modeling_rope_utils: dynamic_rope_update")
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
        # The lock's holder may need to compile, so one who is tracing must not wait for it.
        if torch.compiler.is_dynamo_compiling() or not _depends_on_length(self) or compile_lock.held():
            return forward(self, *args, **kwargs)
        with lock_of(self):
            return forward(self, *args, **kwargs)

    return wrapper


def _depends_on_length(embedding: Any) -> bool:
    kinds = str(embedding.rope_type)  # a name, or a dict with one for each type of layer
    return "dynamic" in kinds or "longrope" in kinds
