"""A chat template as a function from messages to text, with its variables and its date held fixed."""

import datetime
import json
import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

import jinja2
import jinja2.meta

from dflash_train.data.records.messages import Message
from dflash_train.errors import BadRecord, UserError, nearest

# Text that no template holds, to stand for a message's in a probe: characters for private use.
PLACEHOLDER, OTHER_PLACEHOLDER = "\ue000", "\ue001"
QUESTION = {"role": "user", "content": "Hello"}
PLACEHOLDER_ANSWER = {"role": "assistant", "content": PLACEHOLDER}

# Variables that come from the record or from transformers.
_RESERVED = {
    "messages",
    "tools",
    "add_generation_prompt",
    "raise_exception",
    "strftime_now",
    "chat_template",
    "tokenize",
}
_GENERATION_TAG = re.compile(
    r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}"
)  # transformers' own; it reads nothing.


def template_source(tokenizer: Any) -> str:
    """The tokenizer's template, or all of them if it has one for each purpose."""
    source = getattr(tokenizer, "chat_template", None) or ""
    return "\n".join(source.values()) if isinstance(source, dict) else source


def reads_date(tokenizer: Any) -> bool:
    return "strftime_now" in template_source(tokenizer)


def today() -> str:
    return datetime.date.today().isoformat()


def check_arguments(tokenizer: Any, names: Iterable[str]) -> None:
    """Refuse an argument that the template never reads, since the user would get another mode unawares."""
    if not (source := template_source(tokenizer)) or not (names := list(names)):
        return
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        read = jinja2.meta.find_undeclared_variables(environment.parse(_GENERATION_TAG.sub("", source)))
    except jinja2.TemplateError as error:
        raise UserError(f"the target's chat template is not valid: {error}") from error
    known = sorted(read - _RESERVED)
    for name in names:
        if name in _RESERVED:
            raise UserError(f"the template argument {name} cannot be set; dflash-train provides it")
        if name not in known:
            hint = nearest(name, known) if known else "it takes none"
            raise UserError(f"the target's chat template never reads the argument {name}; {hint}")


def _date_macro(date: str) -> str:
    """A `strftime_now` for midnight of `date`, to go before a template and hide the one of transformers.

    It is written in Jinja because transformers lets only plain data into a template, and no function.
    """
    moment = datetime.datetime.fromisoformat(date)
    fields = {
        flag + letter: moment.strftime(f"%{flag}{letter}")
        for flag in ("", "-")
        for letter in string.ascii_letters
    }
    return (
        f"{{% macro strftime_now(format) %}}{{% set fields = {json.dumps(fields)} %}}"
        "{% set pieces = format.split('%') %}{{ pieces[0] }}{% for piece in pieces[1:] %}"
        "{% set code = piece[:2] if piece[:1] == '-' else piece[:1] %}"
        "{{ fields.get(code, '%' + code) + piece[code | length:] }}{% endfor %}{% endmacro %}\n"
    )


class Template:
    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any] | None, date: str | None) -> None:
        """`date`, as YYYY-MM-DD, is what the template gets for the present moment. By default it is today."""
        self.source = template_source(tokenizer)
        self._tokenizer = tokenizer
        self._arguments = dict(arguments or {})
        self._prelude = _date_macro(date or today()) if reads_date(tokenizer) else ""
        # Some image models' templates see text only in a list of parts, so servers give it to them in one.
        self._in_parts = False
        self._in_parts = PLACEHOLDER not in self.probe([QUESTION, PLACEHOLDER_ANSWER])

    def __call__(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """The text of `messages`; with `prompt`, the text that a server would have the target continue."""
        if self._in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            source = self._prelude + self._tokenizer.get_chat_template(None, tools) if self._prelude else None
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=source,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._arguments,
            )
        except Exception as error:  # A template is a program: it can raise anything.
            raise BadRecord(f"the target's chat template refuses it ({str(error)[:200]!r})") from error
        return encodable(text)

    def probe(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """The text of made-up messages, or "" if the template refuses them."""
        try:
            return self(messages, tools, prompt)
        except BadRecord:
            return ""


def encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"the text holds half of a surrogate pair, {text[error.start]!r}") from None
    return text


def shared_length(first: str, second: str) -> int:
    """How far two texts are the same."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))
