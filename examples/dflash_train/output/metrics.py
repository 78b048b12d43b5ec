"""The record of a run on disk: ``metrics.jsonl``, TensorBoard's events and the plot."""

import io
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from dflash_train.config import OutputConfig
from dflash_train.files import write_atomically
from dflash_train.output.folder import RunFolder
from dflash_train.output.plot import png_of

Record = dict[str, Any]

_SECONDS_BETWEEN_PLOTS = 300


def _lines(path: Path) -> Iterator[tuple[Record, int]]:
    """Each whole record with the offset at which it ends. A killed run may have left half a line."""
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and type(record.get("step")) is int:
                yield {key: v for key, v in record.items() if isinstance(v, int | float | None)}, end


def read_records(folder: RunFolder) -> Iterator[Record]:
    return (record for record, _ in (_lines(folder.metrics) if folder.metrics.exists() else ()))


class _Appended(io.FileIO):
    """A file without a buffer, so that a full disk shows where it is written to, and not again at closing."""

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:  # A nearly full disk takes a part without an error.
            rest = rest[super().write(rest) :]
        return len(data)


class _Board:
    """TensorBoard's events, written by the caller. Its own writer's thread would fail unseen."""

    def __init__(self, folder: Path, after: int) -> None:
        folder.mkdir(exist_ok=True)
        self._records = RecordWriter(
            _Appended(folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}", "ab")
        )
        self._add(file_version="brain.Event:2")
        # Readers drop what they had from this step on.
        self._add(step=after + 1, session_log={"status": "START"})

    def write(self, record: Record) -> None:
        values = [
            {"tag": key, "simple_value": v} for key, v in record.items() if key != "step" and v is not None
        ]
        self._add(step=record["step"], summary={"value": values})

    def close(self) -> None:
        self._records.close()

    def _add(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


class MetricsLog:
    def __init__(self, folder: RunFolder, output: OutputConfig, after: int) -> None:
        """Continue the log after step `after`. Later steps are dropped, since they will be made again."""
        self._folder, self._output = folder, output
        self._file = _Appended(folder.metrics, "ab")
        self._file.truncate(
            max((end for record, end in _lines(folder.metrics) if record["step"] <= after), default=0)
        )
        self._plotted = time.monotonic()
        self._board = _Board(folder.tensorboard, after) if output.tensorboard else None

    def write(self, record: Record) -> None:
        # JSON has no NaN.
        finite = {key: value if math.isfinite(value) else None for key, value in record.items()}
        self._file.write(json.dumps(finite).encode() + b"\n")
        if self._board is not None:
            self._board.write(finite)

    def sync(self) -> None:
        """Make sure that what was written would survive the machine's failure."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()

    def plot_if_stale(self) -> None:
        if time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
            self.plot()

    def plot(self) -> None:
        self._plotted = time.monotonic()
        if self._output.plot:
            write_atomically(self._folder.plot, png_of(read_records(self._folder)))
