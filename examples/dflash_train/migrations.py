"""All that is done for the sake of what an earlier release stored. It imports no torch.

A run or a `regenerate` job goes on under the rules by which it first read its records, faults included, so
that its samples stay what they were even if its token cache is gone. What those rules give must never change.
"""

import datetime
import os
import re
import sys
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dflash_train.config import DataConfig, TargetConfig
from dflash_train.data.chat.template import PLACEHOLDER_ANSWER, QUESTION, reads_date, shared_length
from dflash_train.data.chat.templating import ChatFormat, Rendered
from dflash_train.data.files.entries import plain_name
from dflash_train.data.files.finding import Files, find_files
from dflash_train.data.files.readers import Entry, read_entries
from dflash_train.data.records.dialects import Reading
from dflash_train.data.records.messages import (
    REASONING_KEYS,
    Message,
    fields_of,
    list_of,
    parse_messages,
    with_decoded_arguments,
)
from dflash_train.data.records.parsing import Conversation, Ints, Tokens, parse_tokens
from dflash_train.data.records.shapes import ANSWER_KEYS, CONVERSATION_KEYS, SYSTEM_KEYS, Columns
from dflash_train.data.report import Report
from dflash_train.data.rules import Rules
from dflash_train.drafter.config import DrafterConfig
from dflash_train.errors import BadRecord

if TYPE_CHECKING:
    from torch import Tensor

_LATER_ROLES = ("prompter", "ai", "function_call", "tool_call", "tool_response")
_MESSAGE_KEYS = {"role", "from", "content", "value", "reasoning_content", "reasoning", "thinking"}
_MESSAGE_KEYS |= {"finish_reason", "name", "tool_call_id"}
_NOT_READ = "release 0.1, which began this work, did not read it"
_DAYS_BACK, _SEARCH_SECONDS = 366, 300


def rules_of(version: int, columns: Columns, date: str | None, rounds_weights: bool = False) -> Rules:
    return {1: _Rules1, 2: _Rules2}.get(version, Rules)(columns, date, rounds_weights)


class _Rules2(Rules):
    """Release 0.2 had no `dialects`. It knew files by their paths and times, and records by number."""

    version = 2
    by_content = keeps_calls = False

    def find(self, files: Files) -> list[Path]:
        return find_files(files, saved_sets=False)

    def read(self, path: Path) -> Iterator[Entry]:
        return read_entries(path, self.columns.known, json_types=False)

    def chat(self, tokenizer: Any, template_args: Mapping[str, Any] | None) -> ChatFormat:
        return _Format2(tokenizer, template_args, self.date)

    def source_identity(self, paths: list[Path], tokenizer: Any) -> list[Any]:
        stamps = [(path, path.stat()) for path in paths]
        return [[str(path.resolve()), s.st_size, s.st_mtime_ns, s.st_ctime_ns] for path, s in stamps]

    def index_tail(self, digests: bytes, number: int) -> bytes:
        return number.to_bytes(4, "little")

    def _reading(self, value: Any) -> Reading:
        record, columns = fields_of(value, "a record"), self.columns
        unread = set(REASONING_KEYS)
        listed = not record.keys().isdisjoint(CONVERSATION_KEYS)
        if listed and not (columns.question and columns.questions[0] in record):
            unread |= {*ANSWER_KEYS} - {"chosen"}
        named = {plain_name(name) for name in columns if name}
        record = {key: item for key, item in record.items() if key not in unread - named}
        if "" in record and all(record.get(key, "") in ("", []) for key in SYSTEM_KEYS):
            record["system"] = record[""]  # Such as the row number that pandas writes.
        return Reading(record)


class _Format2(ChatFormat):
    def checked(self, conversation: Conversation, max_length: int) -> Conversation:
        self._check_tools(conversation, sys.maxsize)
        return conversation

    def _stop_from_config(self, tokenizer: Any) -> str:
        return ""


def set_aside_by_number(numbers: Ints, most: int) -> Ints:
    """The samples that releases 0.1 and 0.2 held out, given the number of each one's record."""
    distinct, sizes = np.unique(numbers, return_counts=True)
    drawn = np.random.default_rng(0).choice(len(distinct), min(most, len(distinct) - 1), replace=False)
    fitting = max(1, np.count_nonzero(np.cumsum(sizes[drawn]) <= most))
    return np.flatnonzero(np.isin(numbers, distinct[drawn[:fitting]]))


class _Rules1(_Rules2):
    """Release 0.1 read only JSON and Parquet, and only lists of messages or token ids."""

    version = 1

    def index_tail(self, digests: bytes, number: int) -> bytes:
        return b""

    def _sources(self, value: Any) -> list[str]:
        return []

    def read(self, path: Path) -> Iterator[Entry]:
        return read_entries(path, by_suffix=False, json_types=False)

    def record(
        self, value: Any, vocab_size: int | None, report: Report | None = None
    ) -> Conversation | Tokens:
        record = fields_of(value, "a record")
        if vocab_size and "input_ids" in record and "loss_mask" in record:
            return parse_tokens(record, vocab_size)
        if not (key := next((key for key in CONVERSATION_KEYS if record.get(key)), None)):
            raise BadRecord(_NOT_READ)
        if not (messages := [_message(item) for item in list_of(record[key], key)]):
            raise BadRecord(_NOT_READ)
        if isinstance(system := record.get("system"), str) and system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        return Conversation(messages, list_of(record["tools"], "tools") if record.get("tools") else None)

    def chat(self, tokenizer: Any, template_args: Mapping[str, Any] | None) -> ChatFormat:
        return _Format1(tokenizer, template_args, self.date)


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
    return message


