"""``dflash-train eval``: speculative decoding with a drafter."""

import argparse
import dataclasses
import json
import os
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Any

from dflash_train.commands import options
from dflash_train.config import TrainConfig
from dflash_train.display import Display, show_result, tell
from dflash_train.errors import UserError

if TYPE_CHECKING:
    from dflash_train.commands.subject import Subject
    from dflash_train.corpus import Subset
    from dflash_train.data.chat.templating import ChatFormat
    from dflash_train.evaluate.evaluation import Evaluation, Prompt
    from dflash_train.evaluate.groups import Group

# Prompts, and new tokens for each: a minute or so for a target that suits the device.
_DEFAULT_SIZES = {"cpu": (8, 64), "cuda": (16, 256)}
_LONGEST_NAME = 60


def add_parser(subparsers: Any) -> None:
    summary = "measure a drafter's acceptance length and speed-up by decoding with it"
    parser = subparsers.add_parser("eval", help=summary, description=summary)
    options.add_run_arguments(parser, default="the exported drafter")
    parser.add_argument("--drafter", metavar="DIR", help="in place of a run, any drafter folder")
    options.add_target_arguments(parser, default="the one that it was trained against")
    options.add_column_arguments(parser)
    parser.add_argument(
        "--data",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="prompts, with or without answers (default: the run's held-out samples)",
    )
    parser.add_argument(
        "--category-column",
        metavar="KEY",
        help="also report by this column or key of --data (default: `category`, or else by file)",
    )
    parser.add_argument(
        "--max-prompts",
        type=options.at_least(1),
        metavar="N",
        help="use the first N prompts (default: {} on a CPU, {} on a GPU)".format(
            *(prompts for prompts, _ in _DEFAULT_SIZES.values())
        ),
    )
    parser.add_argument(
        "--max-new-tokens",
        type=options.at_least(2),
        metavar="N",
        help="the longest answer (default: {} on a CPU, {} on a GPU)".format(
            *(tokens for _, tokens in _DEFAULT_SIZES.values())
        ),
    )
    parser.add_argument(
        "--temperature",
        type=options.at_least(0, float),
        default=0.0,
        metavar="T",
        help="sample, and verify drafts by rejection sampling (default: 0, which is greedy)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for --temperature")
    parser.add_argument(
        "--untrained",
        action="store_true",
        help="as a baseline, use a drafter of this shape with fresh weights",
    )
    parser.add_argument(
        "--cache",
        choices=["auto", "static", "growing"],
        default="auto",
        help="a static cache allows CUDA graphs (default: static on a GPU, if the target allows)",
    )
    options.add_device_arguments(parser)
    options.add_skip_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from dflash_train.commands.subject import find_subject
    from dflash_train.data.chat.template import check_arguments
    from dflash_train.data.chat.templating import ChatFormat
    from dflash_train.devices import explaining_out_of_memory
    from dflash_train.drafter.model import Drafter, initial_weights
    from dflash_train.evaluate.evaluation import evaluate
    from dflash_train.inference.limits import context_length, stop_tokens
    from dflash_train.target.loading import load_target, load_text_config, load_tokenizer

    options.quiet_loading()
    device, dtype = options.device_and_dtype(args)
    count, most = _DEFAULT_SIZES[device.type]
    subject = find_subject(args)
    shape, text_config = subject.shape, load_text_config(subject.target)
    shape.check_fits(text_config)
    tokenizer = load_tokenizer(subject.target)
    check_arguments(tokenizer, dict(args.template_arg))
    arguments = subject.template_args | dict(args.template_arg)

    def make_chat() -> ChatFormat:
        return ChatFormat(tokenizer, arguments, subject.date)

    prompts = _prompts(args, subject, arguments, make_chat, text_config, tokenizer, args.max_prompts or count)
    seed = subject.run.train.seed if subject.run else TrainConfig.seed
    weights = initial_weights(shape, seed) if args.untrained else subject.weights()

    with explaining_out_of_memory(
        "decoding", "use --dtype bfloat16, a lower --max-new-tokens or another --device"
    ):
        target = load_target(subject.target, device, dtype)
        drafter = Drafter(shape, weights).to(device, dtype)
        chat = make_chat() if getattr(tokenizer, "chat_template", None) else None
        stops = stop_tokens(target, tokenizer, chat)
        jobs = []
        for prompt in prompts:
            room = context_length(text_config) - len(prompt.ids)
            jobs.append((prompt.ids, min(room, args.max_new_tokens or prompt.default_limit(most, stops))))
        with Display().progress("prompts", len(jobs)) as update:
            result = evaluate(
                target,
                drafter,
                jobs,
                stops,
                lambda done: update("prompts", done),
                cache=args.cache,
                tell=tell,
                temperature=args.temperature,
                seed=args.seed,
                categories=[prompt.category for prompt in prompts],
            )

    setup = {"device": str(device), "dtype": str(dtype).removeprefix("torch.")}
    fields = dataclasses.asdict(result) | setup | {"stale": subject.stale}
    show_result(json.dumps(fields) if args.json else _describe(result, **setup, stale=subject.stale))
    if not args.untrained:
        _add_to_card(args, subject, arguments, result, setup)
    if result.faults:
        raise UserError(f"decoding is at fault on {result.faults} prompt(s), so these figures do not hold")
    return 0


