"""The record forms that people use (OpenAI, ShareGPT, ready-made ids), checked and brought to one shape."""

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dflash_train.data.dataset import Ints, Mask, Report
from dflash_train.data.readers import BadRecord, Entry, read_entries
from dflash_train.errors import UserError

T = TypeVar("T")
Message = dict[str, Any]

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
_show = reprlib.repr  # Short, and with control characters escaped.


class Conversation(NamedTuple):
    messages: list[Message]  # As transformers' chat templates take them; `content` is always a string.
    tools: list[Any] | None = None


class Tokens(NamedTuple):
    ids: Ints
    mask: Mask


def convert_records(
    files: Iterable[Path], convert: Callable[[Any], T], report: Report, *, skip_bad_records: bool
) -> Iterator[tuple[Entry, T]]:
    """Applies `convert` to every record. A BadRecord stops the reading, or is counted in `report`."""
    for path in files:
        before = report.records
        for entry in read_entries(path):
            report.records += 1
            try:
                if isinstance(entry.value, BadRecord):
                    raise entry.value
                converted = convert(entry.value)
            except BadRecord as error:
                if not skip_bad_records:
                    raise UserError(
                        f"{entry.where}: {error}. Mend the record, or pass --skip-bad-records."
                    ) from None
                report.add_bad(f"{entry.where}: {error}")
            else:
                yield entry, converted
        if report.records == before and not skip_bad_records:
            raise UserError(f"{path}: the file has no records")
        if report.records == before:
            report.add_bad(f"{path}: the file has no records")


def parse_record(value: Any, vocab_size: int) -> Conversation | Tokens:
    """Ready-made ids win over text in a record that has both."""
    record = _fields(value, "a record")
    if "input_ids" in record and "loss_mask" in record:
        return _tokens(record, vocab_size)
    if "input_ids" in record and not any(key in record for key in CONVERSATION_KEYS):
        raise BadRecord("'input_ids' needs a 'loss_mask' of the same length")
    return _conversation(record)


def parse_conversation(value: Any) -> Conversation:
    record = _fields(value, "a record")
    if "input_ids" in record and not any(key in record for key in CONVERSATION_KEYS):
        raise BadRecord("the record has token ids, but a conversation is needed here")
    return _conversation(record)


def _fields(value: Any, what: str) -> dict[str, Any]:
    """An object's fields under lower-case names. Null means absent, as it does in Parquet."""
    if not isinstance(value, dict):
        raise BadRecord(f"{what} must be a JSON object, found {_show(value)}")
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def _list(value: Any, name: str) -> list[Any]:
    """A list, also where a table's cell holds it as JSON text."""
    value = _decoded(value)
    if not isinstance(value, list):
        raise BadRecord(f"'{name}' must be a list, found {_show(value)}")
    return value


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _tokens(record: dict[str, Any], vocab_size: int) -> Tokens:
    ids, mask = (_list(record[name], name) for name in ("input_ids", "loss_mask"))
    if len(ids) != len(mask):
        raise BadRecord(f"'input_ids' has {len(ids)} entries but 'loss_mask' has {len(mask)}")
    for token in ids:
        if type(token) not in (int, float) or not 0 <= token < vocab_size or token % 1:
            raise BadRecord(
                f"'input_ids' holds {_show(token)}; ids are whole numbers from 0 to {vocab_size - 1}"
            )
    for flag in mask:
        if flag not in (0, 1):
            raise BadRecord(f"'loss_mask' holds {_show(flag)}; only 0 and 1 are allowed")
    return Tokens(np.array(ids, dtype=np.int64), np.array(mask, dtype=np.bool_))


def _conversation(record: dict[str, Any]) -> Conversation:
    keys = [key for key in CONVERSATION_KEYS if key in record]
    if not keys:
        raise BadRecord(
            "a record needs 'messages', 'conversations', or 'input_ids' with 'loss_mask'; "
            f"this one has {_show(list(record))}"
        )
    key = next((key for key in keys if record[key]), keys[0])
    messages = []
    for number, item in enumerate(_list(record[key], key), start=1):
        try:
            messages.append(_message(item))
        except BadRecord as error:
            raise BadRecord(f"message {number}: {error}") from None
    if not messages:
        raise BadRecord(f"'{key}' is empty")
    system = record.get("system")
    if system and isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Conversation(messages, _list(record["tools"], "tools") if record.get("tools") else None)


def _message(value: Any) -> Message:
    fields = _fields(value, "a message")
    name = fields.get("role", fields.get("from"))
    if name is None:
        raise BadRecord("it has no 'role' or 'from'")
    role = _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
    if role is None:
        raise BadRecord(f"unknown role {_show(name)}; use system, user (human), assistant (gpt) or tool")
    content = fields.get("content", fields.get("value"))
    if content is None and not fields.get("tool_calls"):
        raise BadRecord("it has no 'content' or 'value'")
    message: Message = {"role": role, "content": "" if content is None else _text(content)}
    if reasoning := fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking"):
        # Templates disagree on the name.
        message["reasoning_content"] = message["thinking"] = _text(reasoning)
    if fields.get("tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in _list(fields["tool_calls"], "tool_calls")]
    if fields.get("finish_reason") == "length":
        message["finish_reason"] = "length"
    if role == "tool":
        message |= {key: fields[key] for key in ("name", "tool_call_id") if key in fields}
    return message


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRecord(f"the content must be text or a list of text parts, found {_show(content)}")
    return "".join(_text_part(part) for part in content)


def _text_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    fields = _fields(part, "a part of the content")
    if not isinstance(text := fields.get("text"), str):
        raise BadRecord(f"only text can be trained on, but a part has type {_show(fields.get('type'))}")
    return text


def _tool_call(value: Any) -> dict[str, Any]:
    """OpenAI's API gives the arguments as JSON text; chat templates want an object."""
    call = _fields(value, "a tool call")
    if isinstance(function := call.get("function"), dict) and "arguments" in function:
        call["function"] = {**function, "arguments": _decoded(function["arguments"])}
    return call
