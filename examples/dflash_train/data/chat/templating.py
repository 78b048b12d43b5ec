"""Conversations as the target sees them when it is served.

Each trained answer stands behind exactly the prompt that a server builds for it, and holds the tokens that
the target writes after that prompt. Answers share a sample only where that changes none of those tokens.
"""

import hashlib
import json
import re
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from dflash_train.data.chat.reasoning import find_layout
from dflash_train.data.chat.template import (
    PLACEHOLDER,
    PLACEHOLDER_ANSWER,
    QUESTION,
    Template,
    encodable,
    shared_length,
)
from dflash_train.data.records.messages import Message
from dflash_train.data.records.parsing import Conversation, Tokens
from dflash_train.errors import BadRecord, UserError

# What `ChatFormat.remarks` counts. Each follows a number of answers.
_LOST_REASONING = "have reasoning for which the template has no place in this mode, so it is left out"
_STALE_IDS = "have token_ids that do not spell their text with this tokenizer, so their text is used"
_OTHER_PROMPT = "were generated behind another prompt: the template, its arguments or its date differ"
_USUAL_MARKERS = r"<[|\uff5c][\w\u2581]+[|\uff5c]>|\[/?INST\]|<(?:start|end)_of_turn>"


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]  # Ranges of characters that the assistant wrote.
    own_ids: Mapping[int, list[int]] = {}  # By the start of an answer, the target's tokens if they are known.


def tokenizer_digest(tokenizer: Any) -> str:
    """Changes whenever the tokenizer could give other ids for some conversation."""
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        return "none"
    parts = [_plain_copy(tokenizer).to_str(), tokenizer.chat_template, tokenizer.special_tokens_map]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and "weight" not in message and "unanswered" not in message


def prompt_crc(ids: Sequence[int]) -> int:
    return zlib.crc32(np.array(ids, dtype="<u4").tobytes())


def _plain_copy(tokenizer: Any) -> Tokenizer:
    """The tokenizer's core, without the padding, truncation and offset trimming that it may be set up for."""
    core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    core.no_padding()
    core.no_truncation()
    core.post_processor = None
    return core


