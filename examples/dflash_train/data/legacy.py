"""How release 0.1 turned records into samples, faults included.

A run or a `regenerate` job that began under these rules goes on under them, so that its samples stay what
they were even if its token cache is gone. Nothing new uses them, and what they give must never change.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from dflash_train.data import records
from dflash_train.data.entries import plain_name
from dflash_train.data.messages import Message, fields_of, list_of, parse_messages, with_decoded_arguments
from dflash_train.data.records import Conversation, Tokens
from dflash_train.data.shapes import CONVERSATION_KEYS
from dflash_train.data.template import PLACEHOLDER_ANSWER, QUESTION, shared_length
from dflash_train.data.templating import ChatFormat, Rendered
from dflash_train.errors import BadRecord

_LATER_ROLES = ("prompter", "ai", "function_call", "tool_call", "tool_response")
_MESSAGE_KEYS = {"role", "from", "content", "value", "reasoning_content", "reasoning", "thinking"}
_MESSAGE_KEYS |= {"finish_reason", "name", "tool_call_id"}
_ORDER = (
    "role",
    "content",
    "reasoning_content",
    "thinking",
    "tool_calls",
    "finish_reason",
    "name",
    "tool_call_id",
)
_NOT_READ = "release 0.1, which began this work, did not read it"


def parse_record(value: Any, vocab_size: int) -> Conversation | Tokens:
    record = fields_of(value, "a record")
    if "input_ids" in record and "loss_mask" in record:
        return records.parse_tokens(record, vocab_size)
    return parse_conversation(value)


def parse_conversation(value: Any) -> Conversation:
    record = fields_of(value, "a record")
    if not (key := next((key for key in CONVERSATION_KEYS if record.get(key)), None)):
        raise BadRecord(_NOT_READ)
    if not (messages := [_message(item) for item in list_of(record[key], key)]):
        raise BadRecord(_NOT_READ)
    if isinstance(system := record.get("system"), str) and system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return Conversation(messages, list_of(record["tools"], "tools") if record.get("tools") else None)


def _message(value: Any) -> Message:
    fields = fields_of(value, "a message")
    known = {key: item for key, item in fields.items() if key in _MESSAGE_KEYS}
    if fields.get("tool_calls"):
        known.setdefault("value", "")
    texts = [known.get("content", known.get("value"))]
    texts.append(known.get("reasoning_content") or known.get("reasoning") or known.get("thinking"))
    parts = [part for text in texts if isinstance(text, list) for part in text if not isinstance(part, str)]
    if plain_name(str(known.get("role", known.get("from")))) in _LATER_ROLES or any(
        "text" not in fields_of(part, "a part of the content") for part in parts
    ):
        raise BadRecord(_NOT_READ)
    (message,) = parse_messages([known], "messages")
    if fields.get("tool_calls"):
        calls = list_of(fields["tool_calls"], "tool_calls")
        message["tool_calls"] = [with_decoded_arguments(fields_of(call, "a tool call")) for call in calls]
    return {
        key: message[key] for key in _ORDER if key in message
    }  # A job's fingerprint depends on the order.


class LegacyFormat(ChatFormat):
    """Takes an answer from the template's rendering of it, even if that is not how it is served."""

    def __init__(
        self, tokenizer: Any, template_args: Mapping[str, Any] | None = None, date: str | None = None
    ) -> None:
        super().__init__(tokenizer, template_args, date)
        self._has_generation_prompt = self.template([QUESTION], prompt=True) != self.template([QUESTION])

    def check_tools(self, conversation: Conversation) -> None:
        """They were not checked."""

    def render(self, conversation: Conversation, max_length: int) -> list[Rendered]:
        messages, tools = conversation
        texts: list[Rendered] = []
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
            text, start, end = self._last_answer(messages[:turn], messages[turn], tools)
            continues = texts and text.startswith(texts[-1].text[: texts[-1].answers[-1][1]])
            earlier = texts.pop().answers if continues else []
            texts.append(Rendered(text, [*earlier, (start, end)]))
            if start > 4 * max_length and len(self.ids(text[:start])) >= max_length:
                break
        return texts

    def _samples(self, rendered: Rendered, encoding: Any) -> list[Tokens]:
        """A token is trained if any of its characters lies in an answer."""
        offsets = encoding.offsets
        mask = np.zeros(len(offsets), dtype=np.bool_)
        for start, end in rendered.answers:
            first = bisect_right(offsets, start, key=itemgetter(1))
            mask[first : bisect_left(offsets, end, key=itemgetter(0))] = True
        return [Tokens(np.array(encoding.ids, dtype=np.int64), mask)]

    def _stop_among(self, closing: Sequence[int], tokenizer: Any) -> int | None:
        return next((index for index, token in enumerate(closing) if token in self.markers), None)

    def _last_answer(
        self, history: list[Message], answer: Message, tools: list[Any] | None
    ) -> tuple[str, int, int]:
        """The text up to and with `answer`, and where in it the answer starts and ends."""
        text = self.template([*history, answer], tools)
        end = len(text.removesuffix(self._trailer))
        if history and self._has_generation_prompt:
            prompt = self.template(history, tools, prompt=True)
            if answer.keys() == {"role", "content", "finish_reason"}:
                return prompt + answer["content"], len(prompt), len(prompt) + len(answer["content"])
            if text.startswith(prompt):
                return text, len(prompt), end
        other = self.template([*history, PLACEHOLDER_ANSWER], tools)
        start = shared_length(text, other)
        return text, start if start < min(len(text), len(other)) else end, end
