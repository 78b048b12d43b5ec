"""What each recipe adds: trains a drafter with each in turn, scores it, and prints one table.

    python benchmarks/trainer/recipes.py --output DIR --prompts a.jsonl -- --config run.toml --data b.jsonl

What follows `--` goes to `dflash-train train`. A row is the baseline with one change, or with several that
are joined by `+`. A change is one of the names under --rows, or any TABLE.KEY=VALUE. The baseline is
recipe 1. Rows that are finished are not trained again.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from acceptance import acceptance_length

CHANGES = {
    "baseline": [],
    "packing": ["runtime.target_packing=true"],
    "graphs": ["runtime.compile_mode=reduce-overhead"],
    "fp8": ["runtime.fp8=true"],
    "dpace": ["train.slot_weights=dpace"],
    "dflash2": ["drafter.architecture=dflash2"],
    "muon": ["train.optimiser=muon"],
    "distillation": ["train.distillation=1"],
}


def dflash_train(*arguments, timeout):
    command = [sys.executable, "-m", "dflash_train", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=timeout).stdout


def measure(row, args):
    run = args.output / row
    settings = [setting for name in row.split("+") for setting in CHANGES.get(name, [name])]
    flags = [f"--set={setting}" for setting in settings]
    resume = ["--resume"] if (run / "run.json").exists() else []
    dflash_train("train", "--recipe", 1, *args.train, *flags, *resume, "--output", run, timeout=args.timeout)
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    cells = [
        f"{sum(step['seconds'] for step in steps):.0f}",
        f"{statistics.median(step['tokens_per_second'] for step in steps):,.0f}",
        f"{steps[-1]['held_out_loss']:.3f}",
        f"{acceptance_length(run):.2f}",
    ]
    for prompts in args.prompts:
        flags = ["--run", run, "--data", prompts, "--max-prompts", args.max_prompts, "--json"]
        cells.append(
            f"{json.loads(dflash_train('eval', *flags, timeout=args.timeout))['acceptance_length']:.2f}"
        )
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="gets a run's folder for each row")
    parser.add_argument("--prompts", type=Path, nargs="*", default=[], help="each file gives a column")
    parser.add_argument("--max-prompts", type=int, default=48)
    parser.add_argument("--rows", nargs="+", default=list(CHANGES), help=", ".join(CHANGES))
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for each command")
    parser.add_argument("train", nargs="+")
    args = parser.parse_args()
    if unknown := {name for row in args.rows for name in row.split("+") if "=" not in name} - set(CHANGES):
        parser.error(f"unknown changes: {', '.join(sorted(unknown))}")

    columns = ["Recipe", "Seconds", "Median tokens/s", "Held-out loss", "Held-out acceptance"]
    columns += [f"Acceptance on {prompts.name}" for prompts in args.prompts]
    print("|", " | ".join(columns), "|\n|" + "---|" * len(columns), flush=True)
    for row in args.rows:
        print("|", " | ".join([row, *measure(row, args)]), "|", flush=True)


if __name__ == "__main__":
    main()
