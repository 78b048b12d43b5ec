"""Rewriting a whole data set's answers, batch by batch, in a way that survives being stopped."""

import hashlib
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from dflash_train.data.dataset import Report
from dflash_train.data.records import CONVERSATION_KEYS, Conversation, convert_records, parse_conversation
from dflash_train.decoding.answers import Answerer, Prompter
from dflash_train.decoding.journal import Journal
from dflash_train.errors import UserError

_REPLACED_KEYS = {*CONVERSATION_KEYS, "input_ids", "loss_mask", "attention_mask", "labels"}


class Regeneration:
    """The conversations to rewrite. Creating it reads and checks them all, before any model has to load.

    Attributes:
        report: The records read, and the bad ones that were skipped.
        total: Conversations to rewrite.
        fingerprint: A digest of them.
    """

    def __init__(self, files: list[Path], prompter: Prompter, *, skip_bad_records: bool) -> None:
        self._files = files
        self._prompter = prompter
        self._skip_bad_records = skip_bad_records
        self.report = Report()
        self.total = 0
        digest = hashlib.sha256()
        for _, conversation in self._records(self.report):
            digest.update(json.dumps(conversation, default=str).encode())
            self.total += 1
        if not self.total:
            raise UserError("\n".join(["the data has no usable conversation.", *self.report.notes()]))
        self.fingerprint = digest.hexdigest()[:16]

    def run(self, answerer: Answerer, journal: Journal, *, batch_size: int, seed: int) -> Iterator[int]:
        """Appends the conversations that `journal` lacks, in order, each with its record's other fields.

        Yields how many are done after each batch.
        """
        # Batches start where they would in an unbroken run, so that sampling draws the same numbers.
        position = journal.done - journal.done % batch_size
        records = islice(self._records(Report()), position, None)
        while batch := list(islice(records, batch_size)):
            torch.manual_seed(int.from_bytes(hashlib.sha256(f"{seed} {position}".encode()).digest()[:8]))
            answers = answerer([conversation for _, conversation in batch])
            rewritten = [
                {key: value for key, value in record.items() if key.strip().lower() not in _REPLACED_KEYS}
                | {"messages": messages}
                for (record, _), messages in zip(batch, answers, strict=True)
            ]
            journal.append(rewritten[journal.done - position :])
            position += len(batch)
            yield position

    def _records(self, report: Report) -> Iterator[tuple[dict[str, Any], Conversation]]:
        def convert(value: Any) -> Conversation:
            conversation = parse_conversation(value)
            self._prompter.check(conversation)
            return conversation

        found = convert_records(self._files, convert, report, skip_bad_records=self._skip_bad_records)
        return ((entry.value, conversation) for entry, conversation in found)
