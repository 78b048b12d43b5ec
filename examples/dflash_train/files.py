"""Writing files and folders so that a crash or a full disk leaves the old ones whole."""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def write_atomically(path: Path, content: bytes) -> None:
    staging = path.with_name(f".{path.name}.partial")
    try:
        staging.write_bytes(content)
        _flush(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, (json.dumps(value, indent=2) + "\n").encode())


@contextmanager
def _staged(parent: Path, prefix: str) -> Iterator[Path]:
    """A new hidden folder in `parent`, for the length of the block. Those of killed processes are removed."""
    for leftover in parent.glob(f"{prefix}*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)
    staging = parent / f"{prefix}{secrets.token_hex(4)}.partial"
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _settle(staging: Path) -> None:
    for path in staging.iterdir():
        # safetensors makes its files private to their owner; follow the umask, as the folder does.
        path.chmod(staging.stat().st_mode & 0o666)
        _flush(path)
    _flush(staging)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder`, which must not exist, once the block has filled it."""
    with _staged(folder.parent, f".{folder.name}.") as staging:
        yield staging
        _settle(staging)
        staging.rename(folder)
        _flush(folder.parent)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The file goes with the block, since its folder may get published. A waiting process makes another."""
    with FileLock(path, timeout=3600):
        try:
            yield
        finally:
            path.unlink()


@contextmanager
def updating(folder: Path) -> Iterator[Path]:
    """Yield an empty folder whose files go into `folder` once all are whole. Nothing else there is touched.

    Processes take turns.
    """
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder / ".dflash-train.lock"), _staged(folder, ".dflash-train.") as staging:
        yield staging
        _settle(staging)
        for path in sorted(staging.iterdir(), key=lambda path: -path.stat().st_size):  # The weights first.
            if (folder / path.name).is_file():
                shutil.copymode(folder / path.name, path)
            path.replace(folder / path.name)
        _flush(folder)
