"""``dflash-train regenerate``: replace a data set's answers with the target's own."""

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any

from dflash_train.commands import options
from dflash_train.config import TargetConfig
from dflash_train.errors import UserError

_COUNTS = {
    "answers": "answer(s) generated",
    "cut": "of them cut at --max-new-tokens",
    "kept": "assistant message(s) kept as they were: tool calls, or greetings before any question",
    "shortened": "conversation(s) ended early, where they outgrew the target's context",
}


def add_parser(subparsers: Any) -> None:
    summary = "rewrite the answers in data files with the target; run it again to continue after a stop"
    parser = subparsers.add_parser("regenerate", help=summary, description=summary)
    parser.add_argument("files", nargs="+", metavar="FILE", help="conversations, with or without answers")
    options.add_template_arguments(parser)
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="JSON Lines to write")
    parser.add_argument(
        "--batch-size",
        type=options.at_least(1),
        default=32,
        metavar="N",
        help="conversations generated together (default: %(default)s)",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=options.at_least(1),
        metavar="N",
        help="the longest answer (default: 2048, or half the target's context if that is less)",
    )
    parser.add_argument(
        "--temperature", type=options.at_least(0, float), default=0.0, help="default: 0, which is greedy"
    )
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: %(default)s)")
    options.add_device_arguments(parser)
    options.add_skip_argument(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from dflash_train.data.readers import find_files
    from dflash_train.data.templating import ChatFormat
    from dflash_train.decoding.answers import Answerer, Prompter, context_length
    from dflash_train.decoding.journal import Journal
    from dflash_train.decoding.regeneration import Regeneration
    from dflash_train.target.loading import load_target, load_text_config, load_tokenizer

    files = find_files(args.files)
    _check_output(args.output, [*files, *map(Path, args.files)])
    device, dtype = options.device_and_dtype(args)
    target = TargetConfig(model=args.target)
    context = context_length(load_text_config(target))
    tokenizer = load_tokenizer(target)
    prompter = Prompter(ChatFormat(tokenizer, dict(args.template_arg)), context, args.max_new_tokens)
    with options.progress_bar("Checking the records"):
        job = Regeneration(files, prompter, skip_bad_records=args.skip_bad_records)
    options.tell(job.report.notes())

    settings = {
        "target": str(Path(args.target).resolve()) if Path(args.target).is_dir() else args.target,
        "input": job.fingerprint,
        "template-arg": dict(args.template_arg),
        "max-new-tokens": prompter.max_new_tokens,
        "temperature": args.temperature,
        "seed": args.seed,
    }
    with closing(Journal(args.output, settings)) as journal:
        if journal.done:
            options.tell([f"{journal.done:,} of {job.total:,} conversations are done already."])
        if journal.done < job.total:
            with options.out_of_memory("lower --batch-size and run the command again to continue"):
                answerer = Answerer(load_target(target, device, dtype), tokenizer, prompter, args.temperature)
                with options.progress_bar("Generating", job.total) as update:
                    update(completed=journal.done)
                    for done in job.run(answerer, journal, batch_size=args.batch_size, seed=args.seed):
                        update(completed=done)
            counts = answerer.counts
            options.tell(f"{counts[key]:,} {text}" for key, text in _COUNTS.items() if counts[key])
        options.tell([f"{args.output} holds {journal.done:,} conversation(s)."])
    return 0


def _check_output(output: Path, inputs: list[Path]) -> None:
    if any(output.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise UserError(f"--output {output} is one of the input files, or in a folder of them")
    if output.exists() and not output.is_file():
        raise UserError(f"--output {output} is not a regular file")
    if output.suffix.lower() in (".gz", ".parquet"):
        raise UserError(f"--output {output}: the output is plain JSON Lines, so name it .jsonl")
