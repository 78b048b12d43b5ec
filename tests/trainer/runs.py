"""Ways to run the real trainer from a test, and to read what it wrote."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from dflash_train import cli, config
from dflash_train.config import RunConfig

TIMEOUT = 600
ON_CPU = ["--target-devices", "cpu,cpu,cpu,cpu,cpu", "--drafter-devices", "cpu,cpu,cpu"]
ONE_AND_ONE = ["--target-devices", "cpu", "--drafter-devices", "cpu"]
NO_EXTRAS = [
    "--set",
    "output.tensorboard=false",
    "--set",
    "output.plot=false",
    "--set",
    "runtime.timeout=500",
]
# Uncompiled, the threads share nothing that needs the library, and the test's own process stays unpatched.
EAGER = ["--compile-mode", "none", "--no-threadsafe"]
DFLASH2 = ["--set", "drafter.architecture=dflash2", "--set", "drafter.selector_rank=16"]
EVERY_UPGRADE = [
    *DFLASH2,
    *("--set", "train.slot_weights=dpace", "--set", "train.optimiser=muon"),
    *("--set", "train.distillation=0.5", "--set", "runtime.target_packing=true"),
]


def on_target(family, **fields):
    """Flags for a random target of that family."""
    sizes = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 6, "num_attention_heads": 4}
    table = ", ".join(f"{key}={json.dumps(value)}" for key, value in (sizes | fields).items())
    return ["--set", f'target.random={{model_type="{family}", {table}}}']


def tiny(output, *flags, steps=6):
    arguments = [
        "train",
        "--preset",
        "tiny",
        "--output",
        output,
        "--max-steps",
        steps,
        *ON_CPU,
        *NO_EXTRAS,
        *flags,
    ]
    return [str(argument) for argument in arguments]


def train(output, *flags, steps=6):
    """Run the command line in this process, and return its exit status."""
    return cli.main(tiny(output, *EAGER, *flags, steps=steps))


def tiny_config(*assignments):
    settings = config.read_preset("tiny")
    for assignment in ("runtime.compile_mode=none", *assignments):
        settings = config.merge(settings, config.parse_assignment(assignment))
    return RunConfig.from_settings(settings)


@contextmanager
def started(*arguments):
    """Python with these arguments, in a process that does not outlive the block."""
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(*arguments):
    """The exit status and output of Python with these arguments."""
    with started(*arguments) as process:
        output, _ = process.communicate(timeout=TIMEOUT)
    return process.returncode, output


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def on_call(monkeypatch, owner, name, number, action):
    """Run `action` with the call's arguments after the `number`th call of a function, or after all."""
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapper(*arguments, **options):
        result = original(*arguments, **options)
        if number in (None, next(calls)):
            action(*arguments)
        return result

    monkeypatch.setattr(owner, name, wrapper)


def torchrun(processes):
    """Python's arguments for that many processes on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def checkpoints(output):
    return sorted(int(path.name.removeprefix("step-")) for path in (output / "checkpoints").glob("step-*"))


def records(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def losses(output):
    return [record["loss"] for record in records(output)]


def assert_same_run(output, expected, tolerance=1e-4):
    ours, theirs = records(output), records(expected)
    assert [record["step"] for record in ours] == list(range(1, len(theirs) + 1))
    for key in ("loss", "grad_norm"):
        assert [record[key] for record in ours] == pytest.approx(
            [record[key] for record in theirs], abs=tolerance, rel=0
        )
    assert ours[-1]["held_out_loss"] == pytest.approx(theirs[-1]["held_out_loss"], abs=tolerance, rel=0)
