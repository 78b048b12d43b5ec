"""The compiled 5+3 trainer, each time in a fresh process: the library's integration test."""

import json
import signal
from pathlib import Path

import pytest
import torch

from tests.trainer.runs import EVERY_UPGRADE, ONE_AND_ONE, assert_same_run, finished, losses, tiny, train

FLEX_ON_CPU = Path(__file__).with_name("flex_on_cpu.py")
COUNT_REPLAYS = Path(__file__).with_name("count_replays.py")
REHEARSE_ANYWHERE = Path(__file__).with_name("rehearse_anywhere.py")
STEPS = 8
# Samples differ in their number of anchors as well as in length.
RAGGED = ["--set", "train.anchors=64", "--set", "runtime.row_anchors=96"]
# The context, the layer, the final norm, a chunk of the loss, and the update (the smallest tensors apart).
GRAPHS = 6
# Besides: the selector, the teacher's chunk, and the target's attention.
UPGRADED_GRAPHS = GRAPHS + 3


def printed(output, key):
    return json.loads(next(line for line in output.splitlines() if line.startswith(f'{{"{key}"')))


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """One thread a role, uncompiled, with the dense mask."""
    output = tmp_path_factory.mktemp("oracle")
    assert train(output, *ONE_AND_ONE, *RAGGED, steps=STEPS) == 0
    return output


def test_the_flex_path_compiles_each_part_once_and_gives_the_oracles_losses(oracle, tmp_path):
    status, output = finished(FLEX_ON_CPU, *tiny(tmp_path, *RAGGED, steps=STEPS))
    assert status == 0, output
    assert_same_run(tmp_path, oracle)
    used = printed(output, "mask_shapes")
    assert used["mask_shapes"] >= 3
    assert used["graphs"] == GRAPHS


def test_every_upgrade_compiles_once_on_the_flex_path_and_gives_its_uncompiled_losses(tmp_path):
    assert train(tmp_path / "oracle", *ONE_AND_ONE, *RAGGED, *EVERY_UPGRADE, steps=STEPS) == 0
    status, output = finished(FLEX_ON_CPU, *tiny(tmp_path / "run", *RAGGED, *EVERY_UPGRADE, steps=STEPS))
    assert status == 0, output
    assert_same_run(tmp_path / "run", tmp_path / "oracle")
    assert printed(output, "mask_shapes")["graphs"] == UPGRADED_GRAPHS


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_every_upgrade_gives_its_cpu_losses_on_a_gpu(mode, tmp_path):
    assert train(tmp_path / "oracle", *ONE_AND_ONE, *RAGGED, *EVERY_UPGRADE, steps=STEPS) == 0
    devices = ["--target-devices", "cuda,cuda,cuda,cuda,cuda", "--drafter-devices", "cuda,cuda,cuda"]
    flags = [*RAGGED, *EVERY_UPGRADE, *devices, "--compile-mode", mode, "--set", "runtime.dtype=float32"]
    status, output = finished("-m", "dflash_train", *tiny(tmp_path / "run", *flags, steps=STEPS))
    assert status == 0, output
    assert_same_run(tmp_path / "run", tmp_path / "oracle", tolerance=1e-3)


@pytest.mark.skipif(not torch.__version__.startswith("2.11"), reason="shows the races of torch 2.11")
def test_the_flex_path_fails_without_install(tmp_path):
    for attempt in range(3):  # Nothing here forces the threads to collide, though they nearly always do.
        flags = tiny(tmp_path / str(attempt), *RAGGED, "--no-threadsafe", steps=STEPS)
        status, output = finished(FLEX_ON_CPU, *flags)
        if status != 0:
            break
    # Once a thread has died of the FX error, another's compile may crash before that error is shown.
    assert status == -signal.SIGSEGV or "using FX to symbolically trace a dynamo-optimized function" in output


def test_inductor_gives_the_oracles_losses_with_what_the_helpers_compiled(oracle, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    flags = tiny(tmp_path / "run", *RAGGED, "--set", "runtime.cpu_backend=inductor", steps=STEPS)
    status, output = finished(REHEARSE_ANYWHERE, *flags)
    assert status == 0 and "compiled ahead" not in output, output
    assert_same_run(tmp_path / "run", oracle)
    # Only a layer has tensors as small as those for which the update is compiled apart.
    assert printed(output, "hit") == {"hit": GRAPHS - 1, "miss": 1}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("targets", "drafters", "mode"),
    [
        ("cuda", "cuda", "default"),
        ("cpu", "cuda", "default"),
        ("cuda", "cpu", "default"),
        ("cuda", "cuda", "reduce-overhead"),
    ],
)
def test_gpu_threads_give_the_oracles_losses(targets, drafters, mode, oracle, tmp_path):
    devices = ["--target-devices", ",".join([targets] * 5), "--drafter-devices", ",".join([drafters] * 3)]
    flags = [*RAGGED, *devices, "--compile-mode", mode, "--set", "runtime.dtype=float32"]
    status, output = finished("-m", "dflash_train", *tiny(tmp_path, *flags, steps=STEPS))
    assert status == 0, output
    assert_same_run(tmp_path, oracle, tolerance=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_five_and_three_threads_train_in_bfloat16_for_100_steps(mode, tmp_path):
    devices = ["--target-devices", "cuda,cuda,cuda,cuda,cuda", "--drafter-devices", "cuda,cuda,cuda"]
    status, output = finished(
        COUNT_REPLAYS, *tiny(tmp_path, *RAGGED, *devices, "--compile-mode", mode, steps=100)
    )
    assert status == 0, output
    assert len(losses(tmp_path)) == 100
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] - 1
    replays = printed(output, "replays")["replays"]
    by_drafters = [replays.get(f"drafter-{index}", 0) for index in range(3)]
    # A row a step, less the first of each shape. Under reduce-overhead: four parts, forward and backward.
    assert min(by_drafters) > (7 * 100 if mode == "reduce-overhead" else 60), replays
    assert replays.get("MainThread", 0) >= (99 if mode == "default" else 0), replays  # the updates
