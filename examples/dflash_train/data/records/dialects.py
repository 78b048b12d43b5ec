"""Records as common tools save them, rewritten into the shapes that `shapes` and `messages` read.

Whatever is then neither used nor listed here as harmless is named in the report.
"""

import ast
import json
import re
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from dflash_train.data.records.messages import (
    MESSAGE_KEYS,
    REASONING_KEYS,
    ROLES,
    WEIGHT_KEYS,
    decoded,
    fields_of,
    is_message,
    list_of,
    show,
    text_of,
)
from dflash_train.data.records.parsing import Conversation, Text, Tokens
from dflash_train.data.records.shapes import CONVERSATION_KEYS, RECORD_WEIGHT_KEYS, SYSTEM_KEYS, Columns
from dflash_train.errors import BadRecord

# Bookkeeping, and the settings of a request: none of it would be shown to the target.
_HARMLESS = re.compile(
    r"(.*[_ ])?(id|idx|index|uid|uuid|hash|timestamp|created|created_at|date|source|dataset|split|category"
    r"|language|lang|license|model|score|meta|metadata|url|method|usage|status|status_code|draw|n|seed|stream"
    r"|temperature|top_p|top_k|tokens|penalty|logprobs|finish_reason)"
)
_LONGEST_LABEL = 4  # Words. Under one of those names, such as `source`, more may be what a question is about.
_ROW_NUMBER = re.compile(r"|unnamed: \d+|__index_level_\d+__")
# A list of messages as JSON or as Python prints it, or one message as Python does.
_PRINTED_MESSAGES = re.compile(
    rf"""(\[\s*\{{\s*["']|\{{')(.*["'])?(role|from)["']:\s*["']({"|".join(ROLES)})["']""",
    re.DOTALL | re.IGNORECASE,
)
_LIST_KEYS = ("tools", "functions", "history", "turns", "prompts")
_MASK_KEYS = ("loss_mask", "completion_mask", "assistant_masks")
_NOT_TRAINED = -100


@dataclass
class Reading:
    """One record on its way to the usual shape."""

    record: dict[str, Any]
    #: Keys of the original whose content now stands under others.
    moved: list[str] = field(default_factory=list)
    #: What the messages hold that nothing reads, in the report's words.
    unread: list[str] = field(default_factory=list)
    #: Whether any weight but 0 may count as 1.
    rounds_weights: bool = False

    def rewrite(self, columns: Columns) -> "Reading":
        record, known = self.record, columns.known
        if "body" in record or "request" in record:
            self._unwrap_request()
        for key, value in record.items():
            if key in known or key in _LIST_KEYS:
                record[key] = self._messages(_from_python(key, value))
            elif key in SYSTEM_KEYS and isinstance(value, list):
                record[key] = text_of(value)
        if "input_ids" in record and not any(
            key in record for key in (*CONVERSATION_KEYS, *columns.questions)
        ):
            self._find_mask()
        self._check_weights(record, RECORD_WEIGHT_KEYS)
        return self

    def left_over(self, used: list[str], content: Conversation | Tokens | Text) -> list[str]:
        """What the report should name, if the keys `used` gave `content`."""
        rest = {key: value for key, value in self.record.items() if key not in used and _matters(key, value)}
        if rest and isinstance(content, Conversation):
            read = [key for key in SYSTEM_KEYS if rest.get(key) == content.messages[0]["content"]]
            read += [*RECORD_WEIGHT_KEYS, *(("tools", "functions") if content.tools else ())]
            rest = {key: value for key, value in rest.items() if key not in read}
        return [*(f"the column {show(key)}" for key in rest), *self.unread]

    def _unwrap_request(self) -> None:
        """A line of a batch file, or of a proxy's log with the server's reply."""
        record = self.record
        key = "body" if "body" in record else "request"
        request = _payload(record[key])
        if not {"messages", "prompt"} & request.keys() or {*CONVERSATION_KEYS, "prompt"} & record.keys():
            return
        del record[key]
        record |= request
        self.moved.append(key)
        choices = _payload(record.get("response")).get("choices")
        if isinstance(choices, list) and choices:
            choice = fields_of(choices[0], "a choice")
            answer = fields_of(choice.get("message", {"content": choice.get("text")}), "a choice's message")
            record["response"] = [
                {"role": "assistant", "finish_reason": choice.get("finish_reason"), **answer}
            ]
        elif isinstance(record.get("response"), dict) and not is_message(record["response"]):
            raise BadRecord(f"its 'response' has no choices, but {show(record['response'])}")

    def _messages(self, value: Any) -> Any:
        found = decoded(value) if isinstance(value, str) and value.lstrip().startswith("[") else value
        items = found if isinstance(found, list) else [found]
        if not (items and is_message(items[0])):
            return value
        return [self._message(item) if isinstance(item, dict) else item for item in items]

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        if message.keys() == {"role", "content"} and isinstance(message["content"], str):
            return message
        fields = fields_of(message, "a message")
        unknown = (key for key, item in fields.items() if key not in MESSAGE_KEYS and _matters(key, item))
        self.unread += [f"the key {show(key)} of a message" for key in unknown]
        self._check_weights(fields, WEIGHT_KEYS)
        key = next((key for key in ("content", "value", "text") if key in fields), "")
        if isinstance(parts := fields.get(key), list):
            thoughts = list(map(_thought, parts))
            fields[key] = [part for part, thought in zip(parts, thoughts, strict=True) if thought is None]
            if reasoning := "".join(filter(None, thoughts)):
                if (given := next(filter(None, map(fields.get, REASONING_KEYS)), reasoning)) != reasoning:
                    self.unread.append("a part with reasoning, in a message that has other reasoning")
                fields["reasoning_content"] = given
        return fields

    def _check_weights(self, fields: dict[str, Any], keys: tuple[str, ...]) -> None:
        for key in keys:
            if key in fields and not self.rounds_weights and decoded(str(fields[key]).lower()) not in (0, 1):
                raise BadRecord(
                    f"its '{key}' is {show(fields[key])}, but an answer is either trained or not; "
                    "with --round-weights, any weight but 0 counts as 1"
                )

    def _find_mask(self) -> None:
        """Token ids as transformers and TRL keep them: with labels or a mask, and maybe with padding."""
        record = self.record
        ids = list_of(record["input_ids"], "input_ids")

        def column(key: str) -> list[Any]:
            if len(values := list_of(record.pop(key), key)) != len(ids):
                raise BadRecord(f"'input_ids' has {len(ids)} entries but '{key}' has {len(values)}")
            return values

        if key := next((key for key in _MASK_KEYS if key in record), None):
            mask = column(key)
        elif "labels" in record:
            labels = column("labels")
            if any(label not in (token, _NOT_TRAINED) for token, label in zip(ids, labels, strict=True)):
                raise BadRecord(
                    "each of its 'labels' must be -100 or the id at that place; do not shift them"
                )
            mask = [label != _NOT_TRAINED for label in labels]
        else:
            return
        real = column("attention_mask") if "attention_mask" in record else [1] * len(ids)
        if any(flag not in (0, 1) for flag in real):
            raise BadRecord("its 'attention_mask' may hold only 0 and 1")
        record["input_ids"], record["loss_mask"] = list(compress(ids, real)), list(compress(mask, real))


