"""CPU time and peak memory of preparing data, beside those of another checkout.

    python benchmarks/data/preparing.py --baseline OTHER/examples

The conversations are those of scale.py. The two sides run at the same time, so that they meet the same load
on the machine. Exits 1 if either ratio is above 1.25.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from scale import MAX_LENGTH, write_conversations
from transformers import AutoTokenizer

from dflash_train.data import prepare

LIMIT, TIMEOUT = 1.25, 3600


def measure(data, target):
    tokenizer = AutoTokenizer.from_pretrained(target)
    with tempfile.TemporaryDirectory() as cache:
        start = time.process_time()
        dataset = prepare(data, tokenizer, max_length=MAX_LENGTH, vocab_size=len(tokenizer), cache_dir=cache)
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({"seconds": seconds, "MB": peak * 1024 / 1e6, "samples": dataset.fingerprint}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baseline", required=True, help="the other checkout's examples/")
    parser.add_argument("--conversations", type=int, default=1_100_000)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure, args.target)

    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        write_conversations(data := Path(work, "data.jsonl"), args.conversations)
        sides = []
        for source in (Path(__file__).resolve().parents[2] / "examples", args.baseline):
            command = [sys.executable, __file__, *sys.argv[1:], "--measure", data]
            sides.append(
                subprocess.Popen(
                    command, env=os.environ | {"PYTHONPATH": str(source)}, stdout=subprocess.PIPE
                )
            )
            stack.callback(sides[-1].kill)
        ours, theirs = (json.loads(side.communicate(timeout=TIMEOUT)[0]) for side in sides)
    print("the samples", "are the same" if ours["samples"] == theirs["samples"] else "differ")
    for key in ("seconds", "MB"):
        print(f"{key}: {ours[key]:.1f} against {theirs[key]:.1f}, {ours[key] / theirs[key]:.2f} times")
    return int(any(ours[key] > LIMIT * theirs[key] for key in ("seconds", "MB")))


if __name__ == "__main__":
    sys.exit(main())
