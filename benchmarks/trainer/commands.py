"""What each command takes from the shell, cold and warm, on a small input and a large one.

    python benchmarks/trainer/commands.py chats.jsonl

Cold is with an empty token cache and empty compiler caches. Each time is also given as a ratio to a process
that only imports torch and a transformers model.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TIMEOUT = 1800
CACHES = ("DFLASH_TRAIN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# Records, prompts to answer or to score, and steps.
SIZES = {"small": (16, 1, 2), "large": (None, 16, 10)}


def seconds(*arguments, caches):
    environment = os.environ | {name: str(caches / name) for name in CACHES}
    start = time.monotonic()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT)
    if done.returncode:
        sys.exit(done.stderr)
    return time.monotonic() - start


def commands(args, data, output, prompts, steps):
    target, run, tokens = ("--target", args.target), output / "run", ("--max-new-tokens", 32)
    training = "--preset", args.preset, "--max-steps", steps
    return {
        "check-data": (data, *target),
        "regenerate": (data, *target, *tokens, "--limit", prompts, "--output", output / "answers.jsonl"),
        "train": ("--data", data, *target, *training, "--output", run),
        "eval": ("--run", run, "--data", data, *tokens, "--max-prompts", prompts),
        "export": ("--run", run, "--output", output / "drafter"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="conversations, one on each line")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--preset", default="smollm2")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        floor = min(seconds("-c", "from transformers import LlamaModel", caches=work) for _ in range(3))
        print(f"The imports take {floor:.1f} s.\n\n| Command | Input | Cold | Warm |\n|---|---|---|---|")
        for size, (records, *amounts) in SIZES.items():
            data = work / f"{size}.jsonl"
            with args.data.open("rb") as lines:
                data.write_bytes(b"".join(itertools.islice(lines, records)))
            cold, warm = (commands(args, data, work / size / state, *amounts) for state in ("cold", "warm"))
            for name in cold:
                shutil.rmtree(work / "caches", ignore_errors=True)
                times = [
                    seconds("-m", "dflash_train", name, *each[name], caches=work / "caches")
                    for each in (cold, warm)
                ]
                cells = " | ".join(f"{each:.1f} s, {each / floor:.1f}x" for each in times)
                print(f"| `{name}` | {size} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
