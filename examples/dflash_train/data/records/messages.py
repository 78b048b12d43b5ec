"""One message of a conversation, checked and brought to the shape that chat templates take.

Beside what templates read, an assistant's message may have these keys:

    weight: 0                 it is context, and is not trained
    finish_reason: "length"   it was cut off
    token_ids, prompt_crc     what the target wrote, and a checksum of the prompt's ids; from `regenerate`
    unanswered: True          it only holds the place of an answer between two questions
"""

import json
import reprlib
from typing import Any

from dflash_train.data.files.entries import plain_name
from dflash_train.errors import BadRecord

Message = dict[str, Any]

_CALL_ROLES = ("function_call", "tool_call")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(_CALL_ROLES, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    "tool_response": "tool",
}
WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train", "training")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
#: What `parse_messages` reads, or hands to the template.
MESSAGE_KEYS = {
    "role", "from", "content", "value", "text", "tool_calls", "function_call", "finish_reason", "name",
    "tool_call_id", "token_ids", "prompt_crc", *REASONING_KEYS, *WEIGHT_KEYS,
}  # fmt: skip
_MEDIA_KEYS = frozenset(
    medium + ending
    for medium in ("image", "img", "picture", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
)
show = reprlib.repr  # Short, and with control characters escaped.


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """An object's fields under lower-case names. Null means absent, as it does in Parquet."""
    if not isinstance(value, dict):
        raise BadRecord(f"{what} must be a JSON object, found {show(value)}")
    return {plain_name(key): item for key, item in value.items() if item is not None}


def list_of(value: Any, name: str) -> list[Any]:
    """A list, also where a table's cell holds it as JSON text."""
    value = decoded(value)
    if not isinstance(value, list):
        raise BadRecord(f"'{name}' must be a list, found {show(value)}")
    return value


def decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(plain_name, value))


def refuse_media(fields: dict[str, Any]) -> None:
    for key in sorted(_MEDIA_KEYS.intersection(fields)):
        if decoded(fields[key]):
            raise BadRecord(f"only text can be trained on, but it has '{key}': {show(fields[key])}")


def weighs_nothing(fields: dict[str, Any], keys: tuple[str, ...] = WEIGHT_KEYS) -> bool:
    """Whether a weight is 0 or false, as a value or as a table's text."""
    return any(decoded(str(fields[key]).lower()) == 0 for key in keys if key in fields)


def parse_messages(value: Any, name: str) -> list[Message]:
    messages = []
    for number, item in enumerate(list_of(value, name), start=1):
        try:
            messages.append(_message(item))
        except BadRecord as error:
            raise BadRecord(f"message {number}: {error}") from None
    return messages


def _message(value: Any) -> Message:
    fields = fields_of(value, "a message")
    name = fields.get("role", fields.get("from"))
    if name is None:
        raise BadRecord("it has no 'role' or 'from'")
    role = ROLES.get(plain_name(name)) if isinstance(name, str) else None
    if role is None:
        raise BadRecord(f"unknown role {show(name)}; use system, user (human), assistant (gpt) or tool")
    content = fields.get("content", fields.get("value", fields.get("text")))
    calls = decoded(fields.get("tool_calls")) or decoded(fields.get("function_call"))
    if plain_name(name) in _CALL_ROLES:
        content, calls = None, decoded(content)
    if content is None and not calls:
        raise BadRecord("it has no 'content' or 'value'")
    message: Message = {"role": role, "content": "" if content is None else text_of(content)}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message if len(fields) == 2 else message | _details(fields, role)


def _details(fields: dict[str, Any], role: str) -> Message:
    refuse_media(fields)
    details: Message = {}
    if reasoning := next(filter(None, map(fields.get, REASONING_KEYS)), None):
        details |= as_reasoning(reasoning)
    if fields.get("finish_reason") == "length":
        details["finish_reason"] = "length"
    kept = {"tool": ("name", "tool_call_id"), "assistant": ("token_ids", "prompt_crc")}.get(role, ())
    details |= {key: fields[key] for key in kept if key in fields}
    if role == "assistant" and weighs_nothing(fields):
        details["weight"] = 0
    return details


def as_reasoning(value: Any) -> Message:
    """Templates disagree on the name."""
    return dict.fromkeys(("reasoning_content", "thinking"), text_of(value))


def text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise BadRecord(f"the content must be text or a list of text parts, found {show(content)}")
    return "".join(_text_part(part) for part in content)


def _text_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    fields = fields_of(part, "a part of the content")
    text = fields.get("text")
    if text is None and plain_name(str(fields.get("type", "text"))).endswith("text"):
        text = fields.get("value", fields.get("content"))
    if not isinstance(text, str):
        raise BadRecord(f"only text can be trained on, but a part has type {show(fields.get('type'))}")
    return text


def _tool_call(value: Any) -> dict[str, Any]:
    """In OpenAI's form, but with the arguments as an object, which is how servers give them to templates."""
    call = fields_of(value, "a tool call")
    if "function" not in call and "name" in call:
        function = {"name": call.pop("name"), "arguments": call.pop("arguments", call.pop("parameters", {}))}
        call |= {"type": "function", "function": function}
    return with_decoded_arguments(call)


def with_decoded_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(function := call.get("function"), dict) and "arguments" in function:
        return call | {"function": {**function, "arguments": decoded(function["arguments"])}}
    return call
