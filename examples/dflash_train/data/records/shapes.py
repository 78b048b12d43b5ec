"""The shapes in which data sets hold a conversation: a list of messages, or a question and an answer."""

import re
from typing import Any, NamedTuple

from dflash_train.data.files.entries import plain_name
from dflash_train.data.records.messages import (
    REASONING_KEYS,
    Message,
    as_reasoning,
    decoded,
    is_message,
    list_of,
    parse_messages,
    show,
    text_of,
    weighs_nothing,
)
from dflash_train.errors import BadRecord

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
# Of each kind, the first that a record has is read.
_QUESTION_KEYS = (
    "instruction", "prompt", "question", "query", "problem", "turns", "prompts", "input", "inputs",
    "user", "human",
)  # fmt: skip
ANSWER_KEYS = (
    "chosen", "output", "completion", "response", "solution", "answer", "target", "targets", "assistant",
)  # fmt: skip
_MATERIAL_KEYS = ("input", "context")  # What a question is about. It follows on a new line.
SYSTEM_KEYS = ("system", "system_prompt")
RECORD_WEIGHT_KEYS = ("weight", "loss_weight")
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Columns(NamedTuple):
    """The keys of the question and the answer, where they are none of the usual ones."""

    question: str | None = None
    answer: str | None = None

    @property
    def questions(self) -> tuple[str, ...]:
        return (plain_name(self.question),) if self.question else _QUESTION_KEYS

    @property
    def answers(self) -> tuple[str, ...]:
        return (plain_name(self.answer),) if self.answer else ANSWER_KEYS

    @property
    def known(self) -> frozenset[str]:
        """Every name by which a table's header can be recognised."""
        return frozenset({*self.questions, *self.answers, *CONVERSATION_KEYS, "input_ids", "text"})


def find_messages(record: dict[str, Any], columns: Columns) -> tuple[list[Message], list[str]]:
    """The record's conversation, empty if it has none, and the keys that a rewritten one replaces."""
    listed = [key for key in CONVERSATION_KEYS if key in record]
    if listed and not (columns.question and columns.questions[0] in record):
        key = next((key for key in listed if record[key]), listed[0])
        if not (messages := parse_messages(record[key], key)):
            raise BadRecord(f"'{key}' is empty")
        if len(record) == 1:
            return messages, listed
        # Beside an answered conversation, a key such as `answer` is a note, unless the user names that key.
        answer = _first(record, columns.answers) if columns.answer else _chosen(record, messages[-1])
        if not answer and messages[-1]["role"] != "assistant":
            answer = _first(record, tuple(key for key in columns.answers if key != "chosen"))
        used = listed
    else:
        answer = _first(record, columns.answers)
        messages, used = _questions(record, columns)
        for name in filter(None, columns):
            if plain_name(name) not in record:
                raise BadRecord(f"it has nothing under {name!r}; it has {show(list(record))}")
    if answer:
        messages = _answered(messages, record[answer], answer)
        used = [*used, answer, "rejected"]
    if not any(message["role"] != "assistant" for message in messages) and not listed:
        return [], []
    if (key := _first(record, REASONING_KEYS)) and key not in used and messages[-1]["role"] == "assistant":
        messages[-1], used = as_reasoning(record[key]) | messages[-1], [*used, key]
    if (
        (key := _first(record, SYSTEM_KEYS))
        and isinstance(record[key], str)
        and messages[0]["role"] != "system"
    ):
        messages.insert(0, {"role": "system", "content": record[key]})
    # In unpaired preference data, `label` says whether the completion is a good one.
    weights = (*RECORD_WEIGHT_KEYS, "label") if answer == "completion" else RECORD_WEIGHT_KEYS
    if weighs_nothing(record, weights):
        messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
        used = [*used, *weights]
    return messages, used


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> str:
    """The first of `keys` that has something under it, or ""."""
    return next((key for key in keys if record.get(key, "") not in ("", [])), "")


def _chosen(record: dict[str, Any], last: Message) -> str:
    """The key of preference data, if it holds the answer to a conversation that ends with `last`."""
    chosen = record.get("chosen")
    lacks_answer = last["role"] != "assistant" or last["content"] == record.get("rejected")
    return (
        "chosen"
        if _as_messages(chosen, "chosen") or (chosen and isinstance(chosen, str) and lacks_answer)
        else ""
    )


def _questions(record: dict[str, Any], columns: Columns) -> tuple[list[Message], list[str]]:
    if not (key := _first(record, columns.questions)):
        return [], []
    value, used = record[key], [key]
    if (messages := _as_messages(value, key)) is not None:
        return messages, used
    messages = []
    if record.get("history"):
        messages, used = _history(record["history"]), [key, "history"]
    if key in ("turns", "prompts"):
        value = decoded(value)
    *earlier, last = [_cell(item, key) for item in (value if isinstance(value, list) else [value])] or [""]
    for question in earlier:
        messages += [_user(question), {"role": "assistant", "content": "", "unanswered": True}]
    material = "" if columns.question else _first(record, _MATERIAL_KEYS)
    if material not in ("", key) and isinstance(record[material], str) and record[material].strip():
        last, used = f"{last}\n{record[material]}", [*used, material]
    return [*messages, _user(last)], used


def _history(value: Any) -> list[Message]:
    if (messages := _as_messages(value, "history")) is not None:
        return messages
    messages = []
    for pair in list_of(value, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord(f"'history' must hold pairs of a question and its answer, found {show(pair)}")
        messages += [_user(text_of(pair[0])), {"role": "assistant", "content": text_of(pair[1])}]
    return messages


def _answered(messages: list[Message], value: Any, key: str) -> list[Message]:
    """`messages` with the answer under `key`, which may repeat the conversation that leads to it."""
    answer = _as_messages(value, key)
    if answer is None and not messages and isinstance(value, str):
        _, *parts = _TRANSCRIPT_TURN.split(value)  # A whole conversation as text, as in hh-rlhf.
        turns = zip(parts[::2], parts[1::2], strict=True)
        answer = parse_messages([{"role": role, "content": text} for role, text in turns], key)
    if answer is None:
        answer = [{"role": "assistant", "content": _cell(value, key)}]
    if answer and answer[0]["role"] != "assistant":
        if messages and messages[0]["role"] == "system" != answer[0]["role"]:
            return [messages[0], *answer]
        return answer
    return [*(messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages), *answer]


def _as_messages(value: Any, key: str) -> list[Message] | None:
    """One message or a list of them, also as a table's JSON text. None for anything else."""
    if isinstance(value, str) and value.startswith("["):
        value = decoded(value)
    items = value if isinstance(value, list) else [value]
    if items and is_message(items[0]):
        return parse_messages(items, key)
    return None


def _cell(value: Any, key: str) -> str:
    if type(value) not in (str, int, float):
        raise BadRecord(
            f"'{key}' must be text or messages, found {show(value)}; name other keys with --question-column "
            "and --answer-column"
        )
    return str(value)


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
