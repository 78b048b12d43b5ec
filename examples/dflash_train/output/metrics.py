"""The record of a run on disk: ``metrics.jsonl``, TensorBoard's events and the plot."""

import io
import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dflash_train.config import OutputConfig
from dflash_train.files import write_atomically
from dflash_train.output.folder import RunFolder

Record = dict[str, Any]

_SECONDS_BETWEEN_PLOTS = 300
_PANELS = {
    "loss": ("loss", "held_out_loss"),
    "acceptance at random anchors": ("acceptance", "held_out_acceptance"),
    "tokens/s": ("tokens_per_second",),
    "learning rate": ("learning_rate",),
    "utilisation": ("target_utilisation", "drafter_utilisation"),
    "rows ready in a drafter's queue": ("queue_depth",),
}


def _lines(path: Path) -> Iterator[tuple[Record, int]]:
    """Each whole record with the offset at which it ends. A killed run may have left half a line."""
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and "step" in record:
                yield record, end


def read_records(folder: RunFolder) -> Iterator[Record]:
    return (record for record, _ in (_lines(folder.metrics) if folder.metrics.exists() else ()))


class MetricsLog:
    def __init__(self, folder: RunFolder, output: OutputConfig, after: int) -> None:
        """Continue the log after step `after`. Later steps are dropped, since they will be made again."""
        self._folder, self._output = folder, output
        self._file = folder.metrics.open("ab", buffering=0)
        self._file.truncate(
            max((end for record, end in _lines(folder.metrics) if record["step"] <= after), default=0)
        )
        self._plotted = time.monotonic()
        self._board = None
        if output.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder.tensorboard), purge_step=after + 1, flush_secs=10)

    def write(self, record: Record) -> None:
        # JSON has no NaN.
        finite = {key: value if math.isfinite(value) else None for key, value in record.items()}
        line = memoryview(json.dumps(finite).encode() + b"\n")
        while line:  # A nearly full disk takes part of a line without an error.
            line = line[self._file.write(line) :]
        if self._board is not None:
            for key, value in finite.items():
                if key != "step" and value is not None:
                    self._board.add_scalar(key, value, record["step"])

    def sync(self) -> None:
        """Make sure that what was written would survive the machine's failure."""
        os.fsync(self._file.fileno())
        if self._board is not None:
            self._board.flush()

    def close(self) -> None:
        self._file.close()
        if self._board is not None:
            self._board.close()

    def plot_if_stale(self) -> None:
        if time.monotonic() - self._plotted > _SECONDS_BETWEEN_PLOTS:
            self.plot()

    def plot(self) -> None:
        self._plotted = time.monotonic()
        if not self._output.plot:
            return
        from matplotlib.figure import Figure

        series: dict[str, list[tuple[int, float]]] = {key: [] for keys in _PANELS.values() for key in keys}
        for record, _ in _lines(self._folder.metrics):
            for key, points in series.items():
                if record.get(key) is not None:
                    points.append((record["step"], record[key]))
        figure = Figure(figsize=(13, 7))
        figure.subplots_adjust(left=0.06, right=0.98, bottom=0.08, top=0.95, wspace=0.25, hspace=0.32)
        for axes, (title, keys) in zip(figure.subplots(2, 3).flat, _PANELS.items(), strict=True):
            axes.set(title=title, xlabel="step")
            for key in keys:
                if series[key]:
                    style = "o-" if key.startswith("held_out") else "-"
                    axes.plot(
                        *zip(*series[key], strict=True),
                        style,
                        label=key.replace("_", " "),
                        linewidth=1,
                        markersize=3,
                    )
            if len(axes.lines) > 1:
                axes.legend(loc="best")
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=100)
        write_atomically(self._folder.plot, image.getvalue())
