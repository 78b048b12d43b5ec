"""``dflash-train plan``: whether a run fits some GPUs, how to lay it out, and how long it takes."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from dflash_train.commands import options, train
from dflash_train.config import RunConfig
from dflash_train.display import Display, show_result, tell
from dflash_train.errors import UserError

if TYPE_CHECKING:
    from dflash_train.plan.costs import Load

_GIB = 2**30
_BASIS = (
    "Estimates, fitted to runs on one NVIDIA H200 in bfloat16 without FP8. Times are an H200's, and leave "
    "out start-up, checkpoints and held-out passes. No run on several GPUs has been measured."
)


def add_parser(subparsers: Any) -> None:
    summary = "estimate a run's memory, layout, disk and time, with no GPU and no weights"
    parser = subparsers.add_parser("plan", help=summary, description=summary)
    parser.add_argument(
        "--gpus", type=options.at_least(1, most=64), required=True, metavar="N", help="in one machine"
    )
    parser.add_argument(
        "--gpu-memory", type=options.at_least(1, float), required=True, metavar="GIB", help="of each GPU"
    )
    train.add_job_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run, output=None, resume=False)


def run(args: argparse.Namespace) -> int:
    settings, _ = train.resolve(args, needs_data=False)
    plan = estimate(settings, args.gpus, args.gpu_memory * _GIB)
    show_result(json.dumps(plan) if args.json else _describe(plan, args.gpus))
    return 0


def estimate(settings: RunConfig, gpus: int, memory: float) -> dict[str, Any]:
    """What ``--json`` prints, for GPUs of `memory` bytes."""
    if settings.runtime.dtype == "float32":
        raise UserError("`plan` knows only runs in bfloat16; unset runtime.dtype")

    from dflash_train.plan.costs import Costs
    from dflash_train.plan.layouts import best_layout, gpus_per_target, holds
    from dflash_train.target.loading import check_loadable, check_tappable, load_text_config, load_tokenizer
    from dflash_train.target.sizes import size_of
    from dflash_train.training.preflight import new_drafter

    target, tokenizer = load_text_config(settings.target), load_tokenizer(settings.target)
    check_loadable(settings.target)
    check_tappable(target)
    drafter, _ = new_drafter(settings, target, tokenizer, tell)
    drafter.check_fits(target)
    if (size := size_of(settings.target)).is_quantised:
        tell("The target is quantised, but is counted in bfloat16, so it may need fewer GPUs than this says.")
    costs = Costs(settings, drafter, size)
    load, steps = _load_and_steps(settings, tokenizer, target.vocab_size)
    layout = best_layout(costs, load, gpus, memory)
    fits = holds(memory, layout.fullest)
    return {
        "fits": fits,
        "gpus_per_target": gpus_per_target(costs, memory),
        "gpus": layout.gpus,
        "target_gpus": layout.target_gpus,
        "drafter_gpus": layout.drafter_gpus,
        "target_devices": layout.target_devices,
        "drafter_devices": layout.drafter_devices,
        "target_gpu_gib": layout.target_bytes / _GIB,
        "drafter_gpu_gib": layout.drafter_bytes / _GIB,
        "host_gib": costs.host_bytes() / _GIB,
        "disk_gib": costs.disk_bytes() / _GIB,
        "drafter_parameters": costs.parameters,
        "tokens_per_second": load.tokens / layout.step_seconds if fits else None,
        "steps": steps,
        "hours": steps * layout.step_seconds / 3600 if fits and steps else None,
        "basis": _BASIS,
    }


def _load_and_steps(run: RunConfig, tokenizer: Any, vocab_size: int) -> "tuple[Load, int | None]":
    """Without data: samples of half the greatest length, three quarters of which can be anchors."""
    from dflash_train.corpus import load_corpus
    from dflash_train.plan.costs import Load
    from dflash_train.training.schedule import Schedule

    batch, anchors = run.train.batch_size, run.train.anchors
    if not run.data.files and run.data.builtin == "synthetic":
        length = run.data.max_length / 2
        return Load(batch * length, batch * min(anchors, 0.75 * length)), None
    with Display().progress("Reading") as update:
        corpus = load_corpus(run, tokenizer, vocab_size, update)
    tell(*corpus.notes)
    tokens, drawn = corpus.train.lengths.mean(), corpus.train.candidates.clip(max=anchors).mean()
    return Load(batch * float(tokens), batch * float(drawn)), Schedule(run, corpus).steps


def _describe(plan: dict[str, Any], gpus: int) -> str:
    roles = f"{plan['target_gpus']} GPU(s) for targets and {plan['drafter_gpus']} for drafters, of {gpus}"
    memory = f"{plan['target_gpu_gib']:,.1f} GiB for a target, {plan['drafter_gpu_gib']:,.1f} for a drafter"
    if plan["gpus"] == 1:
        roles, memory = f"both roles on 1 GPU, of {gpus}", f"{plan['drafter_gpu_gib']:,.1f} GiB"
    rows = {
        "fits": "yes" if plan["fits"] else "no",
        "GPUs a target": plan["gpus_per_target"] or "not even one layer fits",
        "best layout" if plan["fits"] else "nearest layout": roles,
        "memory a GPU": memory,
        "host memory": f"{plan['host_gib']:,.1f} GiB",
        "disk": f"{plan['disk_gib']:,.1f} GiB for checkpoints and the drafter",
    }
    if plan["fits"]:
        rows["speed"] = f"{plan['tokens_per_second']:,.0f} tokens/s"
        rows["time"] = "give --data"
        if hours := plan["hours"]:
            span = f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
            rows["time"] = f"{span} for {plan['steps']:,} steps"
        rows["flags"] = (
            f"--target-devices {plan['target_devices']} --drafter-devices {plan['drafter_devices']}"
        )
    return "\n".join([*(f"{name + ':':<16}{value}" for name, value in rows.items()), "", plan["basis"]])
