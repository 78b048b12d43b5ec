"""A target whose layers lie on several devices."""

import threading

import pytest
import torch

from dflash_train import cli
from dflash_train.config import TargetConfig
from dflash_train.devices import links
from dflash_train.target import stages, tapping
from dflash_train.target.loading import decoder_layers, load_target
from dflash_train.target.stages import SplitTarget, share_out
from dflash_train.target.tapping import TappedTarget, truncate
from tests.trainer.runs import (
    EAGER,
    ONE_AND_ONE,
    assert_same_run,
    checkpoints,
    finished,
    on_call,
    started,
    tiny,
    tiny_config,
    train,
    wait_until,
)
from tests.trainer.test_target import FAMILIES, TAPS

STEPS = 4
THREE = [torch.device("cpu", index) for index in range(3)]


def on(targets):
    return ["--target-devices", targets, "--drafter-devices", "cpu"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    output = tmp_path_factory.mktemp("whole")
    assert train(output, *ONE_AND_ONE, steps=STEPS) == 0
    return output


@pytest.mark.parametrize("to_the_end", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_stage_has_its_own_layers_and_the_states_are_a_whole_targets(family, to_the_end, monkeypatch):
    decoder = truncate(load_target(TargetConfig(random=FAMILIES[family])), TAPS, whole=to_the_end)
    # A tensor forgets which cpu:N it is on, so these keep a note, and a layer must find its inputs at hand.
    places, alive = {}, []

    def noting(send):
        def noted(tensor, device):
            alive.append(copy := send(tensor, device))
            places[copy.data_ptr()] = device
            return copy

        return noted

    monkeypatch.setattr(tapping, "frozen_on", noting(tapping.frozen_on))
    monkeypatch.setattr(stages, "moved", noting(stages.moved))
    split = SplitTarget(decoder, TAPS, THREE, tiny_config())
    layers, met = decoder_layers(split._decoder), {}
    for device, indices in split.stages.items():
        for index in indices:
            assert {places[weight.data_ptr()] for weight in layers[index].parameters()} == {device}
            norm = next(part for part in layers[index].children() if "Norm" in type(part).__name__)
            norm = getattr(layers[index], "input_layernorm", norm)
            norm.register_forward_pre_hook(lambda _, inputs, index=index: met.update({index: inputs[0]}))
    found = split.states(ids := torch.arange(40))
    assert sorted(met) == list(range(6 if to_the_end else 4))
    for index, states in met.items():
        assert index in split.stages[places.get(states.data_ptr(), THREE[0])]
    assert torch.equal(found, TappedTarget(decoder, TAPS, torch.device("cpu"), tiny_config()).states(ids))


@pytest.mark.parametrize(
    ("sizes", "others", "counts"),
    [([1] * 8, 0, [4, 4]), ([1] * 10, 2, [2, 4, 4]), ([1] * 3, 99, [1, 1, 1]), ([1, 1, 1, 99], 0, [2, 1, 1])],
)
def test_layers_are_shared_out_by_size_and_no_stage_is_empty(sizes, others, counts):
    assert [len(layers) for layers in share_out(sizes, others, len(counts))] == counts


@pytest.mark.parametrize(
    ("targets", "threads"),
    [("cpu:0+cpu:1", 2), ("cpu:0+cpu:1,cpu:2+cpu:3", 4), ("cpu:0+cpu:1+cpu:2,cpu:0+cpu:1+cpu:2,cpu:1", 7)],
)
def test_a_split_target_gives_the_losses_of_a_whole_one(targets, threads, whole, tmp_path, capsys):
    assert train(tmp_path, *on(targets), steps=STEPS) == 0
    assert_same_run(tmp_path, whole, tolerance=1e-6)
    told = capsys.readouterr().err
    assert f"Layout: {threads} target" in told and "cpu:0: layers 0 to" in told


def test_a_row_that_is_held_in_a_stage_does_not_hold_up_the_next(tmp_path, monkeypatch):
    meeting, arrivals = threading.Barrier(2, timeout=60), []

    def meet(*_):
        if (name := threading.current_thread().name).startswith("target") and name not in arrivals:
            arrivals.append(name)
            meeting.wait()

    on_call(monkeypatch, stages, "_run_on", None, meet)
    assert train(tmp_path, *on("cpu:0+cpu:1"), steps=1) == 0
    assert sorted(arrivals) == ["target-0", "target-1"]


def test_a_killed_run_resumes_under_another_split(whole, tmp_path):
    # It stands still in its second checkpoint, so the kill cannot come too late.
    code = (
        "import sys, threading; from dflash_train import cli; from dflash_train.output import checkpoint; "
        "save = checkpoint.save; "
        "checkpoint.save = lambda *a: save(*a) if a[1] == 2 else threading.Event().wait(600); "
        "cli.main(sys.argv[1:])"
    )
    flags = tiny(tmp_path, *EAGER, *on("cpu:0+cpu:1"), "--checkpoint-every", 2, steps=STEPS)
    with started("-c", code, *flags) as process:
        log = tmp_path / "metrics.jsonl"
        wait_until(lambda: log.exists() and log.read_text().count("\n") > 2, process)
    assert checkpoints(tmp_path) == [2]
    assert cli.main(["train", "--resume", "--output", str(tmp_path), *on("cpu:3+cpu:2+cpu:1")]) == 0
    assert_same_run(tmp_path, whole, tolerance=1e-6)


def scramble(tensor, *_):
    tensor.copy_(tensor.flip(-1))


def fail(*_):
    raise RuntimeError("Expected all tensors to be on the same device")


@pytest.mark.parametrize(
    ("owner", "name", "action", "complaint"),
    [
        (links, "transfer", lambda _, arrived: scramble(arrived), "a copy from cpu:0 to cpu:1 got"),
        (stages, "moved", scramble, "cpu:0+cpu:1: it then gives other states than on cpu:0 alone"),
        (stages, "moved", fail, "cannot be split over cpu:0+cpu:1 (Expected all tensors"),
    ],
)
def test_a_split_that_does_not_work_stops_the_run_before_step_one(
    owner, name, action, complaint, tmp_path, monkeypatch, capsys
):
    on_call(monkeypatch, owner, name, None, action)
    assert train(tmp_path, *on("cpu:0+cpu:1")) == 1
    assert complaint in capsys.readouterr().err
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (on("cpu:0+cpu:0"), "cpu:0+cpu:0 names a device twice"),
        (on("cpu:0+"), "'' is not a device"),
        (on("cpu+cuda:99"), "there is no device cuda:99"),
        (on("+".join(f"cpu:{index}" for index in range(7))), "has more devices than the 4 layers"),
        (["--drafter-devices", "cpu:0+cpu:1"], "'cpu:0+cpu:1' is not a device"),
        ([*on("cpu:0+cpu:1"), "--set", "runtime.target_packing=true"], "unset runtime.target_packing"),
    ],
)
def test_a_split_that_makes_no_sense_is_refused(flags, complaint, tmp_path, capsys):
    assert train(tmp_path, *flags) == 1
    assert complaint in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("targets", ["cuda:0+cpu", "cpu+cuda:0,cuda:0+cpu", "cuda:0+cuda:1"])
def test_a_target_split_over_a_gpu_and_another_device_gives_a_whole_ones_losses(targets, whole, tmp_path):
    if "cuda:1" in targets and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    flags = ["--target-devices", targets, "--drafter-devices", "cuda:0", "--set", "runtime.dtype=float32"]
    status, output = finished("-m", "dflash_train", *tiny(tmp_path, *flags, steps=STEPS))
    assert status == 0, output
    assert_same_run(tmp_path, whole, tolerance=1e-3)
