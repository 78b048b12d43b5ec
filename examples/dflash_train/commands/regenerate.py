"""``dflash-train regenerate``: replace a data set's answers with the target's own."""

import argparse
from pathlib import Path
from typing import Any

from dflash_train.commands import options
from dflash_train.errors import UserError

_MOST_CONNECTIONS = 4096


def add_parser(subparsers: Any) -> None:
    summary = "rewrite the answers in data files with the target; run it again to continue after a stop"
    parser = subparsers.add_parser("regenerate", help=summary, description=summary)
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="prompts or conversations: files, folders or Hub data sets"
    )
    parser.add_argument(
        "--invent",
        type=options.at_least(1),
        metavar="N",
        help="in place of files, have the target write N questions",
    )
    parser.add_argument(
        "--invent-temperature",
        type=options.at_least(0.01, float),
        default=1.0,
        metavar="T",
        help="for those questions (default: 1)",
    )
    parser.add_argument(
        "--invent-start",
        action="append",
        metavar="TEXT",
        help="the first words of those questions; if repeated, each is used in turn",
    )
    options.add_target_arguments(parser)
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="JSON Lines to write")
    parser.add_argument(
        "--batch-size",
        "--concurrency",
        type=options.at_least(1, most=1 << 16),
        metavar="N",
        help="answers under way at once (default: 32 on a CPU, up to 2048 on each GPU, 64 at an endpoint)",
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
    parser.add_argument(
        "--top-p",
        type=options.at_least(1e-6, float, most=1),
        default=1.0,
        metavar="P",
        help="sample among the likeliest tokens that hold this much of the probability (default: 1)",
    )
    parser.add_argument("--limit", type=options.at_least(1), metavar="N", help="answer the first N records")
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: %(default)s)")
    options.add_device_arguments(parser, several=True)
    parser.add_argument("--endpoint", metavar="URL", help="an OpenAI-compatible server that runs the target")
    parser.add_argument(
        "--endpoint-model", metavar="NAME", help="the server's name for it (default: --target)"
    )
    parser.add_argument(
        "--endpoint-timeout",
        type=options.at_least(1, float, most=1e6),
        default=600.0,
        metavar="SECONDS",
        help="how long a request may go unanswered, with its retries (default: 600)",
    )
    parser.add_argument(
        "--allow-dropped-tokens",
        action="store_true",
        help="keep answers from which a server that takes only text may have dropped special tokens",
    )
    options.add_column_arguments(parser)
    options.add_skip_argument(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if bool(args.files) == bool(args.invent):
        raise UserError("give either data files or --invent N")

    from dflash_train.data.files.finding import find_files
    from dflash_train.regenerate.credentials import Address

    address = Address(args.endpoint) if args.endpoint else None
    if address and (args.batch_size or 0) > _MOST_CONNECTIONS:
        raise UserError(f"--concurrency must be at most {_MOST_CONNECTIONS} at an endpoint")
    _check_output(args.output, [*(find_files(args.files) if args.files else ()), *map(Path, args.files)])

    from dflash_train.devices import explaining_out_of_memory
    from dflash_train.regenerate.job import Job

    options.quiet_loading()
    job = Job(args, options.target_of(args), address, *options.devices_and_dtype(args))
    with explaining_out_of_memory("generating", "lower --batch-size and run the command again"):
        job.run()
    return 0


def _check_output(output: Path, inputs: list[Path]) -> None:
    if any(output.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise UserError(f"--output {output} is one of the input files, or in a folder of them")
    if output.exists() and not output.is_file():
        raise UserError(f"--output {output} is not a regular file")
    if output.suffix.lower() in (".gz", ".parquet"):
        raise UserError(f"--output {output}: the output is plain JSON Lines, so name it .jsonl")
