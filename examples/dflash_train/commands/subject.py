"""What ``eval`` is asked to score: a run's drafter, one of its checkpoints, or any drafter folder."""

import argparse
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from dflash_train.commands import options
from dflash_train.config import Day, JsonTable, RunConfig, TargetConfig, checked
from dflash_train.display import tell
from dflash_train.drafter import export
from dflash_train.drafter.config import DrafterConfig
from dflash_train.errors import UserError
from dflash_train.output import card, checkpoint
from dflash_train.output.folder import RunFolder
from dflash_train.output.publishing import staleness
from dflash_train.target.identity import Identity, difference, identify
from dflash_train.target.loading import check_tappable, load_text_config

_UNSERVABLE_TAPS = (
    "The servers would misread this drafter, whose taps {} do not rise. "
    "`dflash-train export` writes the same drafter from its run, in a form that they read."
)


@dataclass(frozen=True)
class Subject:
    shape: DrafterConfig
    weights: Callable[[], dict[str, Tensor]]
    target: TargetConfig
    #: Those that it was trained with, as far as they are known.
    template_args: dict[str, Any]
    date: str | None
    #: The drafter folder; None for a checkpoint.
    folder: Path | None
    #: The front matter of that folder's card.
    facts: dict[str, Any]
    run: RunConfig | None = None
    run_folder: RunFolder | None = None
    #: Of the samples that these weights were trained on, if that is known.
    data_fingerprint: str | None = None
    stale: bool = False


def find_subject(args: argparse.Namespace) -> Subject:
    """Tells the user whatever makes the score mean less than it seems to."""
    subject = _of_folder(args) if args.drafter else _of_run(*options.run_and_checkpoint(args), args)
    if subject.folder and subject.shape.target_layer_ids != subject.shape.served_taps:
        tell(_UNSERVABLE_TAPS.format(list(subject.shape.target_layer_ids)))
    check_tappable(load_text_config(subject.target))
    run = subject.run_folder
    known = Identity(*run.read_target()) if run else Identity(subject.facts.get("target_weights"))
    now = identify(subject.target, with_weights=bool(known.weights))
    if change := difference(known, now, subject.target):
        tell(
            f"Warning: {subject.target.model} is not the target that this drafter was trained "
            f"against: {change}."
        )
    return subject


def _shape(folder: Path) -> DrafterConfig:
    return export.load_config(
        folder,
        lambda names: tell(
            f"Warning: a server might act on {names} in the drafter's config; `eval` does not."
        ),
    )


def _of_folder(args: argparse.Namespace) -> Subject:
    if args.folder or args.checkpoint:
        raise UserError("give either --drafter, or --run and --checkpoint")
    folder = Path(args.drafter).expanduser()
    if RunFolder(folder).settings.is_file():
        return _of_run(RunFolder(folder), None, args)
    if RunFolder(folder.parent.parent).checkpoints == folder.parent and (folder / "state.json").is_file():
        return _of_run(RunFolder(folder.parent.parent), str(folder), args)
    for path in (folder.absolute(), folder.resolve()):  # The run's drafter may be a link, or be linked to.
        if (run := RunFolder(path.parent)).drafter == path and run.settings.is_file():
            return _of_run(run, None, args)
    if not folder.is_dir():
        raise UserError(
            f"--drafter {folder}: no such folder. `hf download NAME --local-dir DIR` fetches a published one"
        )
    # A card may come from anyone, so it never decides whose code is run.
    shape, facts = _shape(folder), card.stored_facts(folder)
    if args.target is None and not isinstance(facts.get("target"), str):
        raise UserError(f"{folder} does not name its target; give --target")
    if facts.get("chat_template") and not args.chat_template:
        raise UserError(
            f"{folder} was trained with the template {facts['chat_template']}; give --chat-template"
        )
    return Subject(
        shape,
        lambda: export.load_weights(folder, shape),
        options.target_of(args, None if args.target else TargetConfig(model=facts["target"])),
        checked("its card's template_args", facts.get("template_args") or {}, JsonTable),
        checked("its card's date", facts.get("date"), Day | None),
        folder,
        facts,
    )


def _of_run(folder: RunFolder, choice: str | None, args: argparse.Namespace) -> Subject:
    run = folder.read_config()
    run = dataclasses.replace(run, target=options.target_of(args, run.target))
    known = run.target, run.data.template_args or {}, run.data.date
    if choice is None and folder.drafter.is_dir():
        shape, facts = _shape(folder.drafter), card.stored_facts(folder.drafter)
        if stale := staleness(folder):
            tell(f"Warning: {stale}")
        if not (fingerprint := facts.get("data")) and not args.data:
            latest = checkpoint.find_latest(folder.checkpoints, tell, kinds=())
            fingerprint = latest.data_fingerprint if latest else None
        weights = partial(export.load_weights, folder.drafter, shape)
        return Subject(shape, weights, *known, folder.drafter, facts, run, folder, fingerprint, bool(stale))
    saved = checkpoint.choose(folder, choice or "latest", tell)
    tell(f"Scoring the checkpoint of step {saved.step}.")
    return Subject(saved.drafter, saved.weights, *known, None, {}, run, folder, saved.data_fingerprint)
