"""Streaming the records of a file. No reader holds more than a few in memory.

The suffix chooses CSV, lines of text or Arrow. JSON, Parquet and gzip are read under any name.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

from dflash_train.data.files import tables
from dflash_train.data.files.entries import MAX_RECORD_SIZE, TOO_LARGE, Entry, encoding_fault
from dflash_train.errors import BadRecord, UserError

_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2", b"\xfd7zXZ": "xz"}
_CHUNK = 1 << 16
# Files joined with `cat` have byte-order marks in the middle, and some Windows tools end a file with Ctrl-Z.
_BLANK = " \t\r\n\ufeff\xa0\x1a"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
# An array, unless it is just a bad first line of JSON Lines; or an indented object.
_DOCUMENT_START = re.compile(r'\[(?!.*\]\s*\n\s*\{)|\{[ \t]*\n\s+"')
# JSON records in a file whose name says otherwise.
_JSON_RECORDS = re.compile(r'\A\[?\s*\{\s*"|^\{.*"(messages|conversations?|input_ids)"\s*:', re.MULTILINE)
# Not strict: a raw tab inside a string can only mean a tab.
_DECODER = json.JSONDecoder(strict=False)


def read_entries(
    path: Path, columns: Collection[str] = (), *, by_suffix: bool = True, json_types: bool = True
) -> Iterator[Entry]:
    """Every record of a file. Raises UserError for damage that hides where the next record starts.

    A CSV file's header is known by `columns`. Without `by_suffix`, all text is JSON. Without
    `json_types`, what Arrow marks as JSON stays text.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix if by_suffix else ""
    try:
        with path.open("rb") as file:
            magic = file.read(8)
            file.seek(0)
            for prefix, kind in _OTHER_ARCHIVES.items():
                if magic.startswith(prefix):
                    raise UserError(f"{path}: this is a {kind} file; unpack it, or compress it with gzip")
            if magic.startswith(b"PAR1"):
                yield from tables.read_parquet(path, json_types)
            elif suffix == ".arrow" and magic.startswith(b"\xff\xff\xff\xff"):
                yield from tables.read_arrow(path, json_types)
            elif magic.startswith(b"\x1f\x8b"):
                yield from _read_text(path, gzip.GzipFile(fileobj=file), suffix, columns)
            else:
                yield from _read_text(path, file, suffix, columns)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path}: the gzip stream is damaged or cut short ({error})") from error
    except UnicodeError as error:
        raise UserError(f"{path}: the text is damaged or cut short ({error})") from error
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error})") from error


def _read_text(path: Path, stream: Any, suffix: str, columns: Collection[str]) -> Iterator[Entry]:
    head = stream.read(4)
    stream.seek(0)
    encoding = "utf-8" if len(head) < 4 or head.startswith(codecs.BOM_UTF8) else json.detect_encoding(head)
    with io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape") as text:
        start = text.read(_CHUNK).lstrip(_BLANK)
        text.seek(0)
        if suffix in (".csv", ".tsv") and not _JSON_RECORDS.search(start):
            yield from tables.read_csv(path, text, columns)
        elif suffix == ".txt" and not _JSON_RECORDS.search(start):
            yield from _read_lines(path, text, lambda line: {"prompt": line})
        elif _DOCUMENT_START.match(start):
            yield from _Document(path, text).entries()
        else:
            yield from _read_lines(path, text, _DECODER.decode)


def _read_lines(path: Path, text: IO[str], decode: Callable[[str], Any]) -> Iterator[Entry]:
    number = 0
    while line := text.readline(MAX_RECORD_SIZE + 1):
        number += 1
        where = f"{path}:{number}"
        if len(line) > MAX_RECORD_SIZE and not line.endswith("\n"):
            yield Entry(where, BadRecord(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
        elif content := line.strip(_BLANK):
            try:
                value = encoding_fault(content) or decode(content)
            except (ValueError, RecursionError) as error:
                value = BadRecord(_json_fault(error))
            yield Entry(where, value)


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
                        raise self._fatal(TOO_LARGE) from None
                    if self._extend():
                        continue
                self._advance(error.pos)
                raise self._fatal(_json_fault(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._fatal(_json_fault(error)) from None
        source = self._window[self._position : end]
        self._advance(end)
        if len(source) > MAX_RECORD_SIZE:
            return Entry(where, BadRecord(TOO_LARGE))
        return Entry(where, encoding_fault(source) or value)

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
