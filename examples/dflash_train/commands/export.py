"""``dflash-train export``: a drafter folder from any checkpoint of a run."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from dflash_train.commands import options
from dflash_train.display import tell
from dflash_train.errors import UserError

_DRAFTER_FILES = {"config.json", "model.safetensors", "README.md"}


def add_parser(subparsers: Any) -> None:
    summary = "write a drafter folder, with its model card, from a run's checkpoint"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    options.add_run_arguments(parser, default="the newest")
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="where to write (default: the run's drafter/)"
    )
    options.add_template_arg(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    folder, choice = options.run_and_checkpoint(args)
    config = folder.read_config()
    trained = config.data.template_args or {}
    for name, value in args.template_arg:
        if trained.get(name) != value:
            raise UserError(
                f"--template-arg {name}: the run was trained with {trained or 'no template arguments'}, "
                "and the card must say so"
            )
    destination = (args.output or folder.drafter).resolve()
    in_run = destination == folder.drafter.resolve()
    if not in_run:
        _check_replaceable(destination)

    from safetensors import SafetensorError

    from dflash_train.output import checkpoint
    from dflash_train.output.publishing import publish

    with folder.claimed() if in_run else nullcontext():
        saved = checkpoint.choose(folder.checkpoints, choice or "latest", tell)
        try:
            publish(destination, folder, config, saved.step, saved.drafter, saved.weights())
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot write to {destination} ({error})") from error
    tell(f"The drafter of step {saved.step} is in {destination}.")
    return 0


def _check_replaceable(path: Path) -> None:
    """The folder is replaced as a whole, so it may hold an earlier export and nothing else."""
    from dflash_train.output import card

    if path.exists() and not path.is_dir():
        raise UserError(f"--output {path} is not a folder")
    names = {file.name for file in path.glob("*")}
    if names and not (names <= _DRAFTER_FILES and card.stored_facts(path)):
        raise UserError(
            f"--output {path} holds other files than an earlier export; name a new or empty folder"
        )