def _add_to_card(
    args: argparse.Namespace,
    subject: "Subject",
    arguments: dict[str, Any],
    result: "Evaluation",
    setup: dict[str, str],
) -> None:
    from dflash_train.output import card

    if subject.folder is None:
        return
    source = card.data_names(map(os.path.abspath, args.data)) if args.data else "the held-out samples"
    mode = f" with {card.code(json.dumps(arguments))}" if arguments != subject.template_args else ""
    mode += f" against {card.data_names([str(subject.target.model)])}" if args.target else ""
    mode += (
        f" in the template {card.data_names([str(subject.target.chat_template)])}"
        if args.chat_template
        else ""
    )
    way = f"Decoding at temperature {result.temperature:g}" if result.temperature else "Greedy decoding"
    conditions = f"{card.label(subject.facts)}. {way} of {result.prompts} prompts from {source}{mode}, "
    conditions += f"in {setup['dtype']} on {setup['device']}"
    figures = (
        f"acceptance length **{result.acceptance_length:.2f}** of {result.block_size} over {result.tokens:,} "
        f"tokens; {result.speedup:.2f} times the speed of plain decoding in `dflash-train eval`."
    )
    if result.faults:
        figures = f"**FAULT in decoding on {result.faults} prompt(s), so this does not hold:** {figures}"
    try:
        if card.add_result(subject.folder, conditions, figures):
            tell(f"Added the result to {subject.folder / card.NAME}.")
    except OSError as error:
        tell(f"The result is not in the model card, which cannot be written ({error.strerror}).")


def _prompts(
    args: argparse.Namespace,
    subject: "Subject",
    arguments: dict[str, Any],
    make_chat: "Callable[[], ChatFormat]",
    text_config: Any,
    tokenizer: Any,
    count: int,
) -> "list[Prompt]":
    from dflash_train.data.files.finding import find_files, notes_on_folders
    from dflash_train.data.records.shapes import Columns
    from dflash_train.data.report import Report
    from dflash_train.data.rules import Rules
    from dflash_train.evaluate.evaluation import Prompt, read_prompts
    from dflash_train.inference.limits import context_length

    report = Report(remarks=notes_on_folders(args.data or ()))
    if args.data:
        found = read_prompts(
            find_files(args.data),
            make_chat,
            report,
            vocab_size=text_config.vocab_size,
            context=context_length(text_config),
            skip_bad_records=args.skip_bad_records,
            rules=Rules(Columns(args.question_column, args.answer_column), rounds_weights=True),
            tokenizer=tokenizer,
            category_column=args.category_column,
        )
    elif args.category_column:
        raise UserError("--category-column needs --data, since held-out samples keep only their tokens")
    else:
        held_out = _held_out(subject, arguments, tokenizer, text_config.vocab_size)
        samples = (held_out[index] for index in range(len(held_out)))
        found = (Prompt.of_sample(ids.tolist(), mask.tolist()) for ids, mask in samples)
    prompts = list(islice(found, count + 1))
    tell(*report.notes())
    if not prompts:
        raise UserError(
            "the data has no usable prompt" if args.data else "the run held no samples out; give --data FILE"
        )
    if args.category_column and not any(prompt.category for prompt in prompts[:count]):
        raise UserError(f"--category-column: no prompt has anything under {args.category_column!r}")
    if len(prompts) > count and args.max_prompts is None:
        tell(f"Using the first {count} prompts; --max-prompts takes more.")
    return prompts[:count]


