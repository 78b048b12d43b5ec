"""Tokenised data on disk: written once, by one process, and then read in place.

An entry is a folder named by a digest of everything that decides its contents:

    tokens.bin   every sample's tokens end to end, as `dataset.pack` gives them
    index.bin    for each sample its length, anchor candidates, CRC-32 (little-endian uint32), and then
                 `Rules.index_tail`
    meta.json    the version of the rules, the report, the fingerprint and the index's CRC-32

It is built under another name and renamed, so an entry that exists is whole. Its tokens give the text back,
so only its owner may read it.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import struct
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np

from dflash_train.data.chat.template import reads_date, today
from dflash_train.data.chat.templating import tokenizer_digest
from dflash_train.data.dataset import PACKED, Ints, TokenDataset, count_candidates, pack
from dflash_train.data.files.finding import Files, notes_on_folders
from dflash_train.data.records.parsing import Tokens
from dflash_train.data.report import Report
from dflash_train.data.rules import DEFAULT_RULES, Rules
from dflash_train.data.tokenizing import tokenize_files
from dflash_train.errors import UserError

_LOCK_TIMEOUT_HOURS = 12
_PROGRESS_EVERY = 1000


def default_cache_dir() -> Path:
    if chosen := os.environ.get("DFLASH_TRAIN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dflash_train"


def prepare(
    files: Files,
    tokenizer: Any,
    *,
    max_length: int,
    vocab_size: int,
    cache_dir: str | os.PathLike[str] | None = None,
    skip_bad_records: bool = False,
    template_args: Mapping[str, Any] | None = None,
    progress: Callable[[str], object] = lambda status: None,
    rules: Rules = DEFAULT_RULES,
) -> TokenDataset:
    """Tokenises `files`, or opens the result of having done so. Show the user its `report.notes()`.

    Of several processes that ask for the same data, one does the work and the others wait for it.

    Args:
        files: Data files, folders of them, or names of Hub data sets.
        tokenizer: The target's tokenizer. May be None if every record has ready-made ids.
        max_length: Samples are cut to this many tokens, on the right.
        vocab_size: Rows of the target's embedding.
        cache_dir: By default $DFLASH_TRAIN_CACHE, or else dflash_train in the user's cache folder.
        skip_bad_records: Count bad records in the report instead of raising.
        template_args: Variables for the chat template, such as `{"enable_thinking": False}`.
        progress: Called now and then with a line of status, unless the data is cached already.
        rules: The columns to read, the template's date, and the version of the rules.

    Raises:
        UserError: A file or record is bad, no sample is usable, or the cache cannot be written.
    """
    names = [files] if isinstance(files, str | os.PathLike) else list(files)
    paths = rules.find(names)
    settings: dict[str, Any] = {
        "max_length": max_length,
        "vocab_size": vocab_size,
        "skip_bad_records": skip_bad_records,
        "template_args": dict(template_args or {}),
    }
    try:
        sources = rules.source_identity(paths, tokenizer)
    except OSError as error:
        raise UserError(f"{error.filename}: cannot be read ({error.strerror})") from error
    identity = [rules.version, sources, tokenizer_digest(tokenizer), settings]
    if reads_date(tokenizer) and (rules.date or rules.version > 1):  # Format 1 did not record its date.
        rules = dataclasses.replace(rules, date=rules.date or today())
        identity.append(rules.date)
    if any(rules.columns):
        identity.append(rules.columns)
    key = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:32]
    root = Path(cache_dir or default_cache_dir()).expanduser()

    def build(folder: Path) -> None:
        report = Report()
        samples = tokenize_files(paths, tokenizer, report, rules=rules, **settings)
        _write(folder, samples, report, vocab_size, progress, rules, paths)
        if rules.source_identity(paths, tokenizer) != sources:
            raise UserError("the data changed while it was read; run the command again once it is written")

    dataset = _open_or_build(root, key, paths, build, progress)
    dataset.report.remarks += notes_on_folders(names)
    return dataset


def _open_or_build(
    root: Path, key: str, paths: list[Path], build: Callable[[Path], None], progress: Callable[[str], object]
) -> TokenDataset:
    entry, partial = root / key, root / f"{key}.partial"
    if (dataset := _open(entry, paths)) is not None:
        return dataset

    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(root / f"{key}.lock", timeout=_LOCK_TIMEOUT_HOURS * 3600)
        progress("Waiting for the data cache")
        with lock:
            if (dataset := _open(entry, paths)) is not None:
                return dataset
            for leftover in (partial, entry):  # From a killed process, or damaged since.
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                build(partial)
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            return _load(entry, paths)
    except filelock.Timeout:
        raise UserError(
            f"another process has been preparing {entry} for {_LOCK_TIMEOUT_HOURS} hours"
        ) from None
    except OSError as error:
        raise UserError(
            f"cannot write the data cache in {root} ({error.strerror or error}); "
            "set DFLASH_TRAIN_CACHE to another folder"
        ) from error


def _write(
    folder: Path,
    samples: Iterable[tuple[Tokens, bytes]],
    report: Report,
    vocab_size: int,
    progress: Callable[[str], object],
    rules: Rules,
    paths: list[Path],
) -> None:
    folder.mkdir(mode=0o700)
    for name in ("tokens.bin", "index.bin", "meta.json"):
        (folder / name).touch(mode=0o600)
    digest = hashlib.sha256()
    progress("Tokenising")
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "index.bin").open("wb") as index:
        for (ids, mask), digests in samples:
            if (largest := ids.max()) >= vocab_size:
                raise UserError(
                    f"the tokenizer gives id {largest}, but the target has only {vocab_size} embeddings"
                )
            packed = pack(ids, mask).tobytes()
            row = struct.pack("<III", len(ids), count_candidates(mask), zlib.crc32(packed))
            tokens.write(packed)
            index.write(row + rules.index_tail(digests, report.conversations))
            digest.update(struct.pack("<I", len(ids)) + packed)
            if report.samples % _PROGRESS_EVERY == 0:
                progress(f"Tokenising: {report.samples:,} samples")
        _sync(tokens)
        _sync(index)
    if not report.samples:
        raise UserError("\n".join(["the data has no usable sample.", *report.notes()]))
    meta = {
        "version": rules.version,
        "paths": list(map(str, paths)),
        "fingerprint": digest.hexdigest(),
        "index_crc32": zlib.crc32((folder / "index.bin").read_bytes()),
        "report": dataclasses.asdict(report),
    }
    with (folder / "meta.json").open("w") as file:
        json.dump(meta, file, indent=2)
        _sync(file)


def _sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _open(entry: Path, paths: list[Path]) -> TokenDataset | None:
    """The entry's samples, or None if it is missing or damaged."""
    try:
        return _load(entry, paths)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _load(entry: Path, paths: list[Path]) -> TokenDataset:
    meta = json.loads((entry / "meta.json").read_bytes())
    report = Report(**meta["report"])
    names = dict(zip(meta.get("paths", ()), map(str, paths), strict=False))  # The files may have moved since.
    for examples in (report.bad_examples, report.unusable_examples):
        for place, example in enumerate(examples):
            if old := next((old for old in names if example.startswith(f"{old}:")), None):
                examples[place] = names[old] + example.removeprefix(old)
    index = (entry / "index.bin").read_bytes()
    found = (zlib.crc32(index), (entry / "tokens.bin").stat().st_size)
    if found != (meta["index_crc32"], report.tokens * PACKED.itemsize):
        raise ValueError(f"{entry} does not match its meta.json")
    rows = np.frombuffer(index, dtype="<u4").reshape(report.samples, -1)
    (lengths, candidates, checksums), tail = rows[:, :3].T, rows[:, 3:]
    read = _TokenFile(entry, lengths, checksums)
    return TokenDataset(
        read,
        lengths=lengths,
        candidates=candidates,
        report=report,
        fingerprint=meta["fingerprint"],
        checksums=checksums,
        digests=tail.copy().view("<u8") if tail.shape[1] == 4 else None,
        numbers=tail[:, 0] if tail.shape[1] == 1 else None,
    )


class _TokenFile:
    """Reads by position. With a memory map, resident memory would grow with every sample visited."""

    def __init__(self, entry: Path, lengths: Ints, checksums: Ints) -> None:
        self._entry = entry
        self._lengths = lengths
        self._ends = np.cumsum(lengths, dtype=np.int64)
        self._checksums = checksums
        self._descriptor = os.open(entry / "tokens.bin", os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __call__(self, index: int) -> Ints:
        size = int(self._lengths[index]) * PACKED.itemsize
        data = os.pread(self._descriptor, size, int(self._ends[index]) * PACKED.itemsize - size)
        if zlib.crc32(data) != self._checksums[index]:
            with suppress(OSError):
                (self._entry / "meta.json").unlink()
            raise UserError(f"the data cache {self._entry} is damaged; the next start builds it again")
        return np.frombuffer(data, dtype=PACKED)
