"""`dflash-train plan`'s estimates for a run on one GPU, beside what the run's metrics.jsonl holds.

    python benchmarks/trainer/plan_check.py RUN [--skip 20]

It needs no GPU, but the run's target and data must still be where they were.
"""

import argparse
import math
from pathlib import Path

from dflash_train.commands.plan import estimate
from dflash_train.output.folder import RunFolder
from dflash_train.output.metrics import read_records

GIB = 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--skip", type=int, help="first steps to leave out of the speed (default: half)")
    args = parser.parse_args()
    folder = RunFolder(args.run)
    records = list(read_records(folder))
    # The last step is short, since the targets then have no further step to work on.
    if not (timed := records[len(records) // 2 if args.skip is None else args.skip : -1]):
        parser.error(f"{folder.metrics} has too few steps")
    plan = estimate(folder.read_config(), gpus=1, memory=math.inf)
    tokens, anchors, seconds = (sum(step[key] for step in timed) for key in ("tokens", "anchors", "seconds"))
    print(
        f"Steps {timed[0]['step']} to {timed[-1]['step']}: {tokens / len(timed):,.0f} tokens, "
        f"{anchors / len(timed):,.0f} anchors and {seconds / len(timed):.4f} s a step.\n"
        f"Planned with --target-devices {plan['target_devices']} --drafter-devices {plan['drafter_devices']}"
    )
    reserved = max(record.get("reserved_bytes", math.nan) for record in records) / GIB
    for name, estimated, measured in (
        ("peak reserved GiB", plan["drafter_gpu_gib"], reserved),
        ("tokens/s", plan["tokens_per_second"], tokens / seconds),
    ):
        print(
            f"{name:18} plan {estimated:10,.1f}  measured {measured:10,.1f}  {estimated / measured - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
