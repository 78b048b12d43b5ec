"""``dflash-train train``."""

import argparse
import os
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, get_args

from dflash_train import config
from dflash_train.commands import options
from dflash_train.config import RunConfig
from dflash_train.errors import UserError
from dflash_train.output.folder import RunFolder

_RECIPES: tuple[int, ...] = get_args(config.Recipe)


def _comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _setting(parser: argparse.ArgumentParser, flag: str, name: str, description: str, **details: Any) -> None:
    parser.add_argument(flag, dest=name, default=argparse.SUPPRESS, help=description, **details)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """What is trained, on what and for how long. `plan` takes these too."""
    setting = partial(_setting, parser)
    base = parser.add_mutually_exclusive_group()
    base.add_argument(
        "--preset", metavar="NAME", help=f"built-in settings: {', '.join(config.preset_names())}"
    )
    base.add_argument("--config", metavar="FILE.toml", type=Path, help="settings from a file")
    parser.add_argument(
        "--recipe",
        type=int,
        choices=_RECIPES,
        help="1: the DFlash paper's; 2: DFlash 2, D-PACE and Muon; 3: also sliding layers, for long prompts "
        "(default: the file's or preset's, else 3)",
    )
    options.add_target_arguments(parser, default="the preset's or file's")
    setting(
        "--data", "data.files", "files, folders or Hub data sets", metavar="FILE", nargs="+", action="extend"
    )
    setting("--held-out", "data.held_out_files", "held-out data", metavar="FILE", nargs="+", action="extend")
    setting("--question-column", "data.question_column", "the question's column or key", metavar="KEY")
    setting("--answer-column", "data.answer_column", "the answer's column or key", metavar="KEY")
    options.add_weights_argument(parser, dest="data.round_weights", default=argparse.SUPPRESS)
    setting("--skip-bad-records", "data.skip_bad_records", "count bad records and go on", action="store_true")
    setting("--init-from", "drafter.init_from", "fine-tune this drafter folder", metavar="DIR")
    setting("--max-steps", "train.max_steps", "the length of the run and its schedule", metavar="N", type=int)
    setting("--keep-checkpoints", "output.keep_checkpoints", "checkpoints to keep", metavar="K", type=int)
    parser.add_argument(
        "--set", metavar="TABLE.KEY=VALUE", action="append", default=[], help="any setting of the config file"
    )


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "train", help="train a drafter", description="Train a DFlash drafter against a frozen target."
    )
    add_job_arguments(parser)
    setting = partial(_setting, parser)
    parser.add_argument(
        "--output", metavar="DIR", type=options.output_folder, help="the run's folder (default: runs/NAME)"
    )
    parser.add_argument(
        "--resume", action="store_true", help="continue the run in DIR from its last checkpoint"
    )
    devices = {"metavar": "LIST", "type": _comma_list}
    setting("--base-model", "output.base_model", "the target's Hub name, for the model card", metavar="ID")
    setting(
        "--target-devices",
        "runtime.target_devices",
        "one entry a thread: cuda:0,cuda:1; or split: cuda:0+cuda:1",
        **devices,
    )
    setting("--drafter-devices", "runtime.drafter_devices", "one entry a thread: cpu:0,cpu:1", **devices)
    setting("--seed", "train.seed", "seeds the weights, the order and the anchors", metavar="N", type=int)
    setting(
        "--checkpoint-every", "output.checkpoint_every", "steps between checkpoints", metavar="N", type=int
    )
    setting("--eval-every", "output.eval_every", "steps between held-out passes", metavar="N", type=int)
    setting("--wandb", "output.wandb_project", "also log to Weights & Biases", metavar="PROJECT")
    setting(
        "--compile-mode", "runtime.compile_mode", "for torch.compile", choices=get_args(config.CompileMode)
    )
    setting("--no-threadsafe", "runtime.threadsafe", "skip torch_threadsafe.install()", action="store_false")
    parser.set_defaults(run=run)


def resolve(args: argparse.Namespace, needs_data: bool = True) -> tuple[RunConfig, RunFolder]:
    """The settings: flags over ``--set`` over the preset or file, or else over those of the resumed run."""
    name = args.preset or (args.config.stem if args.config else "dflash")
    folder = RunFolder(args.output or Path("runs", name))
    earlier = folder.read_config() if args.resume and folder.settings.exists() else None
    changes = [config.parse_assignment(assignment) for assignment in args.set]
    changes.append({"target": options.target_settings(args)})
    for flag, value in vars(args).items():
        table, dot, key = flag.partition(".")
        if dot:
            changes.append({table: {key: value}})
    given = {name for change in changes for name in config.names_in(change)}

    def under(recipe: int | None) -> RunConfig:
        if args.preset:
            settings = config.read_preset(args.preset, recipe, given)
        elif args.config:
            settings = config.read_settings(args.config, recipe, given)
        elif earlier or (args.resume and args.target is None):
            settings = folder.read_config().to_settings()
        else:
            settings = config.recipe_defaults(recipe or config.NEWEST_RECIPE, given)
        settings = reduce(config.merge, changes, settings)
        if not needs_data:
            settings["data"] = {"builtin": "synthetic"} | settings.get("data", {})
        return RunConfig.from_settings(settings)

    resolved = under(args.recipe)
    if earlier and not args.recipe:  # The same command goes on with the recipe that it meant at the time.
        resolved = min(
            resolved, *map(under, _RECIPES), key=lambda run: len(run.changes_from(earlier.kept_on_resume()))
        )
    data = resolved.data
    if args.template_arg:
        data = replace(data, template_args=(data.template_args or {}) | dict(args.template_arg))
    if earlier and folder.holds_results():
        if refusals := resolved.changes_from(earlier.kept_on_resume()):
            raise UserError(f"{refusals[0]}. Give only --resume and --output to keep its settings")
        data = replace(data, rules=earlier.data.rules, date=data.date or earlier.data.date)
    resolved = replace(resolved, data=data)
    return resolved, folder


def run(args: argparse.Namespace) -> int:
    settings, folder = resolve(args)
    # Rows of changing size fragment fixed segments, and the run would fail late.
    if settings.runtime.compile_mode != "reduce-overhead" and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # Streams share CUDA's few hardware queues, 8 by default. A drafter's could land in a queue that a target
    # thread's copy is holding up until its whole pass has ended.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if settings.runtime.threadsafe:
        # The drafters wait for each other's first compile, and minutes of that are no sign of a deadlock.
        os.environ.setdefault("TORCH_THREADSAFE_LOG_WAIT_SECONDS", "600")
        import torch_threadsafe

        torch_threadsafe.install()

    from dflash_train.training.run import train

    return train(settings, folder, resume=args.resume)