def _held_out(subject: "Subject", arguments: dict[str, Any], tokenizer: Any, vocab_size: int) -> "Subset":
    """The samples that the run set aside, once the rest are seen to be those that it was trained on."""
    from dflash_train.corpus import held_out_in_mode, matching_corpus

    if subject.run is None or subject.run_folder is None:
        raise UserError("a drafter folder has no held-out samples; give prompts with --data FILE")
    try:
        if subject.data_fingerprint is None:
            raise UserError("without a checkpoint, nothing says what this drafter was trained on")
        found = matching_corpus(
            subject.run, tokenizer, vocab_size, subject.data_fingerprint, subject.run_folder.path
        )
        if found is None:
            raise UserError(
                "the data, the tokenizer or the template is no longer what this drafter was trained on"
            )
        run, corpus = found
        if arguments == subject.template_args:
            return corpus.unseen()
        return held_out_in_mode(run, corpus, arguments, tokenizer, vocab_size)
    except UserError as error:
        raise UserError(f"cannot find the run's held-out samples, so give --data FILE: {error}") from error


def _describe(result: "Evaluation", device: str, dtype: str, stale: bool = False) -> str:
    matches = "yes"
    if not result.matches_greedy:
        verdict = (
            f"{result.faults} of them by a FAULT in decoding, which rounding cannot explain"
            if result.faults
            else f"each at a near-tie, which {dtype} can round either way"
        )
        matches = f"no, on {result.mismatched_prompts} of {result.prompts} prompts; {verdict}"
    speed = (
        f"{result.speedup:.2f}x ({result.tokens_per_second:.1f} tokens/s "
        f"against {result.plain_tokens_per_second:.1f} without the drafter)"
    )
    if result.replayed:
        speed += "; understated, as this transformers needs a second pass to undo linear-attention layers"
    rows = {
        "decoded": f"{result.tokens} tokens for {result.prompts} prompts in {result.rounds} rounds "
        f"({device}, {dtype}, {result.cache} cache{', CUDA graphs' if result.cuda_graphs else ''})",
        "acceptance length": f"{result.acceptance_length:.2f} of {result.block_size}",
        "acceptance by position": " ".join(f"{share:.0%}" for share in result.acceptance_by_position),
        "speed-up": speed,
        "matches greedy": matches,
    }
    if result.temperature:
        rows["matches greedy"] = f"not compared, at temperature {result.temperature:g}"
    if stale:
        rows["drafter"] = "stale: the run has gone on since it was exported"
    lines = [f"{name + ':':<24}{value}" for name, value in rows.items()]
    lines += [
        f"  prompt {found.prompt + 1}, token {found.position + 1}: logit gap {found.logit_gap:.3g}, "
        f"tolerance {found.tolerance:.3g}: {'near-tie' if found.near_tie else 'FAULT'}"
        for found in result.differences
    ]
    lines += _table("category", result.by_category) + _table("prompt tokens", result.by_prompt_length)
    return "\n".join(lines)


def _table(heading: str, groups: "list[Group]") -> list[str]:
    """Nothing for a single group, whose figures are those of all prompts."""
    if len(groups) < 2:
        return []
    rows = [(heading, "prompts", "acceptance", "speed-up")]
    for group in groups:
        figures = (f"{group.acceptance_length:.2f}", f"{group.speedup:.2f}x") if group.speedup else ("-", "-")
        rows.append((" ".join(group.name.split())[:_LONGEST_NAME], str(group.prompts), *figures))
    width = max(len(name) for name, *_ in rows)
    return ["", *(name.ljust(width) + "".join(cell.rjust(12) for cell in cells) for name, *cells in rows)]
