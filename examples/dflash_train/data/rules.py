"""Everything beside the files and the tokenizer that decides how records are read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from dflash_train.config import DataConfig
from dflash_train.data.chat.templating import ChatFormat
from dflash_train.data.files.readers import Entry, read_entries
from dflash_train.data.records.parsing import Conversation, Text, Tokens, parse_conversation, parse_record
from dflash_train.data.records.shapes import Columns


@dataclass(frozen=True)
class Rules:
    columns: Columns = field(default_factory=Columns)
    #: What the chat template gets for today, as YYYY-MM-DD.
    date: str | None = None
    #: Work that has begun keeps its version of the rules. `migrations` has the earlier ones.
    version: ClassVar[int] = DataConfig.rules

    def read(self, path: Path) -> Iterator[Entry]:
        return read_entries(path, self.columns.known)

    def record(self, value: Any, vocab_size: int) -> Conversation | Tokens | Text:
        return parse_record(value, vocab_size, self.columns)

    def conversation(self, value: Any) -> Conversation:
        return parse_conversation(value, self.columns)

    def chat(self, tokenizer: Any, template_args: Mapping[str, Any] | None) -> ChatFormat:
        return ChatFormat(tokenizer, template_args, self.date)


DEFAULT_RULES = Rules()
