"""Conversations as the target sees them: its chat template, its tokens, and which of them it wrote.

An answer is found by rendering the conversation twice, up to the prompt for that answer and up to its
end. The difference is what the target generates when it is served. That needs no `{% generation %}` tags and
no table of headers, and text that imitates a header cannot fool it.
"""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from dflash_train.data.readers import BadRecord
from dflash_train.data.records import Conversation, Message, Tokens
from dflash_train.errors import UserError

_PLACEHOLDER = "\ue000"  # A private-use character, to stand for an answer.
_PLACEHOLDER_ANSWER = {"role": "assistant", "content": _PLACEHOLDER}
_CUT_ANSWER_KEYS = {"role", "content", "finish_reason"}


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # Ranges of characters that the assistant wrote.


def tokenizer_digest(tokenizer: Any) -> str:
    """Changes whenever the tokenizer could give other ids for some conversation."""
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        return "none"
    parts = [_plain_copy(tokenizer).to_str(), tokenizer.chat_template, tokenizer.special_tokens_map]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def _plain_copy(tokenizer: Any) -> Tokenizer:
    """The tokenizer's core, without the padding, truncation and offset trimming that it may be set up for."""
    core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    core.no_padding()
    core.no_truncation()
    core.post_processor = None
    return core


class ChatFormat:
    """A tokenizer's chat template, with fixed variables such as `enable_thinking`.

    Attributes:
        end_of_turn: The id of the special token that closes an answer, if the template has one.
    """

    def __init__(self, tokenizer: Any, template_args: Mapping[str, Any] | None = None) -> None:
        if not getattr(tokenizer, "chat_template", None):
            lacks = "tokenizer" if tokenizer is None else "chat template"
            raise UserError(
                f"the target has no {lacks}, so it cannot read conversations; use an instruction-tuned "
                "target, or records with 'input_ids' and 'loss_mask'"
            )
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise UserError("the target's tokenizer gives no character offsets; it needs a tokenizer.json")
        self._tokenizer = tokenizer
        self._core = _plain_copy(tokenizer)
        self._template_args = dict(template_args or {})

        question = [{"role": "user", "content": "Hello"}]
        try:
            self._has_generation_prompt = self._render(question, prompt=True) != self._render(question)
            _, found, closing = self._render([*question, _PLACEHOLDER_ANSWER]).rpartition(_PLACEHOLDER)
        except BadRecord as error:
            raise UserError(f"a plain question and answer cannot be rendered: {error}") from None
        if not found:
            raise UserError("the target's chat template leaves out the assistant's text")
        # The target stops at the closing's first special token. What follows it is the template's own.
        encoding = self._core.encode(closing, add_special_tokens=False)
        added = {key for key, token in self._core.get_added_tokens_decoder().items() if token.content.strip()}
        marker = next((index for index, token in enumerate(encoding.ids) if token in added), None)
        self.end_of_turn: int | None = None if marker is None else encoding.ids[marker]
        self._trailer = closing[len(closing.rstrip()) if marker is None else encoding.offsets[marker][1] :]

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The tokens from which the target would generate the conversation's next answer."""
        return self._ids(self._render(conversation.messages, conversation.tools, prompt=True))

    def render(self, conversation: Conversation, max_length: int) -> list[Rendered]:
        """The conversation up to its last answer: one text, or several if the template rewrites history.

        Thinking templates drop an answer's reasoning once another question follows. A new text starts where
        that happens, so each answer is trained once, behind exactly the context it has when served.
        """
        messages, tools = conversation
        texts: list[Rendered] = []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            text, start, end = self._last_answer(messages[:turn], message, tools)
            answers = [(start, end)]
            if texts and text.startswith(texts[-1].text[: texts[-1].answers[-1][1]]):
                answers = texts.pop().answers + answers
            texts.append(Rendered(text, answers))
            # Rendering is quadratic in the turns, so stop at the first answer that truncation removes whole.
            more = turn + 1 < len(messages)
            if more and start > 4 * max_length and len(self._ids(text[:start])) >= max_length:
                break
        return texts

    def encode(self, texts: Sequence[Rendered]) -> list[Tokens]:
        """A token is trained if any of its characters lies in an answer."""
        samples = []
        encodings = self._core.encode_batch([rendered.text for rendered in texts], add_special_tokens=False)
        for rendered, encoding in zip(texts, encodings, strict=True):
            offsets = encoding.offsets
            mask = np.zeros(len(offsets), dtype=np.bool_)
            for start, end in rendered.answers:
                first = bisect_right(offsets, start, key=itemgetter(1))
                mask[first : bisect_left(offsets, end, key=itemgetter(0))] = True
            samples.append(Tokens(np.array(encoding.ids, dtype=np.int64), mask))
        return samples

    def _last_answer(
        self, history: list[Message], answer: Message, tools: list[Any] | None
    ) -> tuple[str, int, int]:
        """The text up to and with `answer`, and where in it the answer starts and ends."""
        text = self._render([*history, answer], tools)
        end = len(text.removesuffix(self._trailer))
        if history and self._has_generation_prompt:
            prompt = self._render(history, tools, prompt=True)
            if answer.get("finish_reason") == "length" and answer.keys() == _CUT_ANSWER_KEYS:
                # The target did not end its turn here, perhaps not even its reasoning, so nothing is closed.
                return prompt + answer["content"], len(prompt), len(prompt) + len(answer["content"])
            if text.startswith(prompt):
                return text, len(prompt), end
        # The prompt is no guide (it may open a reasoning block that this answer lacks), so see where the
        # text parts from that of another answer.
        other = self._render([*history, _PLACEHOLDER_ANSWER], tools)
        pairs = enumerate(zip(text, other, strict=False))
        return text, next((index for index, (ours, theirs) in pairs if ours != theirs), end), end

    def _ids(self, text: str) -> list[int]:
        return list(self._core.encode(text, add_special_tokens=False).ids)

    def _render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **self._template_args
            )
        except Exception as error:  # A template is a program: it can raise anything.
            raise BadRecord(f"the target's chat template refuses it ({str(error)[:200]!r})") from error
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"the text holds half of a surrogate pair, {text[error.start]!r}") from None
        return text
