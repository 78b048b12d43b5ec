"""What every reader yields, and the limits that they share."""

from typing import Any, NamedTuple

from dflash_train.errors import BadRecord

MAX_RECORD_SIZE = 4_000_000  # Characters of text, or bytes of a Parquet row.
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_SIZE:,} characters"


class Entry(NamedTuple):
    where: str  # "file:line", or "file: row N"
    value: Any  # The decoded JSON value, or a BadRecord.


def plain_name(key: str) -> str:
    """Keys, columns and roles are compared in this form."""
    return key.strip().lower()


def encoding_fault(text: str) -> BadRecord | None:
    """Readers turn bytes that are not UTF-8 into lone surrogates, which spoil one record and no other."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        byte = ord(text[error.start]) & 0xFF
        return BadRecord(f"byte 0x{byte:02x} is not valid UTF-8; save the file as UTF-8")
    return None
