"""A JSON Lines file that a long job appends to, and that a later run of the same job continues."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dflash_train.errors import UserError
from dflash_train.files import write_json
from dflash_train.migrations import upgrade_job

FORMAT_VERSION = 2
# JSON allows these raw, but Python's `splitlines` and many editors would break a record at them.
_LINE_BREAKS = "\x85\u2028\u2029"


def _settings_file(path: Path) -> Path:
    return path.with_name(path.name + ".resume")


def begun_with(path: Path) -> dict[str, Any] | None:
    """The settings of the job that has written to `path`. None if nothing has been written."""
    state, written = _settings_file(path), path.exists() and path.stat().st_size
    if not (written or state.exists()):
        return None
    try:
        stored = json.loads(state.read_bytes())
        if stored["version"] > FORMAT_VERSION:
            raise UserError(f"{state} was written by a newer dflash-train; upgrade to continue")
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise UserError(
            f"{path if written else state} exists, and without a readable {state.name} it cannot be "
            "continued; remove it or choose another --output"
        ) from None
    return upgrade_job(stored) if written else None


class Journal:
    """The file itself records the progress: its whole lines are the records that are done.

    FILE.resume holds the settings that they were made with, so that two jobs never mix in one file.

    Attributes:
        done: Records in the file.
    """

    def __init__(self, path: Path, settle: Callable[[dict[str, Any] | None], Mapping[str, Any]]) -> None:
        """`settle` gets what the file was `begun_with`. It refuses that, or gives the settings to store."""
        self.path, self._held = path, ExitStack()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._held.enter_context(FileLock(path.with_name(f".{path.name}.lock"), timeout=0))
            earlier = begun_with(path)
            settings = {**settle(earlier), "version": FORMAT_VERSION}
            if settings != earlier:
                write_json(_settings_file(path), settings)
            self._file = self._held.enter_context(path.open("a+b", buffering=0))
            self._mend_last_line()
            self.done = sum(1 for _ in self.records())
        except BaseException as error:
            self.close()
            if isinstance(error, Timeout):
                raise UserError(f"{path} is being written by another process") from None
            if isinstance(error, OSError):
                raise self._unwritable(error) from error
            raise

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each with the number of its line."""
        with self.path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    if (record := _record(line)) is None:
                        raise UserError(
                            f"{self.path}:{number} is no record of this job; mend or delete the line"
                        )
                    yield number, record

    def append(self, records: Iterable[Any]) -> None:
        if not (lines := [json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records]):
            return
        text = "".join(lines)
        for character in _LINE_BREAKS:
            text = text.replace(character, f"\\u{ord(character):04x}")
        data = memoryview(text.encode(errors="backslashreplace"))
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._unwritable(error) from error
        self.done += len(lines)

    def close(self) -> None:
        self._held.close()

    def _mend_last_line(self) -> None:
        """A killed job leaves half a line, and an editor may take the line break off a whole one."""
        with self.path.open("rb") as file:
            last = b"".join(deque(file, maxlen=1))
        if last and not last.endswith(b"\n"):
            if _record(last):
                self._file.write(b"\n")
            else:
                self._file.truncate(self.path.stat().st_size - len(last))

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(f"cannot write {self.path} ({error.strerror or error})")


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = dict(json.loads(line))
        return (
            record if all({"role", "content"} <= message.keys() for message in record["messages"]) else None
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
