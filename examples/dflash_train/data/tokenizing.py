"""Files to a stream of usable samples, with every record accounted for in a report."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from dflash_train.data.dataset import Report, count_candidates
from dflash_train.data.records import Tokens, convert_records, parse_record
from dflash_train.data.templating import ChatFormat, Rendered

# The tokenizer spreads a batch over all cores. Counting characters bounds the memory that it takes.
_BATCH_CHARACTERS = 500_000


def tokenize_files(
    files: list[Path],
    tokenizer: Any,
    report: Report,
    *,
    max_length: int,
    vocab_size: int,
    skip_bad_records: bool,
    template_args: Mapping[str, Any] | None,
) -> Iterator[Tokens]:
    """Yields the truncated samples that have an anchor candidate, in the files' order."""
    chat = cache(lambda: ChatFormat(tokenizer, template_args))  # Ready-made ids need no tokenizer.

    def convert(value: Any) -> list[Rendered] | Tokens:
        record = parse_record(value, vocab_size)
        return record if isinstance(record, Tokens) else chat().render(record, max_length)

    def samples() -> Iterator[tuple[str, Tokens]]:
        pending: list[tuple[str, Rendered]] = []
        size = 0
        for entry, record in convert_records(files, convert, report, skip_bad_records=skip_bad_records):
            if isinstance(record, Tokens) or size > _BATCH_CHARACTERS:
                yield from _encode(chat, pending)
                pending, size = [], 0
            if isinstance(record, Tokens):
                yield entry.where, record
                continue
            if not record:
                report.add_unusable(f"{entry.where}: it has no assistant message")
            report.split += len(record) > 1
            pending += [(entry.where, rendered) for rendered in record]
            size += sum(len(rendered.text) for rendered in record)
        yield from _encode(chat, pending)

    for where, whole in samples():
        sample = Tokens(whole.ids[:max_length], whole.mask[:max_length])
        if not count_candidates(sample.mask):
            within = f" within the maximum length of {max_length}" if count_candidates(whole.mask) else ""
            report.add_unusable(f"{where}: it has no two trained tokens in a row{within}")
            continue
        report.samples += 1
        report.tokens += len(sample.ids)
        report.trained_tokens += int(sample.mask.sum())
        report.truncated += len(whole.ids) > max_length
        yield sample


def _encode(
    chat: Callable[[], ChatFormat], pending: list[tuple[str, Rendered]]
) -> Iterator[tuple[str, Tokens]]:
    if pending:
        places, texts = zip(*pending, strict=True)
        yield from zip(places, chat().encode(texts), strict=True)
