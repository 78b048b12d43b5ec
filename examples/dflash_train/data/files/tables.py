"""Rows of tables: CSV as spreadsheets save it, Parquet, and the Arrow files that `datasets` keeps."""

import csv
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from dflash_train.data.files.entries import MAX_RECORD_SIZE, TOO_LARGE, Entry, encoding_fault, plain_name
from dflash_train.errors import BadRecord, UserError

_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 20


def read_csv(path: Path, text: IO[str], columns: Collection[str]) -> Iterator[Entry]:
    """The header is the row that names most of `columns`, so a title above it does no harm."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    head = [line.lstrip("\ufeff") for line in islice(iter(text.readline, ""), _MOST_TITLE_LINES)]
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
    lines = (line.lstrip("\ufeff").rstrip("\x1a") for line in islice(text, -place, None))
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    where = f"{path}:{1 - place}"
    try:
        for cells in rows:
            header = header or cells
            if "".join(cells).strip() and cells != header:  # Joined files repeat it.
                yield Entry(where, encoding_fault("".join(cells)) or _by_name(header, cells))
            where = f"{path}:{rows.line_num + 1 - place}"
    except csv.Error as error:
        raise UserError(f"{where}: not valid CSV ({error}); check the quotes of this row") from error


def _by_name(header: list[str], cells: list[str]) -> dict[str, str] | BadRecord:
    if "".join(cells[len(header) :]).strip():
        return BadRecord(f"the row has {len(cells)} cells and the header {len(header)}; check its quotes")
    return {name: cell for name, cell in zip(header, cells, strict=False) if cell.strip()}


def read_parquet(path: Path) -> Iterator[Entry]:
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(batch_size=64)

    return _rows(path, "Parquet", batches())


def read_arrow(path: Path) -> Iterator[Entry]:
    import pyarrow.ipc

    def batches() -> Iterator[Any]:
        with pyarrow.ipc.open_stream(path) as stream:
            yield from stream

    return _rows(path, "Arrow", batches())


def _rows(path: Path, kind: str, batches: Iterable[Any]) -> Iterator[Entry]:
    import pyarrow

    number = 0
    try:
        for batch in batches:
            large = batch.nbytes > MAX_RECORD_SIZE
            for index in range(batch.num_rows):
                number += 1
                row = batch.slice(index, 1)
                too_large = large and row.nbytes > MAX_RECORD_SIZE
                value = BadRecord(TOO_LARGE) if too_large else _without_nulls(row.to_pylist()[0])
                yield Entry(f"{path}: row {number}", value)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: the {kind} file is damaged or cut short ({error})") from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column the same fields, with null for those that it never had."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return [_without_nulls(item) for item in value]
    return value
