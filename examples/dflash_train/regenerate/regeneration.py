"""Rewriting a whole data set's answers, in a way that survives being stopped."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from dflash_train.data.files.entries import plain_name
from dflash_train.data.records.messages import fields_of
from dflash_train.data.records.parsing import Conversation, convert_records
from dflash_train.data.records.shapes import CONVERSATION_KEYS, find_messages
from dflash_train.data.report import Report
from dflash_train.data.rules import DEFAULT_RULES, Rules
from dflash_train.errors import UserError
from dflash_train.regenerate.answers import Answerer, Prompter
from dflash_train.regenerate.journal import Journal

_REPLACED_KEYS = {
    *CONVERSATION_KEYS,
    "input_ids",
    "loss_mask",
    "attention_mask",
    "labels",
    "chosen",
    "rejected",
}


class Regeneration:
    """The conversations to rewrite. Creating it reads and checks them all, before any model has to load.

    Attributes:
        report: The records read, and the bad ones that were skipped.
        total: Conversations to rewrite.
        fingerprint: A digest of them.
    """

    def __init__(
        self, files: list[Path], prompter: Prompter, *, skip_bad_records: bool, rules: Rules = DEFAULT_RULES
    ) -> None:
        self._files, self._rules = files, rules
        self._prompter = prompter
        self._skip_bad_records = skip_bad_records
        self.report = Report()
        self.total = 0
        digest = hashlib.sha256()
        for _, conversation in self._records(self.report, check=True):
            digest.update(json.dumps(conversation, default=str).encode())
            self.total += 1
        if not self.total:
            raise UserError("\n".join(["the data has no usable conversation.", *self.report.notes()]))
        self.fingerprint = digest.hexdigest()[:16]

    def run(
        self, answerer: Answerer, journal: Journal, *, batch_size: int | None, seed: int
    ) -> Iterator[int]:
        """Appends the conversations that `journal` lacks, in order, each with its record's other fields.

        Yields now and then how many are done.
        """
        others: deque[dict[str, Any]] = deque()

        def remaining() -> Iterator[tuple[int, Conversation]]:
            # Checking again is only needed to skip the same records again.
            records = self._records(Report(), check=self.report.bad_records > 0)
            for number, (record, conversation) in islice(enumerate(records), journal.done, None):
                others.append(self._other_fields(record, conversation))
                yield number, conversation

        with closing(answerer.stream(remaining(), batch_size=batch_size, seed=seed)) as batches:
            for batch in batches:
                journal.append([others.popleft() | {"messages": messages} for messages in batch])
                yield journal.done

    def _other_fields(self, record: dict[str, Any], conversation: Conversation) -> dict[str, Any]:
        replaced = set(_REPLACED_KEYS)
        if self._rules.version > 1 and not replaced.issuperset(record):
            replaced.update(find_messages(fields_of(record, "a record"), self._rules.columns)[1])
        tools = {"tools": conversation.tools} if conversation.tools else {}
        return {
            key: value for key, value in record.items() if plain_name(key) not in {*replaced, *tools}
        } | tools

    def _records(self, report: Report, *, check: bool) -> Iterator[tuple[dict[str, Any], Conversation]]:
        def convert(value: Any) -> Conversation:
            conversation = self._rules.conversation(value)
            if check:
                self._prompter.check(conversation)
            return conversation

        found = convert_records(
            self._files, convert, report, skip_bad_records=self._skip_bad_records, read=self._rules.read
        )
        return ((entry.value, conversation) for entry, conversation in found)
