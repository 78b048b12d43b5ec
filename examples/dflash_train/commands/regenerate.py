"""``dflash-train regenerate``: replace a data set's answers with the target's own."""

import argparse
import time
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from dflash_train.commands import options
from dflash_train.config import DataConfig, TargetConfig
from dflash_train.display import Display, tell
from dflash_train.errors import UserError

if TYPE_CHECKING:
    from dflash_train.inference.pool import Pool

_COUNTS = {
    "answers": "answer(s) generated",
    "cut": "of them cut at --max-new-tokens",
    "kept": "assistant message(s) kept as they were: tool calls, answers of weight 0, or opening greetings",
    "shortened": "conversation(s) ended early, where they outgrew the target's context",
    "refused": "conversation(s) ended early, at an answer that the chat template refuses as history",
}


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
    options.add_template_arguments(parser)
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="JSON Lines to write")
    parser.add_argument(
        "--batch-size",
        "--concurrency",
        type=options.at_least(1),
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
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: %(default)s)")
    options.add_device_arguments(parser, several=True)
    parser.add_argument(
        "--endpoint", type=_url, metavar="URL", help="an OpenAI-compatible server that runs the target"
    )
    parser.add_argument(
        "--endpoint-model", metavar="NAME", help="the server's name for it (default: --target)"
    )
    parser.add_argument(
        "--endpoint-timeout",
        type=options.at_least(1, float),
        default=600.0,
        metavar="SECONDS",
        help="how long a request may go unanswered, with its retries (default: 600)",
    )
    options.add_column_arguments(parser)
    options.add_skip_argument(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if bool(args.files) == bool(args.invent):
        raise UserError("give either data files or --invent N")

    from dflash_train.data.files.readers import find_files
    from dflash_train.devices import explaining_out_of_memory

    files = find_files(args.files) if args.files else []
    _check_output(args.output, [*files, *map(Path, args.files)])
    job = _Job(args)
    with explaining_out_of_memory("generating", "lower --batch-size and run the command again"):
        job.answer(files or [job.invent()])
    return 0


class _Job:
    """Loads no weights and asks no server until there is something to generate."""

    def __init__(self, args: argparse.Namespace) -> None:
        from dflash_train.data.chat import template
        from dflash_train.data.records.shapes import Columns
        from dflash_train.inference.limits import context_length
        from dflash_train.migrations import rules_of
        from dflash_train.regenerate.answers import Prompter
        from dflash_train.regenerate.journal import begun_with
        from dflash_train.target import loading

        self._args, self._target = args, TargetConfig(model=args.target)
        self._questions: Path = args.output.with_name(f"{args.output.name}.questions")
        self._devices, self._dtype = options.devices_and_dtype(args)
        context = context_length(loading.load_text_config(self._target))
        self._tokenizer = loading.load_tokenizer(self._target)
        self._generation_config = loading.load_generation_config(self._target)

        # A job goes on with the date and the rules that it began with.
        arguments, earlier = dict(args.template_arg), begun_with(args.output)
        if earlier is None:
            template.check_arguments(self._tokenizer, arguments)
            today = template.today() if template.reads_date(self._tokenizer) else None
            earlier = (args.invent and begun_with(self._questions)) or {
                "rules": DataConfig.rules,
                "date": today,
            }
        columns = Columns(args.question_column, args.answer_column)
        self._rules = rules_of(earlier.get("rules", 1), columns, earlier.get("date"))
        self._prompter = Prompter(self._rules.chat(self._tokenizer, arguments), context, args.max_new_tokens)
        self._settings = {
            "target": str(Path(args.target).resolve()) if Path(args.target).is_dir() else args.target,
            "template-arg": arguments,
            "max-new-tokens": self._prompter.max_new_tokens,
            "seed": args.seed,
            "rules": earlier.get("rules"),
            "date": earlier.get("date"),
        }

    def invent(self) -> Path:
        from dflash_train.inference.limits import stop_tokens
        from dflash_train.regenerate.invention import Inventor
        from dflash_train.regenerate.journal import Journal

        args = self._args
        stops = stop_tokens(self._generation_config, self._tokenizer, self._prompter.chat)
        starts = args.invent_start or [""]
        inventor = Inventor(self._prompter, stops, args.invent_temperature, args.seed, starts)
        settings = self._settings | {
            "invent": args.invent,
            "invent-temperature": args.invent_temperature,
            "invent-start": starts,
        }
        with closing(Journal(self._questions, settings)) as journal:
            if journal.done < args.invent:
                progress = inventor.run(self._pool, journal, args.invent)
                self._follow(progress, "questions", journal.done, args.invent)
                tell(f"{inventor.dropped:,} repeated, empty or unfinished question(s) dropped")
        return self._questions

    def answer(self, files: list[Path]) -> None:
        from dflash_train.data.files.readers import notes_on_folders
        from dflash_train.regenerate.answers import Answerer
        from dflash_train.regenerate.journal import Journal
        from dflash_train.regenerate.regeneration import Regeneration

        args = self._args
        with Display().progress("Checking the records"):
            job = Regeneration(
                files, self._prompter, skip_bad_records=args.skip_bad_records, rules=self._rules
            )
        tell(*notes_on_folders(args.files), *job.report.notes())
        settings = self._settings | {"input": job.fingerprint, "temperature": args.temperature}
        with closing(Journal(args.output, settings)) as journal:
            if journal.done:
                tell(f"{journal.done:,} of {job.total:,} conversations are done already.")
            if journal.done < job.total:
                answerer = Answerer(
                    self._generation_config, self._tokenizer, self._prompter, args.temperature, self._pool
                )
                progress = job.run(answerer, journal, batch_size=args.batch_size, seed=args.seed)
                self._follow(progress, "conversations", journal.done, job.total)
                counts = answerer.counts
                tell(*(f"{counts[key]:,} {text}" for key, text in _COUNTS.items() if counts[key]))
            tell(f"{args.output} holds {journal.done:,} conversation(s).")

    @cached_property
    def _pool(self) -> "Pool":
        from dflash_train.inference.pool import Pool
        from dflash_train.regenerate.endpoint import DEFAULT_CONCURRENCY, Endpoint
        from dflash_train.regenerate.local import local_engine
        from dflash_train.target.loading import load_target

        args = self._args
        options.quiet_loading()
        if args.endpoint:
            model, chat = args.endpoint_model or args.target, self._prompter.chat
            endpoint = Endpoint(args.endpoint, model, self._tokenizer, chat, args.endpoint_timeout, tell)
            return Pool([endpoint] * (args.batch_size or DEFAULT_CONCURRENCY))
        if sum(device.type == "cuda" for device in self._devices) > 1:
            import torch_threadsafe

            torch_threadsafe.install()  # Some targets tune Triton kernels, which threads would do at once.
        tell(f"Loading the target on {', '.join(map(str, self._devices))}.")
        models = (load_target(self._target, device, self._dtype) for device in self._devices)
        return Pool([local_engine(model, self._prompter, args.batch_size, tell) for model in models])

    def _follow(self, progress: Iterable[int], what: str, first: int, total: int) -> None:
        start = time.monotonic()
        with Display().progress(what, total, first) as update:
            for done in progress:
                seconds = max(time.monotonic() - start, 1e-9)
                speed = f"{self._pool.tokens / seconds:,.0f} tokens/s"
                update(f"{what}, {speed}", done)
        tell(f"{total - first:,} {what}: {self._pool.tokens:,} tokens in {seconds:.1f} s, {speed}")


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://localhost:8000/v1")


def _check_output(output: Path, inputs: list[Path]) -> None:
    if any(output.resolve().is_relative_to(path.resolve()) for path in inputs):
        raise UserError(f"--output {output} is one of the input files, or in a folder of them")
    if output.exists() and not output.is_file():
        raise UserError(f"--output {output} is not a regular file")
    if output.suffix.lower() in (".gz", ".parquet"):
        raise UserError(f"--output {output}: the output is plain JSON Lines, so name it .jsonl")
