"""From a run to a drafter folder with its card, and whether a run's drafter is still its newest."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from dflash_train.config import RunConfig
from dflash_train.drafter import export
from dflash_train.drafter.config import DrafterConfig
from dflash_train.errors import UserError
from dflash_train.files import file_checksum, updating
from dflash_train.migrations import with_served_taps
from dflash_train.output import card, checkpoint
from dflash_train.output.folder import RunFolder
from dflash_train.output.metrics import read_records


def check_replaceable(destination: Path, folder: RunFolder) -> None:
    """Refuse a `destination` whose config or weights are not those of an earlier export."""
    if destination.exists() and not destination.is_dir():
        raise UserError(f"{destination} is not a folder")
    if RunFolder(destination).settings.exists():
        raise UserError(f"{destination} holds other files than an earlier export: it is a run's folder")
    names = [name for name in ("config.json", "model.safetensors") if (destination / name).exists()]
    if not names or card.stored_facts(destination):
        return
    # The run's own drafter may have lost its card, or never have had one.
    in_run, config = destination.resolve() == folder.drafter.resolve(), destination / "config.json"
    if not (in_run and (not config.exists() or b'"dflash_config"' in config.read_bytes())):
        raise UserError(
            f"{destination} holds other files than an earlier export: its {names[0]} would be lost"
        )


def publish(
    destination: Path,
    folder: RunFolder,
    run: RunConfig,
    step: int,
    config: DrafterConfig,
    weights: Mapping[str, Tensor],
    *,
    data_fingerprint: str,
    tell: Callable[[str], None],
) -> None:
    """Write to `destination` the drafter that the run in `folder` had after `step`, and update its card."""
    near = {
        record["step"] - step: record for record in read_records(folder) if 0 <= record["step"] - step < 3
    }
    record = near.get(0, {})
    if record.get("held_out_loss", 0) is None or all(near.get(later, {}).get("skipped") for later in (1, 2)):
        raise UserError(
            f"the loss after step {step} is not finite, so that drafter is not exported. "
            f"`dflash-train export --checkpoint STEP` takes an earlier one from {folder.checkpoints}"
        )
    with updating(destination) as staging:
        check_replaceable(destination, folder)
        export.save_drafter(staging, *with_served_taps(config, weights))
        facts = {
            "step": step,
            "weights": f"{file_checksum(staging / 'model.safetensors'):08x}",
            "data": data_fingerprint,
            "target_weights": folder.read_target()[0],
        }
        try:
            card.write(staging, card.updated(card.read(destination), run, config, record, facts))
        except ValueError as error:
            tell(f"Warning: {destination / card.NAME} is left as it was, for its front matter ({error}).")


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
