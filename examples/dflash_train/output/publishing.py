"""From a run to a drafter folder with its card, and whether a run's drafter is still its newest."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from dflash_train.config import RunConfig
from dflash_train.drafter import export
from dflash_train.drafter.config import DrafterConfig
from dflash_train.migrations import with_served_taps
from dflash_train.output import card, checkpoint
from dflash_train.output.folder import RunFolder
from dflash_train.output.metrics import read_records


def publish(
    destination: Path,
    folder: RunFolder,
    run: RunConfig,
    step: int,
    config: DrafterConfig,
    weights: Mapping[str, Tensor],
) -> None:
    """Replace `destination` with the drafter that the run in `folder` had after `step`."""
    record = next((record for record in read_records(folder) if record["step"] == step), {})
    export.save_drafter(
        destination,
        *with_served_taps(config, weights),
        extras={card.NAME: card.describe(run, config, step, record)},
    )


def staleness(folder: RunFolder) -> str | None:
    """Why the run's exported drafter is not the last word of the run, if it is not.

    The weights themselves are compared, which also works for folders whose card is gone or was never written.
    """
    if not (newest := checkpoint.newest_first(folder.checkpoints)):
        return None
    try:
        saved = checkpoint.read(newest[0], ["weights"])
    except checkpoint.Damaged as error:
        return f"{folder.drafter} may be stale, as the {error}."
    config = export.load_config(folder.drafter)
    exported, latest = export.load_weights(folder.drafter, config), saved.weights()
    if config.target_layer_ids != saved.drafter.target_layer_ids:
        _, latest = with_served_taps(saved.drafter, latest)
    if exported.keys() != latest.keys() or not all(
        torch.equal(tensor, latest[name].to(tensor.dtype)) for name, tensor in exported.items()
    ):
        return (
            f"{folder.drafter} is stale: the run has a newer checkpoint, of step {saved.step}. Add "
            f"`--checkpoint latest` to score that, or run `dflash-train export --run {folder.path}`."
        )
    if (logged := max((record["step"] for record in read_records(folder)), default=0)) > saved.step:
        return (
            f"{folder.drafter} is stale: it is of step {saved.step}, and the run has reached step {logged}."
        )
    return None
