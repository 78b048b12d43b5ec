"""``dflash-train check-data``: what training would make of some files, without loading a model."""

import argparse
import dataclasses
import json
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from dflash_train.commands import options
from dflash_train.config import DataConfig
from dflash_train.display import Display, show_result
from dflash_train.errors import UserError

if TYPE_CHECKING:
    from dflash_train.data.dataset import Sample


def add_parser(subparsers: Any) -> None:
    summary = "count the samples and tokens in data files, and show which tokens are trained"
    parser = subparsers.add_parser("check-data", help=summary, description=summary)
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="data files, folders of them, or Hub data sets"
    )
    options.add_target_arguments(parser)
    parser.add_argument(
        "--max-length",
        type=options.at_least(2),
        default=DataConfig.max_length,
        metavar="N",
        help="cut samples to N tokens (default: %(default)s)",
    )
    options.add_column_arguments(parser)
    options.add_skip_argument(parser)
    options.add_weights_argument(parser)
    parser.add_argument(
        "--show", type=options.at_least(1), default=1, metavar="N", help="show sample N (default: the first)"
    )
    parser.add_argument("--cache-dir", metavar="DIR", help="where tokenised data is kept")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from dflash_train.data.cache import prepare
    from dflash_train.data.chat.template import check_arguments
    from dflash_train.data.files.finding import find_files
    from dflash_train.data.records.shapes import Columns
    from dflash_train.data.rules import Rules
    from dflash_train.target.loading import load_text_config, load_tokenizer

    find_files(args.files)  # A mistyped name is refused before the target is fetched.
    target = options.target_of(args)
    vocab_size = load_text_config(target).vocab_size
    tokenizer = load_tokenizer(target)
    check_arguments(tokenizer, dict(args.template_arg))
    with Display().progress("Reading") as update:
        dataset = prepare(
            args.files,
            tokenizer,
            max_length=args.max_length,
            vocab_size=vocab_size,
            cache_dir=args.cache_dir,
            skip_bad_records=args.skip_bad_records,
            template_args=dict(args.template_arg),
            progress=update,
            rules=Rules(Columns(args.question_column, args.answer_column), rounds_weights=args.round_weights),
        )
    if args.show > len(dataset):
        raise UserError(f"--show {args.show}: the data has only {len(dataset):,} sample(s)")
    report = dataset.report
    stretches = _stretches(dataset[args.show - 1], tokenizer)
    if args.json:
        sample = [{"trained": trained, "text": text} for trained, text in stretches]
        show_result(
            json.dumps({**dataclasses.asdict(report), "remarks": report.all_remarks(), "sample": sample})
        )
        return 0

    counts = {
        "records": report.records,
        "samples": report.samples,
        "tokens": report.tokens,
        "trained tokens": report.trained_tokens,
        "truncated samples": report.truncated,
        "unusable samples": report.unusable,
        "bad records": report.bad_records,
        "split conversations": report.split,
    }
    lines = [f"{name + ':':<21}{count}" for name, count in counts.items()]
    lines += report.notes()
    lines += ["", f"Sample {args.show}, with the loss on the parts marked 'trained':"]
    for trained, text in stretches:
        label = "trained" if trained else "context"
        lines += [
            f"  {label} | {line}" for line in text.replace("\n", "\\n\n").removesuffix("\n").split("\n")
        ]
    show_result("\n".join(lines))
    return 0


def _stretches(sample: "Sample", tokenizer: Any) -> list[tuple[bool, str]]:
    """The sample's text, or its ids if there is no tokenizer, cut wherever the mask changes."""
    stretches = []
    pairs = zip(sample.loss_mask.tolist(), sample.input_ids.tolist(), strict=True)
    for trained, group in groupby(pairs, key=itemgetter(0)):
        ids = [token for _, token in group]
        if tokenizer is None:
            stretches.append((trained, " ".join(map(str, ids))))
        else:
            stretches.append((trained, tokenizer.decode(ids, clean_up_tokenization_spaces=False)))
    return stretches
