"""Rows of tables: CSV as spreadsheets save it, Parquet, and the Arrow files that `datasets` keeps."""

import csv
import json
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from dflash_train.data.files.entries import MAX_RECORD_SIZE, TOO_LARGE, Entry, encoding_fault, plain_name
from dflash_train.errors import BadRecord, UserError

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20
_BATCH_ROWS, _BATCH_BYTES = 64, 1 << 28


class _Lines:
    """The lines of `text`, until a row outgrows the limit. The reader resets `row_size` as one ends."""

    def __init__(self, path: Path, text: IO[str], each_a_row: bool) -> None:
        self.row_size = 0
        self._path, self._text, self._each_a_row = path, text, each_a_row

    def __iter__(self) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: self._text.readline(MAX_RECORD_SIZE + 1), ""), start=1):
            self.row_size = len(line) + (0 if self._each_a_row else self.row_size)
            if self.row_size > MAX_RECORD_SIZE:
                raise UserError(f"{self._path}:{number}: {TOO_LARGE}; nothing after it can be read")
            yield line


def read_csv(path: Path, text: IO[str], columns: Collection[str]) -> Iterator[Entry]:
    """The header is the row that names most of `columns`, so a title above it does no harm."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    head = [line.lstrip("\ufeff") for line in islice(_Lines(path, text, each_a_row=True), _MOST_TITLE_LINES)]
    candidates = [
        (sum(plain_name(cell) in columns for cell in cells), -number, len(cells), separator)
        for number, line in enumerate(head)
        for separator in _SEPARATORS
        if any(cells := next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
    ]
    if not candidates:
        return
    _, place, _, separator = max(candidates, key=lambda candidate: candidate[:3])
    # A space after the separator is part of the text, unless the header has one too.
    spaced = f"{separator} " in head[-place]
    text.seek(0)
    source = _Lines(path, text, each_a_row=False)
    lines = (line.lstrip("\ufeff").rstrip("\x1a") for line in islice(source, -place, None))
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    where = f"{path}:{1 - place}"
    try:
        for cells in rows:
            header, source.row_size = header or cells, 0
            # Joined files repeat the header, and a table that was copied from a chat ends in a code fence.
            if "".join(cells).strip() not in ("", "```") and cells != header:
                yield Entry(where, encoding_fault("".join(cells)) or _by_name(header, cells))
            where = f"{path}:{rows.line_num + 1 - place}"
    except csv.Error as error:
        raise UserError(f"{where}: not valid CSV ({error}); check the quotes of this row") from error


def _by_name(header: list[str], cells: list[str]) -> dict[str, str] | BadRecord:
    if "".join(cells[len(header) :]).strip():
        return BadRecord(f"the row has {len(cells)} cells and the header {len(header)}; check its quotes")
    return {name: cell for name, cell in zip(header, cells, strict=False) if cell.strip()}


def read_parquet(path: Path, json_types: bool) -> Iterator[Entry]:
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for index in range(file.num_row_groups):
                # A value that repeats is stored once, so a single row can be as large as its whole group.
                group = file.metadata.row_group(index)
                size = sum(
                    group.column(column).total_uncompressed_size for column in range(group.num_columns)
                )
                if size > group.num_rows * _BATCH_BYTES and group.num_rows:
                    raise UserError(f"{path}: row group {index + 1}: {TOO_LARGE}")
                rows = min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(size, 1)))
                yield from file.iter_batches(batch_size=rows, row_groups=[index])

    return _rows(path, "Parquet", batches(), json_types)


def read_arrow(path: Path, json_types: bool) -> Iterator[Entry]:
    import pyarrow.ipc

    def batches() -> Iterator[Any]:
        with pyarrow.ipc.open_stream(path) as stream:
            yield from stream

    return _rows(path, "Arrow", batches(), json_types)


def _rows(path: Path, kind: str, batches: Iterable[Any], json_types: bool) -> Iterator[Entry]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            large = batch.nbytes > MAX_RECORD_SIZE
            row_type = pyarrow.struct(batch.schema)
            has_json = json_types and "arrow.json" in str(row_type)
            for index in range(batch.num_rows):
                number += 1
                row = batch.slice(index, 1)
                too_large = large and row.nbytes > MAX_RECORD_SIZE
                value = BadRecord(TOO_LARGE) if too_large else _without_nulls(row.to_pylist()[0])
                yield Entry(f"{path}: row {number}", _decoded(value, row_type) if has_json else value)
    except (pyarrow.ArrowException, json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path}: the {kind} file is damaged or cut short ({error})") from error


def _decoded(value: Any, kind: Any) -> Any:
    """`value` without the JSON text in which `datasets` keeps objects whose keys differ."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and kind.num_fields:
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column the same fields, with null for those that it never had."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return [_without_nulls(item) for item in value]
    return value
