"""One invocation of ``regenerate``: what it may continue, and the engines that it runs."""

import argparse
import os
import time
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dflash_train.config import DataConfig, TargetConfig
from dflash_train.data.chat import template
from dflash_train.data.files.finding import notes_on_folders
from dflash_train.data.records.shapes import Columns
from dflash_train.display import Display, tell
from dflash_train.errors import UserError
from dflash_train.inference.limits import context_length, stop_tokens
from dflash_train.inference.pool import Pool
from dflash_train.migrations import rules_of
from dflash_train.regenerate.answers import Answerer, Prompter
from dflash_train.regenerate.credentials import Address
from dflash_train.regenerate.endpoint import DEFAULT_CONCURRENCY, Endpoint
from dflash_train.regenerate.invention import Inventor
from dflash_train.regenerate.journal import Journal, begun_with
from dflash_train.regenerate.local import local_engine
from dflash_train.regenerate.regeneration import Regeneration
from dflash_train.target import identity, loading

_COUNTS = {
    "answers": "answer(s) generated",
    "cut": "of them cut at --max-new-tokens",
    "kept": "assistant message(s) kept as they were: tool calls, answers of weight 0, or opening greetings",
    "shortened": "conversation(s) ended early, where they outgrew the target's context",
    "refused": "conversation(s) ended early, where the chat template or the server refused to go on",
}


