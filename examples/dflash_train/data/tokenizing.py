"""Files to a stream of usable samples, with every record accounted for in a report."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dflash_train.data.chat.template import encodable
from dflash_train.data.chat.templating import ChatFormat, Rendered, is_trained
from dflash_train.data.dataset import count_candidates
from dflash_train.data.files.readers import Entry
from dflash_train.data.records.parsing import Conversation, Text, Tokens, convert_records
from dflash_train.data.report import Report
from dflash_train.data.rules import DEFAULT_RULES, Rules
from dflash_train.errors import UserError

# The tokenizer spreads a batch over all cores. Counting characters bounds the memory that it takes.
_BATCH_CHARACTERS = 500_000
_NO_ANSWER = "it has no assistant message to train on; `dflash-train regenerate` answers prompts"
_CUT_OFF = "further answer(s) lie past the maximum length, and are not trained"
_FORMATTED = (
    "plain text(s) are in a chat template, and all of each is trained, its questions too; "
    "give 'messages' to train only the answers"
)


class _Record(NamedTuple):
    content: list[Rendered] | Tokens
    digests: bytes
    #: Answers so far past the maximum length that they were not even rendered.
    unreached: int = 0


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
) -> Iterator[tuple[Tokens, bytes]]:
    """Yields the truncated samples that have an anchor candidate, in order, each with its `record_digests`.

    `report.conversations` rises before the first sample of each record.
    """
    encoder, counts = _Encoder(tokenizer, template_args, rules), Counter[str]()

    def convert(value: Any) -> _Record:
        record = rules.record(value, vocab_size, report)
        if isinstance(record, Text):
            counts[_FORMATTED] += encoder.is_formatted(record.text)
            record = text_tokens(tokenizer, record)
        if isinstance(record, Tokens):
            return _Record(record, record_digests(record))
        record = encoder.chat.checked(record, max_length)
        texts = encoder.chat.render(record, max_length)
        unreached = sum(map(is_trained, record.messages)) - sum(len(text.answers) for text in texts)
        return _Record(texts, record_digests(record), unreached)

    records = convert_records(files, convert, report, skip_bad_records=skip_bad_records, read=rules.read)
    for where, record, samples in encoder.encode(records):
        if not samples:
            report.add_unusable(f"{where}: {_NO_ANSWER}")
        report.split += len(samples) > 1
        before = report.samples
        for whole in samples:
            sample = Tokens(whole.ids[:max_length], whole.mask[:max_length])
            if len(whole.ids) > max_length:
                starts = whole.mask[max_length:] & ~whole.mask[max_length - 1 : -1]
                # A sample that is unusable is itself the count of one answer.
                counts[_CUT_OFF] += max(0, int(starts.sum()) - (not sample.mask.any()))
            if not count_candidates(sample.mask):
                within = f" within the maximum length of {max_length}" if count_candidates(whole.mask) else ""
                report.add_unusable(f"{where}: it has no two trained tokens in a row{within}")
                continue
            report.conversations += report.samples == before
            report.samples += 1
            report.tokens += len(sample.ids)
            report.trained_tokens += int(np.count_nonzero(sample.mask))
            report.truncated += len(whole.ids) > max_length
            yield sample, record.digests
        if len(samples) > 1:  # Each would have been a sample of its own.
            for _ in range(record.unreached):
                report.add_unusable(f"{where}: an answer lies past the maximum length of {max_length}")
        else:
            counts[_CUT_OFF] += record.unreached
    report.remarks += [*encoder.remarks(), *(f"{count:,} {remark}." for remark, count in (+counts).items())]


def record_digests(record: Conversation | Tokens) -> bytes:
    """Eight bytes for what the record first asks, and eight for all of it, whatever the template."""
    if isinstance(record, Tokens):
        whole = record.ids.tobytes()
        opening = record.ids[: record.mask.argmax() if len(record.ids) else 0].tobytes() or whole
    else:
        turns = [f"{m['role']}\0{m['content']}\0{m.get('tool_calls', '')}" for m in record.messages]
        asked = next((turn for turn, m in enumerate(record.messages) if m["role"] == "user"), len(turns))
        opening, whole = ("\0".join(part).encode(errors="replace") for part in (turns[: asked + 1], turns))
    return b"".join(hashlib.blake2b(part, digest_size=8).digest() for part in (opening, whole))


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

    def is_formatted(self, text: str) -> bool:
        return self._has_chat and self.chat.is_formatted(text)

    @cached_property
    def _has_chat(self) -> bool:
        with suppress(UserError):
            return bool(self.chat)
        return False

    def encode(self, records: Iterable[tuple[Entry, _Record]]) -> Iterator[tuple[str, _Record, list[Tokens]]]:
        """Each record with its place and its samples."""
        pending: list[tuple[str, _Record, list[Rendered]]] = []
        size = 0
        for entry, record in records:
            content = record.content
            if isinstance(content, Tokens) or size > _BATCH_CHARACTERS:
                yield from self._flush(pending)
                pending, size = [], 0
            if isinstance(content, Tokens):
                yield entry.where, record, [content]
            else:
                pending.append((entry.where, record, content))
                size += len(entry.where) + sum(len(rendered.text) for rendered in content)
        yield from self._flush(pending)

    def _flush(
        self, pending: list[tuple[str, _Record, list[Rendered]]]
    ) -> Iterator[tuple[str, _Record, list[Tokens]]]:
        if pending:
            encoded = iter(self.chat.encode_each([rendered for *_, texts in pending for rendered in texts]))
            for where, record, texts in pending:
                yield where, record, list(chain.from_iterable(islice(encoded, len(texts))))