class _Format1(_Format2):
    """Takes an answer from the template's rendering of it, even if that is not how it is served."""

    def __init__(
        self, tokenizer: Any, template_args: Mapping[str, Any] | None = None, date: str | None = None
    ) -> None:
        super().__init__(tokenizer, template_args, date)
        self._has_generation_prompt = self.template([QUESTION], prompt=True) != self.template([QUESTION])

    def checked(self, conversation: Conversation, max_length: int) -> Conversation:
        return conversation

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


def possible_dates(data: DataConfig, tokenizer: Any, folder: Path) -> Iterator[str]:
    """The days that the template may have shown to the run in `folder`, if release 0.1 did not record it.

    The days on which the run's files were written always come; others while time lasts.
    """
    if data.date or not reads_date(tokenizer):
        return
    likely = sorted({datetime.date.fromtimestamp(path.stat().st_mtime) for path in folder.rglob("*")})
    # From the next day, which it may already be in the time zone where the run began.
    others = [
        day - datetime.timedelta(days=back)
        for back in range(-1, _DAYS_BACK)
        for day in (*likely, datetime.date.today())
    ]
    deadline = time.monotonic() + _SEARCH_SECONDS
    for day in dict.fromkeys(likely + others):
        if day in likely or time.monotonic() < deadline:
            yield day.isoformat()


def upgrade_run(stored: dict[str, Any]) -> dict[str, Any]:
    """A ``run.json`` of any format, as today's."""
    if stored["format_version"] == 1:
        stored["settings"]["data"]["rules"] = 1
    return {"target_digest": None, "target_config": None} | stored


def former_weights(
    earlier: TargetConfig,
    now: TargetConfig,
    digest_of: Callable[[TargetConfig], str | None],
    tell: Callable[[str], None],
) -> str | None:
    """The digest of a run's target, which release 0.1 did not record. None if it has to be taken on trust."""
    if earlier.model == now.model:
        return None
    if os.path.isabs(str(earlier.model)) and not os.path.isdir(str(earlier.model)):
        tell(f"Warning: {earlier.model} is gone, so {now.model} is taken on trust.")
        return None
    return digest_of(earlier)


def upgrade_job(stored: dict[str, Any]) -> dict[str, Any]:
    """The resume file of `regenerate` in any format, as today's. Format 1 knew its target only by name."""
    if stored["version"] > 1:
        return stored
    settings = {key: value for key, value in stored.items() if key != "input"}
    return {
        "rules": 1,
        "date": None,
        "top-p": 1.0,
        "target-identity": None,
        "endpoint-model": None,
    } | settings


_CARD_LINES = {
    "target": r"- \*\*Target:\*\* (`.*`|a model with random weights)",
    "arguments": r"- \*\*Template arguments:\*\* (`.*`|none)",
    "data": r"- \*\*Data:\*\* (`.*`|built in \(\w+\))",
    "training": r"- \*\*Training:\*\* [\d,]+ steps of \d+ samples",
    "shape": r"- \*\*Shape:\*\* (DFlash 2 \(.*\), )?\d+ layers, blocks of \d+",
    "estimate": r"At random anchors of held-out samples, an estimate: [\d.]+ tokens a round\.",
    "vllm": r"vllm serve ('[^']*'|\S+)( --default-chat\S+ '.*')? --speculative-config '\{[^']*\}'",
    "sglang": r"sglang serve --model-path ('[^']*'|\S+)( --default-chat\S+ '.*')?( --speculative-\S+ \S+){3}",
}


def upgrade_card(facts: dict[str, Any], lines: list[str]) -> tuple[dict[str, str], list[str]]:
    """For a card of release 0.2: the lines that it wrote, by name, and all lines with each result's step."""
    ours = {name: line for name, form in _CARD_LINES.items() for line in lines if re.fullmatch(form, line)}
    result = re.compile(r"^- (?=(Greedy decoding|Decoding at temperature \S+) of \d+ prompts from )")
    return ours, [result.sub(f"- Step {facts.get('step')}. ", line) for line in lines]


def with_served_taps(
    config: DrafterConfig, weights: "Mapping[str, Tensor]"
) -> "tuple[DrafterConfig, dict[str, Tensor]]":
    """The same drafter with its taps in rising order. Release 0.1 allowed any order, and repeats.

    The taps enter through one matrix, so its columns are reordered, and those of a repeated tap added up.
    """
    taps, weights = config.target_layer_ids, dict(weights)
    if taps != config.served_taps:
        columns = weights["fc"].detach().float().unflatten(1, (len(taps), -1))
        served = columns.new_zeros(len(columns), len(config.served_taps), config.hidden_size)
        for index, tap in enumerate(taps):
            served[:, config.served_taps.index(tap)] += columns[:, index]
        weights["fc"] = served.flatten(1)
    return replace(config, target_layer_ids=config.served_taps), weights