class Job:
    """Loads no model and asks no server until there is something to generate."""

    def __init__(
        self,
        args: argparse.Namespace,
        target: TargetConfig,
        address: Address | None,
        devices: list[torch.device],
        dtype: torch.dtype,
    ) -> None:
        """`args` are those of the command."""
        self._args, self._target, self._address = args, target, address
        self._devices, self._dtype = devices, dtype
        self._questions: Path = args.output.with_name(f"{args.output.name}.questions")
        context = context_length(loading.load_text_config(target))
        self._tokenizer = loading.load_tokenizer(target)

        # A job goes on with the date and the rules that it began with.
        arguments, earlier = dict(args.template_arg), begun_with(args.output)
        if earlier is None:
            template.check_arguments(self._tokenizer, arguments)
            today = template.today() if template.reads_date(self._tokenizer) else None
            fresh: dict[str, Any] = {"rules": DataConfig.rules, "date": today}
            earlier = (args.invent and begun_with(self._questions)) or fresh
        columns = Columns(args.question_column, args.answer_column)
        self._rules = rules_of(earlier["rules"], columns, earlier["date"], rounds_weights=True)
        self._prompter = Prompter(self._rules.chat(self._tokenizer, arguments), context, args.max_new_tokens)
        self._stops = stop_tokens(
            loading.load_generation_config(target), self._tokenizer, self._prompter.chat
        )
        self._settings = {
            "template-arg": arguments,
            "max-new-tokens": self._prompter.max_new_tokens,
            "seed": args.seed,
            "rules": earlier["rules"],
            "date": earlier["date"],
        }

    def run(self) -> None:
        args = self._args
        files = self._rules.find(args.files) if args.files else [self._invent()]
        with Display().progress("Checking the records"):
            job = Regeneration(
                files,
                self._prompter,
                skip_bad_records=args.skip_bad_records,
                rules=self._rules,
                limit=args.limit,
            )
        tell(*notes_on_folders(args.files), *job.report.notes())
        settings = {"temperature": args.temperature, "top-p": args.top_p}
        with closing(self._journal(args.output, settings)) as journal:
            if journal.done:
                job.pass_over(
                    journal, same_prompts=bool(self._rules.date) or not template.reads_date(self._tokenizer)
                )
                tell(f"{journal.done:,} of {job.total:,} conversations are done already.")
            if journal.done < job.total:
                answerer = Answerer(self._prompter, self._stops, args.temperature, args.top_p, args.seed)
                self._follow(job.run(answerer, self._pool, journal), "conversations", journal.done, job.total)
                counts = answerer.counts
                tell(*(f"{counts[key]:,} {text}" for key, text in _COUNTS.items() if counts[key]))
            tell(*job.refused.notes(), f"{args.output} holds {journal.done:,} conversation(s).")
        if not journal.done:
            raise UserError("no record got an answer")
        if job.refused.bad_records and not args.skip_bad_records:
            raise UserError(
                f"{job.refused.bad_records:,} record(s) got no answer, and all others are done. "
                "Run the command again to retry them, or pass --skip-bad-records to do without"
            )

    def _invent(self) -> Path:
        args, starts = self._args, self._args.invent_start or [""]
        settings = {
            "invent": args.invent,
            "invent-temperature": args.invent_temperature,
            "invent-start": starts,
        }
        with closing(self._journal(self._questions, settings)) as journal:
            if journal.done < args.invent:
                pool = self._pool  # First, since a server may narrow the context.
                inventor = Inventor(self._prompter, self._stops, args.invent_temperature, args.seed, starts)
                self._follow(inventor.run(pool, journal, args.invent), "questions", journal.done, args.invent)
                tell(f"{inventor.dropped:,} repeated, empty or unfinished question(s) dropped")
        return self._questions

    def _journal(self, path: Path, own: dict[str, Any]) -> Journal:
        settings, source = self._settings | own, self._source

        def settle(earlier: dict[str, Any] | None) -> dict[str, Any]:
            if earlier is None:
                return settings | source
            known = identity.Identity(**earlier["target-identity"] or {})
            if change := identity.difference(known, self._identity, self._target):
                raise UserError(f"{path} was started with another target: {change}; choose another --output")
            compared = dict(settings)
            if not (known.weights and self._identity.weights):  # Then there is only the name to go by.
                compared["target"] = source["target"]
            both_served = earlier["endpoint-model"] and source["endpoint-model"]
            if both_served and earlier["target"] == source["target"]:
                compared["endpoint-model"] = source["endpoint-model"]
            if compared["max-new-tokens"] < earlier.get("max-new-tokens", 0):
                del compared["max-new-tokens"]  # It may be lowered, since cut answers are marked as such.
            for name, value in compared.items():
                if earlier.get(name) != value:
                    raise UserError(
                        f"{path} was started with {name} = {earlier.get(name)!r}, not {value!r}; "
                        "repeat the earlier command to continue it, or choose another --output"
                    )
            learnt = {name: value for name, value in source.items() if value is not None}
            return earlier | learnt | ({"target-identity": known._asdict()} if known.weights else {})

        return Journal(path, settle)

    @cached_property
    def _identity(self) -> identity.Identity:
        """For a server's sake, no weights are fetched."""
        at_hand = self._address is None or os.path.isdir(loading.base_model(self._target))
        return identity.identify(self._target, with_weights=at_hand)

    @property
    def _source(self) -> dict[str, Any]:
        """Who writes the answers."""
        args = self._args
        return {
            "target": str(Path(args.target).resolve()) if Path(args.target).is_dir() else args.target,
            "target-identity": self._identity._asdict(),
            "endpoint-model": args.endpoint_model if self._address else None,
        }

    @cached_property
    def _pool(self) -> Pool:
        args, prompter = self._args, self._prompter
        if self._address:
            connections = args.batch_size or DEFAULT_CONCURRENCY
            endpoint = Endpoint(
                self._address,
                args.endpoint_model or args.target,
                self._tokenizer,
                prompter.chat,
                timeout=args.endpoint_timeout,
                connections=connections,
                allows_dropped_tokens=args.allow_dropped_tokens,
                tell=tell,
            )
            if (context := endpoint.context()) and context < prompter.context:
                prompter.fit_to(context)
                tell(f"The server's context is {context:,} tokens; answers get {prompter.max_new_tokens:,}.")
            return Pool([endpoint] * connections)
        if sum(device.type == "cuda" for device in self._devices) > 1:
            import torch_threadsafe

            torch_threadsafe.install()  # Some targets tune Triton kernels, which threads would do at once.
        tell(f"Loading the target on {', '.join(map(str, self._devices))}.")
        models = (loading.load_target(self._target, device, self._dtype) for device in self._devices)
        return Pool([local_engine(model, prompter, args.batch_size, tell) for model in models])

    def _follow(self, progress: Iterable[int], what: str, first: int, total: int) -> None:
        start = time.monotonic()
        with Display().progress(what, total, first) as update:
            for done in progress:
                seconds = max(time.monotonic() - start, 1e-9)
                speed = f"{self._pool.tokens / seconds:,.0f} tokens/s"
                update(f"{what}, {speed}", done)
        tell(f"{total - first:,} {what}: {self._pool.tokens:,} tokens in {seconds:.1f} s, {speed}")