def _matters(key: str, value: Any) -> bool:
    if value in ("", [], {}) or key == "rejected":
        return False
    if _HARMLESS.fullmatch(key):
        is_prose = isinstance(value, str) and not value.startswith(("{", "["))
        return is_prose and len(value.split(maxsplit=_LONGEST_LABEL)) > _LONGEST_LABEL
    return not (_ROW_NUMBER.fullmatch(key) and type(decoded(value)) in (int, float))


def _payload(value: Any) -> dict[str, Any]:
    """The fields of a request or a reply, which some logs keep under its `body`, or as JSON text."""
    if not isinstance(value := decoded(value), dict):
        return {}
    inner = decoded(value.get("body"))
    return fields_of(inner if isinstance(inner, dict) else value, "a request")


def _from_python(key: str, value: Any) -> Any:
    """A cell in which pandas printed a list. Other text stays text, even if it looks like one."""
    if not (isinstance(value, str) and (text := value.strip()).startswith(("[", "{"))):
        return value
    if not (key in _LIST_KEYS or _PRINTED_MESSAGES.match(text)) or decoded(text) is not text:
        return value
    try:
        # NumPy puts a line break, and no comma, between an array's items. None is ever raw inside a string.
        return json.loads(json.dumps(ast.literal_eval(re.sub(r"\}\r?\n +\{", "}, {", text))))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if key in _LIST_KEYS:
            return value
        raise BadRecord(f"'{key}' looks like a list of messages, but is damaged or cut short") from None


def _thought(part: Any) -> str | None:
    """The text of a part that is reasoning. None for a part of the reply."""
    if not isinstance(part, dict):
        return None
    fields = fields_of(part, "a part of the content")
    kind = str(fields.get("type", "text")).strip().lower()
    if kind.removesuffix("_text") in REASONING_KEYS or fields.get("thought") is True:
        return text_of(
            next((fields[key] for key in (kind, "text", "value", "content") if key in fields), None)
        )
    if kind not in ("text", "input_text", "output_text"):
        raise BadRecord(f"only text can be trained on, but a part has type {show(fields['type'])}")
    return None
