"""What the size of a data set costs: time to prepare it, time to the first step, and resident memory.

    python benchmarks/data/scale.py

The conversations are one short question and answer each, in SmolLM2's template and tokens. The target is a
tiny random one, which leaves the data the largest share of time and memory. Exits 1 if a limit is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from dflash_train.data.cache import prepare

MAX_LENGTH = 64
TIMEOUT = 900


def write_conversations(path, count):
    with path.open("w") as file:
        for number in range(count):
            messages = [
                {"role": "user", "content": f"What comes after {number}?"},
                {"role": "assistant", "content": f"It is {number + 1}."},
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def train(work, data, output):
    """Seconds from starting the process to its first logged step, and its peak resident megabytes."""
    command = [sys.executable, "-m", "dflash_train", "train", "--preset", "tiny", "--max-steps", "20"]
    command += ["--target", work / "target", "--data", data, "--output", output]
    for setting in (f"data.cache_dir={work / 'cache'}", f"data.max_length={MAX_LENGTH}"):
        command += ["--set", setting]
    metrics, first_step, peak = output / "metrics.jsonl", None, 0
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if time.monotonic() - start > TIMEOUT:
                process.kill()
            if first_step is None and metrics.exists() and metrics.stat().st_size:
                first_step = time.monotonic() - start
            # Not getrusage: a child's figure there starts from what its parent held.
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                if line.startswith("VmHWM"):
                    peak = int(line.split()[1]) * 1024 / 1e6
            time.sleep(0.1)
    if process.returncode or first_step is None:
        sys.exit(f"training on {data} failed")
    return first_step, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--conversations", type=int, default=1_100_000)
    large = parser.parse_args().conversations
    small, medium = 1000, large // 10

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 6, "num_attention_heads": 2}
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        tokenizer.save_pretrained(work / "target")
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(work / "target")
        tokenizer = AutoTokenizer.from_pretrained(work / "target")

        print(f"{os.cpu_count()} cores")
        wall, cpu = {}, {}
        for count in (small, medium, large):
            data = work / f"{count}.jsonl"
            write_conversations(data, count)
            wall[count], cpu[count] = -time.monotonic(), -time.process_time()
            dataset = prepare(
                data, tokenizer, max_length=MAX_LENGTH, vocab_size=len(tokenizer), cache_dir=work / "cache"
            )
            wall[count] += time.monotonic()
            cpu[count] += time.process_time()
            print(
                f"prepare {len(dataset):,} conversations, {dataset.report.tokens:,} tokens: "
                f"{wall[count]:.1f} s, {cpu[count]:.1f} s of CPU",
                flush=True,
            )

        train(work, work / f"{small}.jsonl", work / "warm-up")  # Fills the compiler's cache for both.
        first_step, memory = {}, {}
        for count in (small, large):
            first_step[count], memory[count] = train(work, work / f"{count}.jsonl", work / f"run-{count}")
            print(f"train on {count:,}: step 1 at {first_step[count]:.1f} s, peak {memory[count]:.0f} MB")

    checks = [
        ("CPU time to prepare ten times the data, as a ratio", cpu[large] / cpu[medium], 12),
        ("seconds to the end of the first step, once cached", first_step[large], 30),
        (f"resident MB beyond a run on {small:,}", memory[large] - memory[small], 500),
    ]
    for name, value, limit in checks:
        print(f"{name}: {value:.1f} (limit {limit}{'' if value <= limit else ', MISSED'})")
    return int(any(value > limit for _, value, limit in checks))


if __name__ == "__main__":
    sys.exit(main())