class ChatFormat:
    """A tokenizer's chat template, with fixed variables such as `enable_thinking`, and a fixed date.

    Attributes:
        end_of_turn: The id of the special token that closes an answer, if the template has one.
        markers: The ids of all special tokens.
        remarks: How many answers `render` could not take as they were, by cause.
    """

    def __init__(
        self, tokenizer: Any, template_args: Mapping[str, Any] | None = None, date: str | None = None
    ) -> None:
        if not getattr(tokenizer, "chat_template", None):
            lacks = "tokenizer" if tokenizer is None else "chat template"
            raise UserError(
                f"the target has no {lacks}, so it cannot read conversations; use an instruction-tuned "
                "target, plain 'text', or records with 'input_ids' and 'loss_mask'"
            )
        if getattr(tokenizer, "backend_tokenizer", None) is None:
            raise UserError("the target's tokenizer gives no character offsets; it needs a tokenizer.json")
        self.template = Template(tokenizer, template_args, date)
        self.remarks: Counter[str] = Counter()
        self._core = _plain_copy(tokenizer)
        self._ending_ids = lru_cache(maxsize=64)(self.ids)
        added = self._core.get_added_tokens_decoder()
        self.markers = {key for key, token in added.items() if token.content.strip()}

        try:
            prompt = self.template([QUESTION], prompt=True)
            plain = self.template([QUESTION, PLACEHOLDER_ANSWER])
        except BadRecord as error:
            raise UserError(f"a plain question and answer cannot be rendered: {error}") from None
        _, found, closing = plain.rpartition(PLACEHOLDER)
        if not found:
            raise UserError("the target's chat template leaves out the assistant's text")
        self._layout = find_layout(self.template, prompt, plain)
        # The target writes the closing as far as its stop token. What follows that is the template's own.
        encoding = self._core.encode(closing, add_special_tokens=False)
        stop = self._stop_among(encoding.ids, tokenizer)
        self.end_of_turn: int | None = None if stop is None else encoding.ids[stop]
        end = len(closing.rstrip()) if stop is None else encoding.offsets[stop][1]
        self._closing, self._trailer = closing[:end], closing[end:]
        self._unwritten_stop = self._stop_from_config(tokenizer) if stop is None else ""
        own = [
            added[key].content for key in self.markers if added[key].special and added[key].content in plain
        ]
        self._answer_header = prompt[shared_length(prompt, self.template.probe([QUESTION])) :].strip()
        self._turn_marker = re.compile("|".join([*map(re.escape, own), _USUAL_MARKERS]))

    def ids(self, text: str) -> list[int]:
        return list(self._core.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def continuation_ids(self, text: str) -> list[int]:
        """As `ids`, but without the space that some tokenizers put before the start of a text."""
        if self.end_of_turn is None:
            return self.ids(text)
        return self.ids(self.text([self.end_of_turn]) + text)[1:]

    def text(self, ids: Sequence[int]) -> str:
        return str(self._core.decode(ids, skip_special_tokens=False))

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        """The tokens from which the target would generate the conversation's next answer."""
        history = [self._sent_back(message) for message in conversation.messages]
        return self.ids(self.template(history, conversation.tools, prompt=True))

    def is_formatted(self, text: str) -> bool:
        """Whether `text` has been through a chat template: it has several markers, and begins or ends as one.

        No template begins with an answer, so a text that does is only quoting.
        """
        text, header = text.strip(), self._answer_header
        if header and text.startswith(header):
            return False
        framed = self._turn_marker.match(text) or (header and text.endswith(header))
        return bool(framed) and len(self._turn_marker.findall(text)) > 1

    def checked(self, conversation: Conversation, max_length: int) -> Conversation:
        """`conversation` without the stop tokens that its answers spell out, which the template adds again.

        Raises BadRecord if the template would be applied twice, or would drop something without a word.
        """
        messages, stop = list(conversation.messages), self._closing.strip()
        for turn, message in enumerate(messages):
            text = message["content"]
            if message["role"] == "user" and self.is_formatted(text):
                raise BadRecord(
                    f"message {turn + 1} is in a chat template already; give the bare question, or token ids"
                )
            spelt = stop and message["role"] == "assistant" and text.rstrip().endswith(stop)
            if spelt and self.end_of_turn is not None and "token_ids" not in message:
                messages[turn] = message | {"content": text.rstrip().removesuffix(stop)}
        self._check_tools(conversation, max_length)
        return conversation._replace(messages=messages)

    def _check_tools(self, conversation: Conversation, max_length: int) -> None:
        messages, tools = conversation
        for turn, message in enumerate(messages):
            if "tool_calls" in message:
                what, changed = (
                    "tool call",
                    {key: item for key, item in message.items() if key != "tool_calls"},
                )
                changed |= {"tool_calls": calls} if (calls := message["tool_calls"][:-1]) else {}
            elif message["role"] == "tool":
                what, changed = "tool result", message | {"content": PLACEHOLDER}
            else:
                continue
            history = [self._sent_back(earlier) for earlier in messages[:turn]]
            text = self.template([*history, self._sent_back(message)], tools)
            if text == self.template.probe([*history, self._sent_back(changed)], tools):
                raise BadRecord(f"message {turn + 1}: the target's chat template has no place for its {what}")
            if self._outgrows(text, max_length):
                return

    def _outgrows(self, text: str, max_length: int) -> bool:
        """Rendering is quadratic in the turns, so it stops where truncation would remove all that follows."""
        return len(text) > 4 * max_length and len(self.ids(text)) >= max_length

    def render(self, conversation: Conversation, max_length: int) -> list[Rendered]:
        """The conversation up to its last trained answer: one text, or several if history is rewritten.

        Thinking templates drop an answer's reasoning once another question follows. A new text starts
        wherever a prompt does not continue the text so far.
        """
        messages, tools = conversation
        history = [self._sent_back(message) for message in messages]
        texts: list[Rendered] = []
        for turn, message in enumerate(messages):
            if not is_trained(message):
                continue
            prompt = self._prompt(history[:turn], message, tools)
            own = self._own_ids(message, prompt)
            written, trailer = (
                (self.text(own), "") if own else self._written(prompt, history[:turn], message, tools)
            )
            if self._unwritten_stop and not (own or {"finish_reason", "tool_calls"} & message.keys()):
                written, trailer = written + self._unwritten_stop, ""
            start = len(prompt)
            answers, own_ids = [(start, start + len(written))], {start: own} if own else {}
            if texts and prompt.startswith(texts[-1].text[: texts[-1].answers[-1][1]]):
                earlier = texts.pop()
                answers, own_ids = earlier.answers + answers, {**earlier.own_ids, **own_ids}
            texts.append(Rendered(prompt + written + trailer, answers, own_ids))
            if turn + 1 < len(messages) and self._outgrows(prompt, max_length):
                break
        return texts

    def encode(self, texts: Sequence[Rendered]) -> list[Tokens]:
        return [sample for samples in self.encode_each(texts) for sample in samples]

    def encode_each(self, texts: Sequence[Rendered]) -> list[list[Tokens]]:
        """The samples of each text: nearly always one."""
        encodings = self._core.encode_batch([rendered.text for rendered in texts], add_special_tokens=False)
        return [
            self._samples(rendered, encoding) for rendered, encoding in zip(texts, encodings, strict=True)
        ]

    def _samples(self, rendered: Rendered, encoding: Any) -> list[Tokens]:
        """An answer gets a sample of its own if, in the whole text, it or its prompt has other tokens.

        That happens where a token spans the prompt's end, or the target spelt a word in unusual pieces.
        """
        text, ids, offsets = rendered.text, encoding.ids, encoding.offsets
        mask = np.zeros(len(ids), dtype=np.bool_)
        samples: list[Tokens] = []
        place = length = 0  # Of the shared sample: its place among the others, and its tokens.
        for start, end in rendered.answers:
            first, stop = bisect_left(offsets, (start,)), bisect_left(offsets, (end,))
            own = rendered.own_ids.get(start)
            # No token spans a special one, so only the prompt's tokens from the last of those can differ.
            since = max(first - 1, 0)
            while since and ids[since] not in self.markers:
                since -= 1
            ending = self._ending_ids(text[offsets[since][0] if since else 0 : start])
            if ending == ids[since:first] and (own is None or own == ids[first:stop]):
                mask[first:stop] = True
                place, length = len(samples), len(ids) if end == rendered.answers[-1][1] else stop
            else:
                prompt = self.ids(text[:start])
                alone = np.array(prompt + (own or self.continuation_ids(text[start:end])), dtype=np.int64)
                samples.append(Tokens(alone, np.arange(len(alone)) >= len(prompt)))
        if length:
            samples.insert(place, Tokens(np.array(ids[:length], dtype=np.int64), mask[:length]))
        return samples

    def _stop_among(self, closing: list[int], tokenizer: Any) -> int | None:
        """Where in a closing the target stops: at the end-of-text token if every turn has it, or sooner."""
        marked = [index for index, token in enumerate(closing) if token in self.markers]
        if len(marked) > 1 and tokenizer.eos_token_id in closing:
            later = self.template.probe([QUESTION, PLACEHOLDER_ANSWER, QUESTION], prompt=True)
            index = closing.index(tokenizer.eos_token_id)
            if later.rpartition(PLACEHOLDER)[2].startswith(self.text(closing[: index + 1])):
                return index
        return marked[0] if marked else None

    def _stop_from_config(self, tokenizer: Any) -> str:
        """Where the template closes no turn, as GLM's, the target stops by a token of its generation config.

        That is the one which opens the next turn, if it is among them.
        """
        stops = [self.text([token]) for token in getattr(tokenizer, "generation_stops", ())]
        later = self.template.probe([QUESTION, PLACEHOLDER_ANSWER, QUESTION], prompt=True)
        following = later.rpartition(PLACEHOLDER)[2].removeprefix(self._closing)
        return next((stop for stop in stops if following.startswith(stop)), stops[0] if stops else "")

    def _sent_back(self, message: Message) -> Message:
        """An earlier message as a client would hold it: the target's raw output has been taken apart."""
        layout = self._layout
        if message["role"] == "assistant" and not layout.splits_itself and layout.is_raw(message["content"]):
            return layout.taken_apart(message)
        return message

    def _prompt(self, history: list[Message], answer: Message, tools: list[Any] | None) -> str:
        if history:
            return self.template(history, tools, prompt=True)
        # No server is asked for an opening greeting. It stands behind whatever the template puts first.
        other = self.template([PLACEHOLDER_ANSWER], tools)
        return other[: shared_length(other, self.template([self._sent_back(answer)], tools))]

    def _own_ids(self, answer: Message, prompt: str) -> list[int] | None:
        """The tokens that `regenerate` kept, unless the text was edited or they are another tokenizer's."""
        if (ids := answer.get("token_ids")) is None:
            return None
        try:
            fits = self.text(ids if "finish_reason" in answer else ids[:-1]) == answer["content"]
        except (TypeError, OverflowError, KeyError):
            fits = False
        if not fits:
            self.remarks[_STALE_IDS] += 1
        elif "prompt_crc" in answer and answer["prompt_crc"] != prompt_crc(self.ids(prompt)):
            self.remarks[_OTHER_PROMPT] += 1
        return list(ids) if fits else None

    def _written(
        self, prompt: str, history: list[Message], answer: Message, tools: list[Any] | None
    ) -> tuple[str, str]:
        """What the target would write after `prompt` to give `answer`, and what the template then adds."""
        layout, content = self._layout, answer["content"]
        whole = "finish_reason" not in answer
        text_only = "tool_calls" not in answer and "thinking" not in answer
        if layout.is_raw(content):
            if text_only and not layout.closes(prompt):
                raw = encodable(layout.behind(prompt, content))
                return (raw + self._closing, self._trailer) if whole else (raw, "")
            answer = layout.taken_apart(answer)
        elif text_only and not whole:
            return encodable(content), ""  # The target did not end its turn, perhaps not even its reasoning.

        thought = answer.get("thinking", "")
        text = self.template([*history, answer], tools)
        if text.startswith(prompt) and thought.strip() in text[len(prompt) :]:
            written = text[len(prompt) :]
        else:
            written = self._rebuilt(prompt, history, answer, tools)
        written = written.removesuffix(self._trailer)
        return (written, self._trailer) if whole else (written.removesuffix(self._closing), "")

    def _rebuilt(self, prompt: str, history: list[Message], answer: Message, tools: list[Any] | None) -> str:
        """An answer whose stored form does not continue the prompt, or has lost its reasoning."""
        layout, thought = self._layout, encodable(answer.get("thinking", "").strip())
        bare = {key: item for key, item in answer.items() if key not in ("thinking", "reasoning_content")}
        text = self.template([*history, bare], tools)
        reply = text[shared_length(text, self.template([*history, PLACEHOLDER_ANSWER], tools)) :]
        if layout.opens(prompt):
            return thought + layout.bridge + reply
        if thought and layout.opening and not layout.closes(prompt):
            return layout.opening + thought + layout.bridge + reply
        self.remarks[_LOST_REASONING] += bool(thought)
        return text[len(prompt) :] if text.startswith(prompt) else layout.header + reply
