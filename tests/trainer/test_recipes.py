"""Whole runs with D-PACE, DFlash 2, Muon, distillation and a packed target."""

import pytest

from dflash_train import cli
from dflash_train.optimiser import ShardedAdamW
from tests.trainer.runs import (
    EAGER,
    EVERY_UPGRADE,
    ONE_AND_ONE,
    assert_same_run,
    checkpoints,
    finished,
    losses,
    on_call,
    records,
    started,
    tiny,
    torchrun,
    train,
    wait_until,
)
from tests.trainer.test_target import GROUPED

STEPS = 12


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    assert train(output, *EVERY_UPGRADE, steps=STEPS) == 0
    assert losses(output)[-1] < losses(output)[0] - 0.1
    return output


@pytest.mark.parametrize(
    "flags",
    [
        ONE_AND_ONE,
        ["--set", "runtime.drafter_graphs=true"],
        ["--target-devices", "cpu:0,cpu:1", "--drafter-devices", "cpu:2,cpu:3,cpu:4"],
        [
            "--set",
            "runtime.row_anchors=24",
            "--set",
            "runtime.loss_chunk=20",
            "--set",
            "runtime.target_packing=false",
        ],
    ],
)
def test_losses_do_not_depend_on_threads_devices_or_packing(flags, unbroken, tmp_path):
    assert train(tmp_path, *EVERY_UPGRADE, *flags, steps=STEPS) == 0
    assert_same_run(tmp_path, unbroken)


def test_two_processes_give_the_losses_of_one(unbroken, tmp_path):
    flags = tiny(tmp_path, *EAGER, *EVERY_UPGRADE, steps=STEPS)
    status, output = finished(*torchrun(2), "-m", "dflash_train", *flags)
    assert status == 0, output
    assert_same_run(tmp_path, unbroken)


def test_a_killed_run_resumes_with_its_own_recipe(unbroken, tmp_path, capsys):
    flags = tiny(tmp_path, *EAGER, *EVERY_UPGRADE, "--checkpoint-every", 3, steps=STEPS)
    with started("-m", "dflash_train", *flags) as process:
        wait_until(lambda: checkpoints(tmp_path), process)
    assert STEPS not in checkpoints(tmp_path)
    resume = ["train", "--resume", "--output", str(tmp_path)]
    assert cli.main([*resume, "--set", "train.optimiser=adamw"]) == 1
    assert "cannot resume with train.optimiser" in capsys.readouterr().err
    assert cli.main(resume) == 0
    assert_same_run(tmp_path, unbroken, tolerance=1e-6)


def test_dpace_divides_by_the_blocks_of_the_whole_step_and_reports_the_usual_loss(tmp_path, monkeypatch):
    assert train(tmp_path / "decay", steps=1) == 0
    divisors = []
    on_call(monkeypatch, ShardedAdamW, "step", None, lambda *arguments: divisors.append(int(arguments[3])))
    assert train(tmp_path / "dpace", "--set", "train.slot_weights=dpace", steps=2) == 0
    assert divisors == [record["anchors"] for record in records(tmp_path / "dpace")]
    assert losses(tmp_path / "dpace")[0] == pytest.approx(losses(tmp_path / "decay")[0], abs=1e-6)


@pytest.mark.parametrize(("family", "extra"), [("gemma2", "final_logit_softcapping"), ("phi", "a bias")])
def test_distillation_is_refused_where_the_head_alone_does_not_give_the_logits(
    family, extra, tmp_path, capsys
):
    target = f'target.random={{model_type="{family}", {", ".join(f"{k}={v}" for k, v in GROUPED.items())}}}'
    assert train(tmp_path, "--set", target, "--set", "train.distillation=1") == 1
    assert f"whose head also applies {extra}" in capsys.readouterr().err
