"""A JSON Lines file that a long job appends to, and that a later run of the same job continues."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dflash_train.errors import UserError

FORMAT_VERSION = 1
# JSON allows these raw, but Python's `splitlines` and many editors would break a record at them.
_LINE_BREAKS = "\x85\u2028\u2029"


def _settings_file(path: Path) -> Path:
    return path.with_name(path.name + ".resume")


def begun_with(path: Path) -> dict[str, Any] | None:
    """The settings of the job that has written to `path`. None if there is none, or they cannot be read."""
    try:
        return dict(json.loads(_settings_file(path).read_bytes())) if path.stat().st_size else None
    except (OSError, ValueError, TypeError):
        return None


class Journal:
    """The file itself records the progress: its whole lines are the records that are done.

    FILE.resume holds the settings that they were made with, so that two jobs never mix in one file.

    Attributes:
        done: Records in the file.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self.path, self._lock = path, FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b", buffering=0)
        except OSError as error:
            raise self._unwritable(error) from error
        try:
            self._claim({"version": FORMAT_VERSION, **settings})
            self.done = self._drop_torn_line()
        except BaseException:
            self.close()
            raise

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
        self._file.close()
        self._lock.release()

    def _claim(self, settings: dict[str, Any]) -> None:
        state = _settings_file(self.path)
        try:
            self._lock.acquire()
            if not self.path.stat().st_size:
                with state.open("w") as file:
                    json.dump(settings, file, indent=2)
                    file.flush()
                    os.fsync(file.fileno())
        except Timeout:
            raise UserError(f"{self.path} is being written by another process") from None
        except OSError as error:
            raise self._unwritable(error) from error
        try:
            earlier = dict(json.loads(state.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise UserError(
                f"{self.path} exists, and without a readable {state.name} it cannot be continued; "
                "remove it or choose another --output"
            ) from None
        for name, value in settings.items():
            if earlier.get(name) != value:
                raise UserError(
                    f"{self.path} was started with {name} = {earlier.get(name)!r}, not {value!r}; "
                    "repeat the earlier command to continue it, or choose another --output"
                )

    def _drop_torn_line(self) -> int:
        count = size = 0
        with self.path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    count += 1
                    size += len(line)
        if size < self.path.stat().st_size:
            self._file.truncate(size)
        return count

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(f"cannot write {self.path} ({error.strerror or error})")
