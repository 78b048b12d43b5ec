"""The trainer's GPU benchmarks. docs/dflash/performance.md says how to install the peers.

    python benchmarks/trainer/run.py [batch-8b] [step-8b] [step-27b] [threads] [roles]

Each measurement has a process of its own. They all compile at once, and then take the card in turn, so
name only as many groups as it can hold. batch-8b alone needs an H200.
"""

import argparse
import json
import math
import os
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

GROUPS = {
    # speculators comes first because it alone holds its memory while it waits.
    "batch-8b": ["peers speculators 8b", "peers speculators 8b matched", "step 8b batch"],
    "step-8b": ["peers specforge 8b", "step 8b", "step 8b fp8", "step 8b flex", "step 8b graphs"],
    "step-27b": ["peers specforge 27b", "step 27b"],
    "roles": ["roles 27b"],
    "threads": ["threads 8b {steps}"],
}


class Worker:
    def __init__(self, name, folder=Path(__file__).parent):
        self.name = name
        script, *arguments = name.split()
        self._process = subprocess.Popen(
            [sys.executable, "-u", folder / f"{script}.py", *arguments],
            env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", **os.environ},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._messages = queue.SimpleQueue()
        self._started = time.monotonic()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        for line in self._process.stdout:
            print(f"[{self.name} {time.monotonic() - self._started:.0f}s] {line}", end="", file=sys.stderr)
            if line.startswith("@"):
                self._messages.put(line)
        self._messages.put(None)

    def receive(self, deadline):
        """The worker's next message, or None if it failed or took too long."""
        try:
            return self._messages.get(timeout=max(0.01, deadline - time.monotonic()))
        except queue.Empty:
            self.stop()
            return None

    def take_turn(self, timeout):
        print(file=self._process.stdin, flush=True)
        message = self.receive(time.monotonic() + timeout)
        self.stop()
        return message and json.loads(message.removeprefix("@result"))

    def stop(self):
        self._process.kill()
        self._process.wait(60)


def measure(workers, timeout):
    try:
        deadline = time.monotonic() + timeout
        ready = [worker for worker in workers if worker.receive(deadline)]
        return {worker.name: result for worker in ready if (result := worker.take_turn(timeout))}
    finally:
        for worker in workers:
            worker.stop()


def report_step(size, ours, results, variant):
    print(f"\nOne drafter step, {size} sizes{variant}: 3072 tokens, 512 anchors, median of 15")
    print(f"  dflash-train            {ours['ms']:6.1f} ms  {ours['peak_gib']:5.1f} GiB")
    print(f"  without the update      {ours['row_ms']:6.1f} ms")
    if "products_ms" in ours:
        print(f"  its products alone      {ours['products_ms']:6.1f} ms")
    if theirs := results.get(f"peers specforge {size}"):
        speed, memory = theirs["ms"] / ours["ms"], ours["peak_gib"] / (theirs["peak_gib"] or math.nan)
        print(
            f"  specforge {theirs['version']:13} {theirs['ms']:6.1f} ms  {theirs['peak_gib']:5.1f} GiB"
            f"   ours is {speed:.2f}x as fast, in {memory:.2f} of its memory"
        )
    print(
        f"  against plain fp32: loss off by {ours['loss_error']:.1e}, worst gradient by "
        f"{ours['gradient_error']:.1e} (relative): {'agrees' if ours['agrees'] else 'DOES NOT AGREE'}"
    )


def report_batch(size, ours, results):
    print(f"\nThe drafter's work on {ours['samples']} samples ({ours['tokens']:,} tokens), {size} sizes")

    def line(name, result):
        least, most = result["ms_range"]
        print(
            f"  {name:32} {result['ms']:6,.0f} ms ({least:,.0f} to {most:,.0f})  "
            f"{result['peak_gib']:5.1f} GiB  {result['rows']} rows, {result['slots']:,} slots, "
            f"{result['updates']} update(s), {result['compiles']} compiles while timed"
        )

    line(f"dflash-train, recipe {ours['recipe']}", ours)
    print(f"    its update takes {ours['update_ms']:,.0f} ms")
    for name, variant in (("its defaults", ""), ("matched", " matched")):
        if theirs := results.get(f"peers speculators {size}{variant}"):
            line(f"speculators {theirs['version']}, {name}", theirs)
            speed = (theirs["ms"] - theirs["masks_ms"]) / ours["ms"]
            print(
                f"    without its {theirs['masks_ms']:,.0f} ms of uncompiled masks, ours is {speed:.2f}x "
                f"as fast for a sample, and {speed * ours['slots'] / theirs['slots']:.2f}x for a slot"
            )


def host_times(result):
    return ", ".join(f"{role} {ms:.1f} ms" for role, ms in result["host_ms_a_step"].items())


def report_threads(result):
    (first, last), (before, after) = result["steps"], result["reserved_gib"]
    speed, allowed = result["tokens_per_second"], result["allowed_tokens_per_second"]
    print(
        f"\n5+3 threads on one GPU, {result['batch']} samples a step, steps {first} to {last}\n"
        f"  {speed:,.0f} tokens/s: {speed / allowed:.3f} of the {allowed:,.0f} that the roles allow alone\n"
        f"  reserved memory {before:.2f} -> {after:.2f} GiB; {result['recompiles']} compiles after step 1\n"
        f"  real: {result['real_target_tokens']:.1%} of target tokens, "
        f"{result['real_drafter_tokens']:.1%} of drafter tokens, "
        f"{result['real_anchors']:.1%} of anchor slots\n"
        f"  loss {result['loss'][0]:.2f} -> {result['loss'][1]:.2f}, {result['skipped']} steps skipped\n"
        f"  threads' CPU time a step: {host_times(result)}"
    )


def report_roles(result):
    print(
        f"\nEach role alone, one step of {result['samples']} samples ({result['tokens']:,} tokens, "
        f"{result['anchors']:,} anchors), {'with' if result['linear_attention_kernels'] else 'WITHOUT'} fla\n"
        f"  target {result['target_tokens_per_second']:,.0f} tokens/s, "
        f"drafter {result['drafter_tokens_per_second']:,.0f} tokens/s\n"
        f"  host time a step: {host_times(result)}\n"
        f"PROJECTION for eight such GPUs, linked at {result['link_gb_per_second']:.0f} GB/s\n"
        f"  a step moves states for {result['transfer_ms_a_step']:.0f} ms"
    )
    best = max(result["projection"], key=lambda split: split["tokens_per_second"])
    for split in result["projection"]:
        print(
            f"  {split['targets']}+{split['drafters']}  {split['tokens_per_second']:7,.0f} tokens/s  "
            f"update and exchange {split['update_ms']:3.0f} ms  "
            f"GIL load at most {split['gil_load']:.0%}{'  (best)' if split is best else ''}"
        )


def report(names, results):
    print(*{f"{result['device']}, torch {result['torch']}" for result in results.values()})
    for name in names:
        script, size, *variant = name.split()
        if name not in results:
            print(f"\nFAILED: {name}")
        elif variant == ["batch"]:
            report_batch(size, results[name], results)
        elif script == "step":
            report_step(size, results[name], results, "".join(f", {word}" for word in variant))
        elif script in ("threads", "roles"):
            {"threads": report_threads, "roles": report_roles}[script](results[name])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--steps", type=int, default=300, help="of the threads benchmark")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for compiling, and for each turn")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to try the scripts without a GPU")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"unknown groups: {', '.join(unknown)}")
    names = [
        name.format(steps=args.steps) for group in GROUPS if group in args.groups for name in GROUPS[group]
    ]
    if args.toy:
        names = list(dict.fromkeys(name.replace("8b", "toy").replace("27b", "toy") for name in names))
    results = measure([Worker(name) for name in names], args.timeout)
    report(names, results)
    return int(
        len(results) < len(names) or not all(result.get("agrees", True) for result in results.values())
    )


if __name__ == "__main__":
    sys.exit(main())
