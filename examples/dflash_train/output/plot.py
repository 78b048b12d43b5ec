"""``training.png``: the curves of a run, and where in a block its drafts fail."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
#: With a position from 1 after it, the key of the held-out blocks whose slots are right up to there.
AT_POSITION = "held_out_acceptance_at_"

_PANELS = {
    "loss": ("loss", "held_out_loss"),
    "acceptance at random anchors": ("acceptance", "held_out_acceptance"),
    "gradient norm": ("grad_norm",),
    "tokens/s": ("tokens_per_second",),
    "learning rate": ("learning_rate",),
    "utilisation": ("target_utilisation", "drafter_utilisation"),
    "rows ready in a drafter's queue": ("queue_depth",),
}
_MOST_PASSES = 5


def smoothed(values: Floats) -> Floats:
    """Each value's mean with a fiftieth of the run to either side, and less at its steep start."""
    places = np.arange(len(values))
    reach = np.minimum(places, -(-len(values) // 50))
    starts, stops = places - reach, np.minimum(places + reach + 1, len(values))
    sums = np.r_[0, np.cumsum(values)]
    means: Floats = (sums[stops] - sums[starts]) / (stops - starts)
    return means


def figure_of(records: Iterable[Mapping[str, Any]]) -> Any:
    from matplotlib.figure import Figure

    series: dict[str, list[tuple[int, float]]] = {key: [] for keys in _PANELS.values() for key in keys}
    passes: dict[int, list[float]] = {}
    for record in records:
        for key, points in series.items():
            if record.get(key) is not None:
                points.append((record["step"], record[key]))
        if shares := [share for key, share in record.items() if key.startswith(AT_POSITION)]:
            passes[record["step"]] = shares
    figure = Figure(figsize=(16, 7))
    figure.subplots_adjust(left=0.05, right=0.98, bottom=0.08, top=0.95, wspace=0.27, hspace=0.32)
    panels = list(figure.subplots(2, 4).flat)
    _draw_positions(panels.pop(2), passes)
    for axes, (title, keys) in zip(panels, _PANELS.items(), strict=True):
        axes.set(title=title, xlabel="step")
        drawn = [key for key in keys if series[key]]
        for index, key in enumerate(drawn):
            _draw_curve(axes, key, *np.array(series[key], dtype=np.float64).T, colour=f"C{index}")
        if len(drawn) > 1:
            axes.legend(loc="upper right" if title == "loss" else "lower right")
    return figure


def png_of(records: Iterable[Mapping[str, Any]]) -> bytes:
    image = io.BytesIO()
    figure_of(records).savefig(image, format="png", dpi=100)
    return image.getvalue()


def _draw_curve(axes: Any, key: str, steps: Floats, values: Floats, *, colour: str) -> None:
    style = {"color": colour, "label": key.replace("_", " "), "linewidth": 1.3}
    if key.startswith("held_out"):
        axes.plot(steps, values, "o-", markersize=3, **style)
    elif key == "learning_rate":
        axes.plot(steps, values, **style)
    else:
        axes.plot(steps, values, color=colour, linewidth=0.6, alpha=0.25)
        axes.plot(steps, smoothed(values), **style)


def _draw_positions(axes: Any, passes: Mapping[int, list[float]]) -> None:
    """A few held-out passes, from the first to the last, the later ones darker."""
    axes.set(title="held-out acceptance by position", xlabel="position in the block")
    if not passes:
        axes.text(0.5, 0.5, "no held-out pass yet", ha="center", transform=axes.transAxes)
        return
    steps = list(passes)
    chosen = np.linspace(0, len(steps) - 1, min(len(steps), _MOST_PASSES)).round().astype(int)
    for rank, index in enumerate(chosen, 1):
        shares = passes[steps[index]]
        style = {"color": "C1", "alpha": rank / len(chosen), "markersize": 3, "linewidth": 1.3}
        axes.plot(range(1, len(shares) + 1), shares, "o-", label=f"step {steps[index]:,}", **style)
    axes.set_ylim(bottom=0)
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="best", fontsize="small")
