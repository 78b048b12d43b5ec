"""``dflash-train export``: a drafter folder from any checkpoint of a run."""

import argparse
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from dflash_train.commands import options
from dflash_train.display import tell
from dflash_train.errors import UserError


def add_parser(subparsers: Any) -> None:
    summary = "write a drafter folder, with its model card, from a run's checkpoint"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    options.add_run_arguments(parser, default="the newest")
    parser.add_argument(
        "--output",
        type=options.output_folder,
        metavar="DIR",
        help="where to write (default: the run's drafter/)",
    )
    parser.add_argument("--base-model", metavar="ID", help="the target's Hub name, for the model card")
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
    if args.base_model:
        config = replace(config, output=replace(config.output, base_model=args.base_model))
    destination = (args.output or folder.drafter).resolve()

    from safetensors import SafetensorError

    from dflash_train.output import checkpoint
    from dflash_train.output.publishing import check_replaceable, publish

    check_replaceable(destination, folder)
    with folder.claimed() if destination == folder.drafter.resolve() else nullcontext():
        saved = checkpoint.choose(folder, choice or "latest", tell)
        try:
            drafter = saved.step, saved.drafter, saved.weights()
            publish(destination, folder, config, *drafter, data_fingerprint=saved.data_fingerprint, tell=tell)
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot write to {destination} ({error})") from error
    tell(f"The drafter of step {saved.step} is in {destination}.")
    return 0
