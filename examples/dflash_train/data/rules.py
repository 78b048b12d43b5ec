"""Everything beside the files and the tokenizer that decides how records become samples."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from dflash_train.config import DataConfig
from dflash_train.data.chat.templating import ChatFormat
from dflash_train.data.files.entries import Entry, plain_name
from dflash_train.data.files.finding import Files, find_files
from dflash_train.data.files.readers import read_entries
from dflash_train.data.records.dialects import Reading
from dflash_train.data.records.messages import fields_of
from dflash_train.data.records.parsing import Conversation, Text, Tokens, parse_record
from dflash_train.data.records.shapes import CONVERSATION_KEYS, Columns
from dflash_train.data.report import Report

_REPLACED = {*CONVERSATION_KEYS, "input_ids", "loss_mask", "attention_mask", "labels", "chosen", "rejected"}


@dataclass(frozen=True)
class Rules:
    columns: Columns = field(default_factory=Columns)
    #: What the chat template gets for today, as YYYY-MM-DD.
    date: str | None = None
    rounds_weights: bool = False
    #: Work that has begun keeps its version of the rules. `migrations` has the earlier ones.
    version: ClassVar[int] = DataConfig.rules
    #: Whether held-out records are known by their content, and kept out of training wherever they repeat.
    by_content: ClassVar[bool] = True
    #: Whether `regenerate` passes on a record whose only answers are tool calls.
    keeps_calls: ClassVar[bool] = True

    def find(self, files: Files) -> list[Path]:
        return find_files(files)

    def read(self, path: Path) -> Iterator[Entry]:
        return read_entries(path, self.columns.known)

    def record(
        self, value: Any, vocab_size: int | None, report: Report | None = None
    ) -> Conversation | Tokens | Text:
        """What the `value` of an entry holds. What else it has is named in `report`."""
        reading = self._reading(value)
        content, used = parse_record(reading.record, vocab_size, self.columns)
        if report is not None:
            report.add_unread(reading.left_over(used, content))
        return content

    def conversation(self, value: Any, report: Report | None = None) -> Conversation:
        content = self.record(value, None, report)
        assert isinstance(content, Conversation)
        return content

    def other_fields(self, value: dict[str, Any], conversation: Conversation) -> dict[str, Any]:
        """What a record keeps when its `conversation` is rewritten."""
        tools = {"tools": conversation.tools} if conversation.tools else {}
        replaced = {*_REPLACED, *tools, *(() if _REPLACED.issuperset(value) else self._sources(value))}
        return {key: item for key, item in value.items() if plain_name(key) not in replaced} | tools

    def chat(self, tokenizer: Any, template_args: Mapping[str, Any] | None) -> ChatFormat:
        return ChatFormat(tokenizer, template_args, self.date)

    def source_identity(self, paths: list[Path], tokenizer: Any) -> list[Any]:
        """What stands for the files in the name of their cache entry, which is its owner's alone."""
        digests = []
        for path in paths:
            with path.open("rb") as file:
                digests.append([path.suffixes[-2:], hashlib.file_digest(file, "sha256").hexdigest()])
        return [digests, os.getuid(), self.rounds_weights, getattr(tokenizer, "generation_stops", None)]

    def index_tail(self, digests: bytes, number: int) -> bytes:
        """What the cache's index holds of a sample's record, given its `record_digests` and its number."""
        return digests

    def _reading(self, value: Any) -> Reading:
        return Reading(fields_of(value, "a record"), rounds_weights=self.rounds_weights).rewrite(self.columns)

    def _sources(self, value: Any) -> list[str]:
        reading = self._reading(value)
        return [*reading.moved, *parse_record(reading.record, None, self.columns).used]


DEFAULT_RULES = Rules()
