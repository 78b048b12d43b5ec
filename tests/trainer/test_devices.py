"""Several devices: their own copies, the run's check on them, and how work is shared among them."""

import os
import re
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from dflash_train import config
from dflash_train.config import RunConfig, RuntimeConfig
from dflash_train.corpus import Corpus, Subset, load_corpus
from dflash_train.data.toy import synthetic
from dflash_train.devices import Mark, Placement, links, place
from dflash_train.devices.processes import World
from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import initial_weights
from dflash_train.drafter.replica import Replica
from dflash_train.optimiser import ShardedAdamW
from dflash_train.target import tapping
from dflash_train.target.loading import load_text_config
from dflash_train.target.tapping import TappedTarget
from dflash_train.training.balance import Work, advise, seconds_per_token
from dflash_train.training.schedule import Schedule
from dflash_train.training.steps import Trainer
from dflash_train.training.usage import Span
from tests.trainer.runs import (
    EAGER,
    ONE_AND_ONE,
    assert_same_run,
    checkpoints,
    finished,
    on_call,
    records,
    tiny,
    tiny_config,
    torchrun,
    train,
)

TARGETS, DRAFTERS = "cpu:0,cpu:1,cpu:2,cpu:3,cpu:4", "cpu:5,cpu:6,cpu:7"
EIGHT = ["--target-devices", TARGETS, "--drafter-devices", DRAFTERS]
STEPS = 12
HERE = Path(__file__).parent


def placement(targets, drafters):
    return Placement(*([torch.device(name) for name in names.split(",")] for names in (targets, drafters)))


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    output = tmp_path_factory.mktemp("one")
    assert train(output, *ONE_AND_ONE, steps=STEPS) == 0
    return output


def test_eight_devices_give_the_losses_of_one(one_device, tmp_path, capsys):
    assert train(tmp_path, *EIGHT, steps=STEPS) == 0
    assert_same_run(tmp_path, one_device)
    told = capsys.readouterr().err
    assert "cpu:4: 1 target\n  cpu:5: 1 drafter, 1/3 of each step" in told
    assert re.findall(r"Setting up the target.* on (.*)\.", told) == TARGETS.split(",")
    assert told.count("are waiting for") == 1


def test_eight_devices_give_the_losses_of_one_when_compiled(one_device, tmp_path):
    status, output = finished("-m", "dflash_train", *tiny(tmp_path, *EIGHT, steps=STEPS))
    assert status == 0, output
    assert_same_run(tmp_path, one_device)


def test_in_bfloat16_each_device_has_its_own_copies_and_they_equal_the_masters_after_every_step():
    run = tiny_config("runtime.dtype=bfloat16", "train.max_steps=8")
    shape = DrafterConfig.for_target(run.drafter, load_text_config(run.target), None)
    first = initial_weights(shape, 0)
    trainer = Trainer(run, shape, first, load_corpus(run, None, 128), placement(TARGETS, DRAFTERS), World())
    for tensors in (
        [target._embedding for target in trainer.targets],
        [replica._head for replica in trainer.replicas],
        [replica.drafter.fc for replica in trainer.replicas],
    ):
        assert len({tensor.data_ptr() for tensor in tensors}) == len(tensors)
    steps = 0
    for _ in trainer.steps():
        masters, steps = trainer.optimiser.state("weights"), steps + 1
        cast = {name: master.bfloat16() for name, master in masters.items()}
        for replica in trainer.replicas:
            torch.testing.assert_close(dict(replica.drafter.named_parameters()), cast, atol=0, rtol=0)
    assert steps == 8
    assert not any(torch.equal(masters[name], first[name]) for name in first)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("dropped_from", "seen_after", "kept"), [(1, 1, []), (5, 6, [3])])
def test_a_dropped_copy_stops_the_run(dropped_from, seen_after, kept, dtype, tmp_path, monkeypatch, capsys):
    broadcast, stale = ShardedAdamW._broadcast, []

    def dropping(optimiser, owner, names):
        device, name = next(device for device in optimiser.weights if device != owner), "layers.1.o_proj"
        before = optimiser.weights[device][name].clone()
        broadcast(optimiser, owner, names)
        if name in names and optimiser.updates >= dropped_from:
            optimiser.weights[device][name].copy_(before)
            stale.append(device)

    monkeypatch.setattr(ShardedAdamW, "_broadcast", dropping)
    flags = [*EIGHT, "--checkpoint-every", 3, "--keep-checkpoints", 1, "--set", f"runtime.dtype={dtype}"]
    assert train(tmp_path, *flags, steps=STEPS) == 1
    assert f"after step {seen_after}, the copy of layers.1.o_proj on {stale[0]}" in capsys.readouterr().err
    assert checkpoints(tmp_path) == kept
    assert not (tmp_path / "drafter").exists()


