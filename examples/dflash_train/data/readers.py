"""Streams of JSON values from JSON Lines, JSON arrays and Parquet.

The format, compression and encoding are told from a file's first bytes, never from its name. No reader holds
more than a few records in memory.
"""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from dflash_train.errors import UserError

MAX_RECORD_SIZE = 4_000_000  # Characters of JSON, or bytes of a Parquet row.

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz", ".parquet")
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}
_TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_SIZE:,} characters"
_CHUNK = 1 << 16
# Files joined with `cat` have byte-order marks in the middle, and some Windows tools end a file with Ctrl-Z.
_BLANK = " \t\r\n\ufeff\xa0\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
# An array, unless it is just a bad first line of JSON Lines; or an indented object.
_DOCUMENT_START = re.compile(r'\[(?!.*\]\s*\n\s*\{)|\{[ \t]*\n\s+"')
# Not strict: a raw tab inside a string can only mean a tab.
_DECODER = json.JSONDecoder(strict=False)


class BadRecord(ValueError):
    """One record cannot be used, though those after it may be. The message is the cause alone."""


class Entry(NamedTuple):
    where: str  # "file:line", or "file: row N"
    value: Any  # The decoded JSON value, or a BadRecord.


def find_files(files: Files) -> list[Path]:
    """The given files in order, with each folder replaced by the data files under it, sorted by name."""
    found = []
    for name in [files] if isinstance(files, str | os.PathLike) else files:
        path = Path(name).expanduser()
        if path.is_dir():
            inside = [
                file
                for file in sorted(path.rglob("*"))
                if file.name.lower().endswith(_SUFFIXES)
                and not file.is_dir()
                and not any(part.startswith(".") for part in file.relative_to(path).parts)
            ]
            if not inside:
                raise UserError(f"{path}: the folder has no data files ({', '.join(_SUFFIXES)})")
            found += inside
        elif path.is_file():
            found.append(path)
        elif path.exists():
            raise UserError(f"{path}: not a regular file; save the stream to a file first")
        else:
            raise UserError(f"{path}: no such data file")
    if not found:
        raise UserError("no data files were given")
    return found


def read_entries(path: Path) -> Iterator[Entry]:
    """Every record of a file. Raises UserError for damage that hides where the next record starts."""
    try:
        with path.open("rb") as file:
            magic = file.read(8)
            file.seek(0)
            for prefix, kind in _OTHER_ARCHIVES.items():
                if magic.startswith(prefix):
                    raise UserError(f"{path}: this is a {kind} file; unpack it, or compress it with gzip")
            if magic.startswith(b"PAR1"):
                yield from _read_parquet(path)
            elif magic.startswith(b"\x1f\x8b"):
                yield from _read_text(path, gzip.GzipFile(fileobj=file))
            else:
                yield from _read_text(path, file)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path}: the gzip stream is damaged or cut short ({error})") from error
    except UnicodeError as error:
        raise UserError(f"{path}: the text is damaged or cut short ({error})") from error
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error})") from error


def _read_text(path: Path, stream: Any) -> Iterator[Entry]:
    head = stream.read(4)
    stream.seek(0)
    encoding = "utf-8" if len(head) < 4 or head.startswith(codecs.BOM_UTF8) else json.detect_encoding(head)
    # Bytes that are not UTF-8 become lone surrogates, so that they spoil their own record and no other.
    with io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape") as text:
        start = text.read(_CHUNK).lstrip(_BLANK)
        text.seek(0)
        if _DOCUMENT_START.match(start):
            yield from _Document(path, text).entries()
        else:
            yield from _read_lines(path, text)


def _read_lines(path: Path, text: IO[str]) -> Iterator[Entry]:
    number = 0
    while line := text.readline(MAX_RECORD_SIZE + 1):
        number += 1
        where = f"{path}:{number}"
        if len(line) > MAX_RECORD_SIZE and not line.endswith("\n"):
            yield Entry(where, BadRecord(_TOO_LARGE))
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
        elif content := line.strip(_BLANK):
            try:
                value = _encoding_fault(content) or _DECODER.decode(content)
            except (ValueError, RecursionError) as error:
                value = BadRecord(_json_fault(error))
            yield Entry(where, value)


def _encoding_fault(text: str) -> BadRecord | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        byte = ord(text[error.start]) & 0xFF
        return BadRecord(f"byte 0x{byte:02x} is not valid UTF-8; save the file as UTF-8")
    return None


def _json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(0, error.pos - 20) : error.pos + 20]
        return f"not valid JSON: {error.msg.removesuffix(' at')} near {near!r}"
    if isinstance(error, RecursionError):
        return "not valid JSON: it is nested too deeply"
    return f"not valid JSON: {error}"


class _Document:
    """Records that may span lines: the items of a JSON array, or indented objects one after another.

    Streaming parsers such as ijson know neither a record's line nor its size, so this slides a window over
    the text and lets the standard decoder take one record at a time.
    """

    def __init__(self, path: Path, text: IO[str]) -> None:
        self._path = path
        self._text = text
        self._window = ""
        self._position = 0
        self._line = 1

    def entries(self) -> Iterator[Entry]:
        while self._peek():
            if not self._take("["):
                yield self._record()
                continue
            while not self._take("]"):
                yield self._record()
                if not self._take(",") and self._peek() != "]":
                    found = repr(self._peek()) if self._peek() else "the end of the file"
                    raise self._fatal(f"not valid JSON: expected ',' or ']' after a record, found {found}")

    def _record(self) -> Entry:
        self._peek()
        where = f"{self._path}:{self._line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
                break
            except json.JSONDecodeError as error:
                # The window may end anywhere: inside a string, a word such as `false`, or an escape.
                if error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16:
                    if len(self._window) - self._position > MAX_RECORD_SIZE:
                        raise self._fatal(_TOO_LARGE) from None
                    if self._extend():
                        continue
                self._advance(error.pos)
                raise self._fatal(_json_fault(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._fatal(_json_fault(error)) from None
        source = self._window[self._position : end]
        self._advance(end)
        if len(source) > MAX_RECORD_SIZE:
            return Entry(where, BadRecord(_TOO_LARGE))
        return Entry(where, _encoding_fault(source) or value)

    def _peek(self) -> str:
        """Moves to the next character that is not blank and returns it, or "" at the end of the file."""
        while not (match := _NOT_BLANK.search(self._window, self._position)):
            self._advance(len(self._window))
            if not self._extend():
                return ""
        self._advance(match.start())
        return match.group()

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._position += found
        return found

    def _advance(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _extend(self) -> bool:
        # Doubling keeps the repeated attempts at one long record linear in its size.
        more = self._text.read(max(_CHUNK, len(self._window) - self._position))
        if more:
            self._window, self._position = self._window[self._position :] + more, 0
        return bool(more)

    def _fatal(self, cause: str) -> UserError:
        return UserError(f"{self._path}:{self._line}: {cause}; nothing after it can be read")


def _read_parquet(path: Path) -> Iterator[Entry]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=64):
                for index in range(batch.num_rows):
                    number += 1
                    row = batch.slice(index, 1)
                    too_large = batch.nbytes > MAX_RECORD_SIZE and row.nbytes > MAX_RECORD_SIZE
                    value = BadRecord(_TOO_LARGE) if too_large else _without_nulls(row.to_pylist()[0])
                    yield Entry(f"{path}: row {number}", value)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path}: the Parquet file is damaged or cut short ({error})") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the same fields, with null for those that it never had."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return [_without_nulls(item) for item in value]
    return value
