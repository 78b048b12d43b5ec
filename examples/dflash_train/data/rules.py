"""Everything beside the files and the tokenizer that decides how records are read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dflash_train.config import DataConfig
from dflash_train.data import legacy, records
from dflash_train.data.readers import Entry, read_entries
from dflash_train.data.records import Conversation, Text, Tokens
from dflash_train.data.shapes import Columns
from dflash_train.data.templating import ChatFormat


@dataclass(frozen=True)
class Rules:
    columns: Columns = field(default_factory=Columns)
    #: What the chat template gets for today, as YYYY-MM-DD.
    date: str | None = None
    #: 1 for work that release 0.1 began; see `legacy`.
    version: int = DataConfig.rules

    @classmethod
    def of(cls, config: DataConfig) -> "Rules":
        return cls(Columns(config.question_column, config.answer_column), config.date, config.rules)

    def read(self, path: Path) -> Iterator[Entry]:
        return read_entries(path, self.columns.known, by_suffix=self.version > 1)

    def record(self, value: Any, vocab_size: int) -> Conversation | Tokens | Text:
        if self.version == 1:
            return legacy.parse_record(value, vocab_size)
        return records.parse_record(value, vocab_size, self.columns)

    def conversation(self, value: Any) -> Conversation:
        if self.version == 1:
            return legacy.parse_conversation(value)
        return records.parse_conversation(value, self.columns)

    def chat(self, tokenizer: Any, template_args: Mapping[str, Any] | None) -> ChatFormat:
        return (legacy.LegacyFormat if self.version == 1 else ChatFormat)(tokenizer, template_args, self.date)


DEFAULT_RULES = Rules()