@pytest.mark.parametrize(
    ("module", "number", "link"), [(tapping, 5, "cpu:1 to cpu:6"), (links, 2, "cpu:5 to cpu:7")]
)
def test_a_broken_link_stops_the_run_before_step_one(module, number, link, tmp_path, monkeypatch, capsys):
    on_call(monkeypatch, module, "transfer", number, lambda source, destination: destination[-1].zero_())
    assert train(tmp_path, *EIGHT) == 1
    assert f"a copy from {link} got 1 of" in capsys.readouterr().err
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_process_that_drifts_stops_the_run(tmp_path):
    flags = tiny(tmp_path, *EAGER, *ONE_AND_ONE, "--checkpoint-every", 2)
    status, output = finished(*torchrun(2), HERE / "drift_in_one_process.py", *flags)
    assert status != 0
    assert "after step 4, the master of norm in process 1 differs from that in process 0" in output
    assert checkpoints(tmp_path) == [2]


LAYOUTS = {
    1: ([0, 0, 0, 0, 0], [0, 0, 0]),
    2: ([0, 0, 0, 0, 0], [1, 1, 1]),
    3: ([0, 1, 0, 1, 0], [2, 2, 2]),
    4: ([0, 1, 0, 1, 0], [2, 3, 2]),
    5: ([0, 1, 2, 0, 1], [3, 4, 3]),
    6: ([0, 1, 2, 3, 0], [4, 5, 4]),
    7: ([0, 1, 2, 3, 0], [4, 5, 6]),
    8: ([0, 1, 2, 3, 4], [5, 6, 7]),
}
# The 8B preset's many rows of one or two samples, and a small target's three rows of a dozen.
RECIPES = {
    "long": {"data": {"max_length": 3072}},
    "short": {
        "data": {"max_length": 512},
        "train": {"anchors": 128},
        "runtime": {"row_tokens": 4096, "row_anchors": 1408},
    },
}


def ragged_schedule(recipe):
    settings = config.merge(config.read_preset("qwen3-8b"), {"data": {"builtin": "synthetic"}})
    run = RunConfig.from_settings(config.merge(settings, RECIPES[recipe]))
    dataset = synthetic(128, 160, min_length=60, max_length=run.data.max_length)
    return Schedule(run, Corpus(Subset(dataset), Subset(dataset, np.arange(0)), ""))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("gpus", LAYOUTS)
def test_the_default_layout_gives_each_drafter_gpu_an_even_share_of_every_step(gpus, recipe):
    layout, schedule = place(RuntimeConfig(), gpus), ragged_schedule(recipe)
    assert (
        tuple([device.index for device in role] for role in (layout.targets, layout.drafters))
        == LAYOUTS[gpus]
    )
    busiest = []
    for job in schedule.jobs():
        anchors = Counter()
        for thread, row in schedule.assign(job, layout.drafters):
            anchors[layout.drafters[thread]] += row.anchors
        assert anchors.total() == sum(row.anchors for row in job.rows)
        busiest.append(max(anchors.values()) / anchors.total() * len(set(layout.drafters)))
    print(f"{gpus} GPUs, {recipe} samples: the busiest has at most {max(busiest):.3f} of an even share")
    assert max(busiest) <= 1.1


def test_processes_and_threads_between_them_take_each_sample_once():
    schedule = ragged_schedule("long")
    job = next(schedule.jobs())
    shares = [schedule.assign(job, "aba", rank, 2) for rank in range(2)]
    assert [{thread for thread, _ in share} for share in shares] == [{0, 1, 2}] * 2
    taken = [visit for share in shares for _, row in share for visit in row.visits]
    assert sorted(taken) == sorted(visit for row in job.rows for visit in row.visits)


def test_a_run_shares_its_work_by_device_and_not_by_thread(tmp_path, monkeypatch):
    anchors = []
    on_call(
        monkeypatch,
        Replica,
        "add_row",
        None,
        lambda self, row, _: anchors.append((self.device, len(row.anchors))),
    )
    assert train(tmp_path, "--drafter-devices", "cpu:2,cpu:3,cpu:2") == 0
    on_the_second = sum(count for device, count in anchors if device.index == 3)
    assert on_the_second / sum(count for _, count in anchors) == pytest.approx(0.5, abs=0.05)


def test_time_that_overlaps_on_one_device_counts_once():
    first, second = torch.device("cpu:0"), torch.device("cpu:1")
    spans = [Span(first, 2, 5, 1), Span(first, 0, 3, 1), Span(first, 3, 4, 1), Span(first, 7, 8, 1)]
    assert seconds_per_token([*spans, Span(second, 0, 4, 1)]) == (6 + 4) / 5


