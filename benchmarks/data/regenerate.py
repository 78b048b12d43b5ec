"""The speed of `regenerate` beside that of another checkout at its best batch size, in one run.

    python benchmarks/data/regenerate.py prompts.jsonl --target T --baseline OTHER/examples

This checkout answers every prompt, with its defaults. The other answers one full batch at each size, twice,
since cuDNN's attention plans for each new length. Loading is timed apart from generating, and both sides'
tokens are counted from their text.
Exits 1 if generating is less than three times as fast.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

OURS = Path(__file__).resolve().parents[2] / "examples"
LEAST_RATIO = 3


def measure(args, work):
    """In a process that imports one checkout: a line of JSON for each batch size."""
    from transformers import AutoTokenizer

    from dflash_train import cli
    from dflash_train.regenerate.regeneration import Regeneration

    run, spent = Regeneration.run, {}

    def timed(*arguments, **options):
        start = time.perf_counter()
        yield from run(*arguments, **options)
        spent["generating"] = time.perf_counter() - start

    Regeneration.run = timed
    tokenizer, prompts = AutoTokenizer.from_pretrained(args.target), args.prompts.read_bytes().splitlines()
    # The first job is not reported. It loads the kernels that the baseline would otherwise load on the clock.
    jobs = [(8, 4), *[(size, args.max_new_tokens) for size in args.sizes for _ in range(2)]]
    for size, limit in [(None, args.max_new_tokens)] if args.side == "ours" else jobs:
        source, output = work / "prompts.jsonl", work / f"{size}-{limit}.jsonl"
        output.unlink(missing_ok=True)
        source.write_bytes(b"\n".join(islice(cycle(prompts), size or len(prompts))))
        command = [
            "regenerate",
            source,
            "--target",
            args.target,
            "--output",
            output,
            "--max-new-tokens",
            limit,
        ]
        start = time.perf_counter()
        if (
            cli.main(list(map(str, command + ["--batch-size", size] * bool(size))))
            or limit != args.max_new_tokens
        ):
            continue
        spent["command"] = time.perf_counter() - start
        texts = [json.loads(line)["messages"][-1]["content"] for line in output.read_bytes().splitlines()]
        tokens = sum(map(len, tokenizer(texts, add_special_tokens=False)["input_ids"]))
        print(json.dumps({"size": size, "tokens": tokens, "texts": texts[:256], **spent}), flush=True)


def results(side, source, timeout):
    """What a side finishes within `timeout`."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(source), os.environ.get("PYTHONPATH", "")])
    }
    command = [sys.executable, __file__, *sys.argv[1:], "--side", side]
    try:
        output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=timeout).stdout
    except subprocess.TimeoutExpired as expired:
        print(f"{side}: stopped after {timeout:g} s")
        output = expired.stdout or b""
    found = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
    for result in found:
        result["rate"] = result["tokens"] / result["generating"]
        print(
            f"{side}, batch {result['size'] or 'default'}: {result['tokens']:,} tokens, "
            f"{result['rate']:,.0f}/s; "
            f"{result['tokens'] / result['command']:,.0f}/s with the set-up ({result['command']:.1f} s)",
            flush=True,
        )
    return found or sys.exit(f"{side}: nothing was measured")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", type=Path, help="JSON Lines")
    parser.add_argument("--target", required=True)
    parser.add_argument("--baseline", required=True, type=Path, help="the other checkout's examples/")
    parser.add_argument("--sizes", nargs="+", type=int, default=[2048, 1024, 4096, 512])
    parser.add_argument("--max-new-tokens", type=int, default=224)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each side")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        with tempfile.TemporaryDirectory() as work:
            return measure(args, Path(work))

    (ours,) = results("ours", OURS, args.timeout)
    best = max(results("baseline", args.baseline, args.timeout), key=lambda result: result["rate"])
    pairs = list(zip(ours["texts"], best["texts"], strict=False))
    print(
        f"of {len(pairs)} answers, {sum(a == b for a, b in pairs)} are the same, "
        f"and {sum(a[:40] == b[:40] for a, b in pairs)} begin with the same 40 characters"
    )
    ratio = ours["rate"] / best["rate"]
    verdict = ", MISSED" * (ratio < LEAST_RATIO)
    print(f"ratio to batch {best['size']}: {ratio:.2f} (at least {LEAST_RATIO}{verdict})")
    return int(ratio < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
