"""Files to a stream of usable samples, with every record accounted for in a report."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from dflash_train.data.chat.template import encodable
from dflash_train.data.chat.templating import ChatFormat, Rendered
from dflash_train.data.dataset import count_candidates
from dflash_train.data.files.readers import Entry
from dflash_train.data.records.parsing import Conversation, Text, Tokens, convert_records
from dflash_train.data.report import Report
from dflash_train.data.rules import DEFAULT_RULES, Rules
from dflash_train.errors import UserError

# The tokenizer spreads a batch over all cores. Counting characters bounds the memory that it takes.
_BATCH_CHARACTERS = 500_000
_NO_ANSWER = "it has no assistant message to train on; `dflash-train regenerate` answers prompts"


def tokenize_files(
    files: list[Path],
    tokenizer: Any,
    report: Report,
    *,
    max_length: int,
    vocab_size: int,
    skip_bad_records: bool,
    template_args: Mapping[str, Any] | None,
    rules: Rules = DEFAULT_RULES,
) -> Iterator[Tokens]:
    """Yields the truncated samples that have an anchor candidate, in the files' order.

    `report.conversations` rises before the first sample of each record.
    """
    encoder = _Encoder(tokenizer, template_args, rules)

    def convert(value: Any) -> list[Rendered] | Tokens:
        record = rules.record(value, vocab_size)
        if isinstance(record, Conversation):
            encoder.chat.check_tools(record)
            return encoder.chat.render(record, max_length)
        return text_tokens(tokenizer, record) if isinstance(record, Text) else record

    records = convert_records(files, convert, report, skip_bad_records=skip_bad_records, read=rules.read)
    for where, samples in encoder.encode(records):
        if not samples:
            report.add_unusable(f"{where}: {_NO_ANSWER}")
        report.split += len(samples) > 1
        before = report.samples
        for whole in samples:
            sample = Tokens(whole.ids[:max_length], whole.mask[:max_length])
            if not count_candidates(sample.mask):
                within = f" within the maximum length of {max_length}" if count_candidates(whole.mask) else ""
                report.add_unusable(f"{where}: it has no two trained tokens in a row{within}")
                continue
            report.conversations += report.samples == before
            report.samples += 1
            report.tokens += len(sample.ids)
            report.trained_tokens += int(np.count_nonzero(sample.mask))
            report.truncated += len(whole.ids) > max_length
            yield sample
    report.remarks += encoder.remarks()


def text_tokens(tokenizer: Any, record: Text) -> Tokens:
    """Plain text as a server would tokenise it: with the tokenizer's start token, if it adds one."""
    if tokenizer is None:
        raise UserError("the target has no tokenizer, so it cannot read text")
    ids = tokenizer.encode(encodable(record.text), verbose=False)
    return Tokens(np.array(ids, dtype=np.int64), np.ones(len(ids), dtype=np.bool_))


class _Encoder:
    """Tokenises conversations in batches. Data that has none needs no chat template."""

    def __init__(self, tokenizer: Any, template_args: Mapping[str, Any] | None, rules: Rules) -> None:
        self._tokenizer, self._template_args, self._rules = tokenizer, template_args, rules

    @cached_property
    def chat(self) -> ChatFormat:
        return self._rules.chat(self._tokenizer, self._template_args)

    def remarks(self) -> list[str]:
        counts = +self.chat.remarks if "chat" in vars(self) else {}
        return [f"{count:,} answer(s) {remark}." for remark, count in counts.items()]

    def encode(
        self, records: Iterable[tuple[Entry, list[Rendered] | Tokens]]
    ) -> Iterator[tuple[str, list[Tokens]]]:
        """Each record's place and its samples."""
        pending: list[tuple[str, list[Rendered]]] = []
        size = 0
        for entry, record in records:
            if isinstance(record, Tokens) or size > _BATCH_CHARACTERS:
                yield from self._flush(pending)
                pending, size = [], 0
            if isinstance(record, Tokens):
                yield entry.where, [record]
            else:
                pending.append((entry.where, record))
                size += len(entry.where) + sum(len(rendered.text) for rendered in record)
        yield from self._flush(pending)

    def _flush(self, pending: list[tuple[str, list[Rendered]]]) -> Iterator[tuple[str, list[Tokens]]]:
        if pending:
            encoded = iter(self.chat.encode_each([rendered for _, texts in pending for rendered in texts]))
            for where, texts in pending:
                yield where, list(chain.from_iterable(islice(encoded, len(texts))))
