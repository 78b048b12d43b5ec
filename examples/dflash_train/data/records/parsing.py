"""Records of any shape, checked and brought to a conversation, plain text, or ready-made ids."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from dflash_train.data.files.readers import Entry, read_entries
from dflash_train.data.records.messages import Message, list_of, refuse_media, show
from dflash_train.data.records.shapes import CONVERSATION_KEYS, Columns, find_messages
from dflash_train.data.report import Report
from dflash_train.errors import BadRecord, UserError

T = TypeVar("T")
Ints = npt.NDArray[np.integer]
Mask = npt.NDArray[np.bool_]


class Conversation(NamedTuple):
    messages: list[Message]  # As transformers' chat templates take them; `content` is always a string.
    tools: list[Any] | None = None


class Tokens(NamedTuple):
    ids: Ints
    mask: Mask


class Text(NamedTuple):
    text: str  # All of it is trained, with no template.


def convert_records(
    files: Iterable[Path],
    convert: Callable[[Any], T],
    report: Report,
    *,
    skip_bad_records: bool,
    read: Callable[[Path], Iterable[Entry]] = read_entries,
) -> Iterator[tuple[Entry, T]]:
    """Applies `convert` to every record. A BadRecord stops the reading, or is counted in `report`."""
    for path in files:
        before = report.records
        for entry in read(path):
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


class Parsed(NamedTuple):
    content: Conversation | Tokens | Text
    used: list[str]  # The keys that it came from.


def parse_record(record: dict[str, Any], vocab_size: int | None, columns: Columns) -> Parsed:
    """Of a record that has several, ready-made ids win over a conversation, and that over plain text.

    Without a `vocab_size`, only a conversation will do.
    """
    if vocab_size and "input_ids" in record and "loss_mask" in record:
        return Parsed(parse_tokens(record, vocab_size), ["input_ids", "loss_mask"])
    refuse_media(record)
    messages, used = find_messages(record, columns)
    if messages:
        return Parsed(Conversation(messages, _tools(record)), used)
    if "input_ids" in record:
        raise BadRecord(
            "'input_ids' needs a 'loss_mask' or 'labels' of the same length"
            if vocab_size
            else "the record has token ids, but a conversation is needed here"
        )
    if not isinstance(record.get("text"), str):
        raise _unknown_shape(record)
    if not vocab_size:
        raise BadRecord("the record is plain text; to ask it as a question, give --question-column text")
    return Parsed(Text(record["text"]), ["text"])


def parse_tokens(record: dict[str, Any], vocab_size: int) -> Tokens:
    ids, mask = (list_of(record[name], name) for name in ("input_ids", "loss_mask"))
    if len(ids) != len(mask):
        raise BadRecord(f"'input_ids' has {len(ids)} entries but 'loss_mask' has {len(mask)}")
    for token in ids:
        if type(token) not in (int, float) or not 0 <= token < vocab_size or token % 1:
            raise BadRecord(
                f"'input_ids' holds {show(token)}; ids are whole numbers from 0 to {vocab_size - 1}"
            )
    for flag in mask:
        if flag not in (0, 1):
            raise BadRecord(f"'loss_mask' holds {show(flag)}; only 0 and 1 are allowed")
    return Tokens(np.array(ids, dtype=np.int64), np.array(mask, dtype=np.bool_))


def _tools(record: dict[str, Any]) -> list[Any] | None:
    key = "functions" if isinstance(record.get("functions"), list) and "tools" not in record else "tools"
    tools = list_of(record[key], key) if record.get(key) else None
    if tools and (key == "functions" or CONVERSATION_KEYS[0] not in record):
        # Other shapes than OpenAI's list bare functions. A server is given them wrapped.
        tools = [
            {"type": "function", "function": tool}
            if isinstance(tool, dict) and "function" not in tool
            else tool
            for tool in tools
        ]
    return tools


def _unknown_shape(record: dict[str, Any]) -> BadRecord:
    filled = [key for key, value in record.items() if value != ""]
    return BadRecord(
        "a record needs 'messages', a question such as 'prompt', 'text', or 'input_ids' with 'loss_mask'; "
        f"this one has {show(filled)}. --question-column and --answer-column name other keys"
    )