@pytest.mark.parametrize(
    ("work", "devices", "advice"),
    [
        (Work(6, 2, 0), (TARGETS, DRAFTERS), "drafters are waiting.* 6 \\+ 2 devices .* 1.20 times as fast"),
        (
            Work(4, 4, 0),
            (TARGETS, DRAFTERS),
            "--target-devices cpu:0,cpu:1,cpu:2,cpu:3,cpu:0 --drafter-devices cpu:4,cpu:5,cpu:6,cpu:7",
        ),
        (Work(5, 3, 0.01), (TARGETS, DRAFTERS), "targets are waiting.* No other split"),
        (Work(5, 0.3, 1), (TARGETS, DRAFTERS), "targets are waiting.* 1,000 ms and the drafters 1,100 ms"),
        (Work(2, 1, 0), ("cuda:0,cuda:0", "cuda:0"), "They share cuda:0; a further device .* the targets"),
        (Work(1, 2, 0), ("cuda:0,cuda:1", "cpu"), "A further device would best go to the drafters"),
    ],
)
def test_the_advice_names_the_side_that_waits_and_a_faster_split(work, devices, advice):
    assert re.search(advice, advise(work, placement(*devices)))


@pytest.mark.parametrize(
    ("owner", "name", "waiting"), [(TappedTarget, "fill", "drafters"), (Replica, "add_row", "targets")]
)
def test_a_run_finds_the_side_that_waits(owner, name, waiting, tmp_path, monkeypatch, capsys):
    # A thread's clock moves only in the slow role's call, so the machine's speed plays no part.
    clock = threading.local()
    monkeypatch.setattr("dflash_train.devices.streams.perf_counter", lambda: getattr(clock, "now", 0))
    on_call(monkeypatch, owner, name, None, lambda *_: setattr(clock, "now", getattr(clock, "now", 0) + 1))
    assert train(tmp_path, *EIGHT, steps=STEPS) == 0
    assert f"The {waiting} are waiting" in capsys.readouterr().err


def test_a_device_that_never_finishes_ends_the_run(tmp_path, monkeypatch):
    on_call(
        monkeypatch, Replica, "add_row", 1, lambda *_: monkeypatch.setattr(Mark, "reached", lambda _: False)
    )
    with pytest.raises(TimeoutError, match=r"runtime\.timeout"):
        train(tmp_path, "--set", "runtime.timeout=0.5")
    assert not checkpoints(tmp_path)
    with pytest.raises(TimeoutError, match="for cpu:3"):
        Mark(torch.device("cpu:3")).hold_host(0.01)


@pytest.mark.parametrize(("given", "used"), [(None, "32"), ("1", "1")])
def test_each_stream_can_have_a_hardware_queue_unless_the_user_says_otherwise(
    given, used, tmp_path, monkeypatch
):
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    monkeypatch.setenv(name, given or "")
    if given is None:
        monkeypatch.delenv(name)
    assert train(tmp_path, *ONE_AND_ONE, steps=1) == 0
    assert os.environ[name] == used


@pytest.mark.gpu
def test_a_busy_gpu_is_waited_for_only_until_the_deadline():
    torch.cuda._sleep(2_000_000_000)
    mark = Mark(torch.device("cuda:0"))
    with pytest.raises(TimeoutError, match="for cuda:0"):
        mark.hold_host(0.01)
    mark.hold_host(60)
    assert mark.reached()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["none", "default"])
def test_drafters_on_a_gpu_and_a_cpu_give_the_losses_of_one_device(mode, one_device, tmp_path):
    flags = [
        "--target-devices",
        "cuda:0,cuda:0",
        "--drafter-devices",
        "cuda:0,cpu,cuda:0",
        "--compile-mode",
        mode,
    ]
    status, output = finished(
        "-m", "dflash_train", *tiny(tmp_path, *flags, "--set", "runtime.dtype=float32", steps=STEPS)
    )
    assert status == 0, output
    print(
        "largest difference:",
        max(abs(a["loss"] - b["loss"]) for a, b in zip(records(tmp_path), records(one_device), strict=True)),
    )
    assert_same_run(tmp_path, one_device, tolerance=1e-3)


def sanitized(tmp_path, drafters, *script_flags):
    flags = ["--target-devices", ",".join(["cuda:0"] * 5), "--drafter-devices", drafters]
    flags += ["--set", "runtime.attention=dense", "--set", "runtime.target_graphs=false"]
    return finished(
        HERE / "sanitize_every_thread.py", *script_flags, *tiny(tmp_path, *EAGER, *flags, steps=4)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("drafters", ["cuda:0,cuda:0,cuda:0", "cuda:0,cpu,cuda:0"])
def test_the_stream_sanitizer_finds_no_race(drafters, tmp_path):
    status, output = sanitized(tmp_path, drafters)
    assert status == 0 and "CSAN" not in output, output


@pytest.mark.gpu
def test_the_stream_sanitizer_finds_a_missing_wait(tmp_path):
    status, output = sanitized(tmp_path, "cuda:0,cuda:0,cuda:0", "--without-waits")
    assert status != 0 and "CSAN detected a possible data race" in output, output
