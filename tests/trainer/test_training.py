"""Whole runs, uncompiled: threads, processes, failures, checkpoints and resuming."""

import errno
import itertools
import json
import os
import shutil
import signal
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dflash_train import cli
from dflash_train.drafter.replica import Replica
from dflash_train.output import checkpoint, metrics
from dflash_train.output.folder import RunFolder
from dflash_train.target.tapping import TappedTarget
from dflash_train.training.signals import catching_signals
from tests.trainer.runs import (
    EAGER,
    ONE_AND_ONE,
    TIMEOUT,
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

STEPS = 12
DIVERGING = ["--set", "train.learning_rate=1", "--set", "train.weight_decay=100"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    extras = ["--set", "output.tensorboard=true", "--set", "output.plot=true"]
    assert train(output, "--checkpoint-every", 3, "--eval-every", 6, *extras, steps=STEPS) == 0
    return output


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def raising(error):
    def action(*_):
        raise error

    return action


def assert_same_drafter(*outputs):
    torch.testing.assert_close(
        *(load_file(output / "drafter/model.safetensors") for output in outputs), atol=0, rtol=0
    )


def test_a_run_learns_and_leaves_its_record(unbroken):
    log = records(unbroken)
    assert log[-1]["loss"] < log[0]["loss"] - 0.2
    assert [record["step"] for record in log if "held_out_acceptance" in record] == [6, 12]
    assert log[-1]["held_out_loss"] < log[5]["held_out_loss"]
    for key in ("target_utilisation", "drafter_utilisation", "queue_depth", "tokens_per_second"):
        assert sum(record[key] for record in log) > 0
    events = EventAccumulator(str(unbroken / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses(unbroken))
    assert (unbroken / "training.png").read_bytes().startswith(b"\x89PNG")
    assert checkpoints(unbroken) == [6, 9, 12]


@pytest.mark.parametrize(
    "flags",
    [
        ONE_AND_ONE,
        ["--drafter-devices", "cpu,cpu,cpu,cpu,cpu", "--set", "runtime.queue_depth=2"],  # Some get no row.
        ["--set", "runtime.row_anchors=24", "--set", "runtime.loss_chunk=20"],
    ],
)
def test_losses_do_not_depend_on_threads_or_packing(flags, unbroken, tmp_path):
    assert train(tmp_path, *flags, steps=STEPS) == 0
    assert_same_run(tmp_path, unbroken)


def test_two_torchrun_processes_give_the_losses_of_one(unbroken, tmp_path):
    status, output = finished(*torchrun(2), "-m", "dflash_train", *tiny(tmp_path, *EAGER, steps=STEPS))
    assert status == 0, output
    assert_same_run(tmp_path, unbroken)
    # The leader computed only its share.
    assert sum(r["padded_anchors"] for r in records(tmp_path)) < 0.8 * sum(
        r["anchors"] for r in records(tmp_path)
    )


@pytest.mark.parametrize(
    ("owner", "name", "role"), [(TappedTarget, "fill", "target"), (Replica, "add_row", "drafter")]
)
def test_an_error_in_one_thread_stops_them_all(owner, name, role, tmp_path, monkeypatch):
    on_call(monkeypatch, owner, name, 8, raising(ZeroDivisionError("the cause")))
    with pytest.raises(ZeroDivisionError, match="the cause") as caught:
        train(tmp_path)
    assert f"thread {role}-" in caught.value.__notes__[0]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("target-", "drafter-"))]


def test_a_stuck_thread_ends_the_run(tmp_path, monkeypatch):
    release = threading.Event()
    on_call(monkeypatch, TappedTarget, "fill", 2, lambda *_: release.wait(TIMEOUT))
    with pytest.raises(TimeoutError, match=r"runtime\.timeout"):
        train(tmp_path, "--set", "runtime.timeout=0.5")
    release.set()


@pytest.mark.parametrize("fail", [raising(torch.OutOfMemoryError("CUDA")), lambda *_: torch.empty(2**58)])
def test_out_of_memory_names_the_settings_to_lower(fail, tmp_path, monkeypatch, capsys):
    on_call(monkeypatch, Replica, "add_row", 2, fail)
    assert train(tmp_path) == 1
    assert "ran out of memory. To need less, lower train.anchors" in capsys.readouterr().err


def poison(target, row, features):
    features.tapped.fill_(torch.nan)


def test_a_non_finite_step_is_skipped_and_the_run_goes_on(tmp_path, monkeypatch, capsys):
    on_call(monkeypatch, TappedTarget, "fill", 5, poison)
    assert train(tmp_path, "--set", "runtime.queue_depth=2") == 0
    assert [record["loss"] for record in records(tmp_path) if record["skipped"]] == [None]
    assert all(
        tensor.isfinite().all() for tensor in load_file(tmp_path / "drafter/model.safetensors").values()
    )
    assert "not finite" in capsys.readouterr().err


def test_a_run_that_is_never_finite_fails(tmp_path, monkeypatch, capsys):
    on_call(monkeypatch, TappedTarget, "fill", None, poison)
    assert train(tmp_path, steps=100) == 1
    assert "not finite in 20 steps in a row" in capsys.readouterr().err


def test_a_run_that_diverges_at_the_end_fails(tmp_path, capsys):
    assert train(tmp_path, *DIVERGING, steps=12) == 1
    assert "not finite" in capsys.readouterr().err
    assert not (tmp_path / "drafter").exists()


@pytest.mark.parametrize("every", [1, 5])
def test_the_last_good_checkpoint_outlives_a_divergence(tmp_path, monkeypatch, every):
    monkeypatch.setattr("dflash_train.training.run.MOST_SKIPPED_IN_A_ROW", 6)
    flags = ["--set", "train.learning_rate=1", "--set", "train.weight_decay=30", *ONE_AND_ONE]
    assert train(tmp_path, *flags, "--checkpoint-every", every, "--keep-checkpoints", 1, steps=100) == 1
    last_finite = max(record["step"] for record in records(tmp_path) if not record["skipped"])
    good = (last_finite - 1) // every * every  # That step itself left the weights that gave no finite loss.
    assert checkpoints(tmp_path)[0] == good > 0
    for step in checkpoints(tmp_path):
        assert cli.main(["export", "--run", str(tmp_path), "--checkpoint", str(step)]) == (step != good)


def test_a_drafter_whose_held_out_loss_is_not_finite_is_not_exported(tmp_path, monkeypatch, capsys):
    add_row = Replica.add_row

    def poisoned_when_held_out(replica, row, features, train):
        if not train:
            poison(None, row, features)
        add_row(replica, row, features, train=train)

    monkeypatch.setattr(Replica, "add_row", poisoned_when_held_out)
    assert train(tmp_path, *ONE_AND_ONE, steps=2) == 1
    assert "the loss after step 2 is not finite" in capsys.readouterr().err
    assert not (tmp_path / "drafter").exists()


def test_checkpoints_are_also_saved_by_the_clock_and_a_slow_one_is_named(tmp_path, monkeypatch, capsys):
    readings = itertools.count(step=60)
    monkeypatch.setattr("dflash_train.training.run.time", SimpleNamespace(monotonic=lambda: next(readings)))
    assert train(tmp_path, *ONE_AND_ONE, "--set", "output.checkpoint_minutes=1.5", steps=5) == 0
    assert checkpoints(tmp_path) == [2, 4, 5]
    assert "that checkpoint took 60 s" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("under_torchrun", "seconds", "obeyed"), [(True, 9, 0), (False, 0.1, 0), (False, 9, 1)]
)
def test_a_stop_that_is_passed_on_does_not_count_as_a_second(under_torchrun, seconds, obeyed, monkeypatch):
    readings, usual = itertools.count(step=seconds), []
    monkeypatch.setattr(
        "dflash_train.training.signals.time", SimpleNamespace(monotonic=lambda: next(readings))
    )
    if under_torchrun:
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    before = signal.signal(signal.SIGTERM, lambda *_: usual.append(1))
    try:
        with catching_signals() as caught:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (caught, len(usual)) == ([signal.SIGTERM], obeyed)


def test_a_closed_terminal_still_leaves_a_checkpoint(tmp_path):
    hang_up_as_usual = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # even under nohup
    code = f"{hang_up_as_usual}; import runpy; runpy.run_module('dflash_train', run_name='__main__')"
    with started("-c", code, *tiny(tmp_path, *EAGER, steps=10_000)) as process:
        wait_until(lambda: RunFolder(tmp_path).holds_results(), process)
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        assert process.wait(TIMEOUT) == 128 + signal.SIGHUP
    assert checkpoints(tmp_path) == [len(records(tmp_path))]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_checkpoint_that_other_threads_resume(number, unbroken, tmp_path, monkeypatch):
    on_call(monkeypatch, Replica, "add_row", 10, lambda *_: os.kill(os.getpid(), number))
    assert train(tmp_path, steps=STEPS) == 128 + number
    assert checkpoints(tmp_path) == [len(records(tmp_path))] != [STEPS]
    assert cli.main(["train", "--resume", "--output", str(tmp_path), *ONE_AND_ONE]) == 0
    assert_same_run(tmp_path, unbroken)


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(unbroken, tmp_path):
    log, folder = tmp_path / "metrics.jsonl", tmp_path / "checkpoints"
    flags = ["--resume", "--checkpoint-every", 3]
    for moment in (
        lambda: log.exists() and log.stat().st_size,  # before any checkpoint
        lambda: any(folder.glob(".step-*6.*.partial")) or 6 in checkpoints(tmp_path),  # while one is written
    ):
        with started("-m", "dflash_train", *tiny(tmp_path, *EAGER, *flags, steps=STEPS)) as process:
            wait_until(moment, process)
    with log.open("a") as file:
        file.write('{"step": 7, "lo')
    assert train(tmp_path, *flags, steps=STEPS) == 0
    assert_same_run(tmp_path, unbroken, tolerance=1e-6)
    assert not list(folder.glob(".*"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-10] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(folder / "exp_avg.safetensors"),
        lambda folder: flip_a_bit(folder / "state.json"),
        lambda folder: (folder / "state.json").write_text(""),
        lambda folder: (folder / "weights.safetensors").unlink(),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, unbroken, copy, capsys):
    damage(copy / "checkpoints/step-00000012")
    assert train(copy, "--resume", steps=STEPS) == 0
    told = capsys.readouterr().err
    assert "step-00000012 is damaged" in told and "Resuming after step 9" in told
    assert_same_run(copy, unbroken, tolerance=0)
    assert_same_drafter(copy, unbroken)


def test_a_full_disk_keeps_the_last_good_checkpoint(unbroken, tmp_path, monkeypatch, capsys):
    on_call(
        monkeypatch, checkpoint, "save_file", 5, raising(OSError(errno.ENOSPC, "No space left on device"))
    )
    assert train(tmp_path, "--checkpoint-every", 2, "--keep-checkpoints", 1, steps=STEPS) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000002"]
    assert train(tmp_path, "--resume", steps=STEPS) == 0
    assert_same_run(tmp_path, unbroken, tolerance=0)


@pytest.mark.parametrize("writes", [1, 4])
def test_a_disk_that_is_full_for_tensorboard_gets_one_line(tmp_path, monkeypatch, capsys, writes):
    on_call(monkeypatch, metrics.RecordWriter, "write", writes, raising(OSError(errno.ENOSPC, "No space")))
    assert train(tmp_path, *ONE_AND_ONE, "--set", "output.tensorboard=true") == 1
    errors = capsys.readouterr().err
    assert errors.splitlines()[-1].startswith("error: cannot write to") and "Traceback" not in errors


def test_an_output_that_is_not_utf_8_is_refused(tmp_path, capsys):
    assert train(tmp_path / os.fsdecode(b"caf\xe9")) == 1
    assert "is not valid UTF-8" in capsys.readouterr().err


def test_foreign_lines_in_the_metrics_do_not_stop_a_resume(copy):
    log = copy / "metrics.jsonl"
    log.write_text('{"step": null}\n[]\n{"step": 1, "loss": "low"}\n' + log.read_text())
    assert train(copy, "--resume", *ONE_AND_ONE, "--set", "output.plot=true", steps=STEPS + 1) == 0
    assert records(copy)[-1]["step"] == STEPS + 1


def damage_all(output, stack):
    for path in output.glob("checkpoints/*/weights.safetensors"):
        flip_a_bit(path)


def make_newer(output, stack):
    (output / "checkpoints/step-00000012/state.json").write_text(json.dumps({"format_version": 99}))


@pytest.mark.parametrize(
    ("flags", "prepare", "complaint"),
    [
        ([], None, "already holds a run"),
        (["--resume", "--seed", 5], None, "cannot resume with train.seed = 5"),
        (["--resume", "--set", "data.synthetic_samples=99"], None, "the training data is not what"),
        (["--resume", "--max-steps", 4], None, "at step 12 already"),
        (["--resume"], damage_all, "every checkpoint"),
        (["--resume"], make_newer, "a newer dflash-train"),
        (["--resume"], lambda output, stack: shutil.rmtree(output / "checkpoints"), "but no checkpoint"),
        (["--resume"], lambda output, stack: stack.enter_context(RunFolder(output).claimed()), "another run"),
    ],
)
def test_a_run_is_never_overwritten(flags, prepare, complaint, copy, capsys):
    def contents():
        return {
            path: path.read_bytes() for path in copy.rglob("*") if path.is_file() and path.name != ".lock"
        }

    with ExitStack() as stack:
        if prepare:
            prepare(copy, stack)
        before = contents()
        assert train(copy, *flags, steps=STEPS) == 1
        assert complaint in capsys.readouterr().err
        assert contents() == before


def test_a_finished_run_can_be_exported_again_or_made_longer(unbroken, copy):
    shutil.rmtree(copy / "drafter")
    assert train(copy, "--resume", steps=STEPS) == 0
    assert_same_drafter(copy, unbroken)
    assert train(copy, "--resume", steps=STEPS + 2) == 0
    assert losses(copy)[:-2] == losses(unbroken)


@pytest.mark.parametrize("inside", ["drafter", "."])
def test_init_from_starts_where_that_drafter_ended(inside, unbroken, tmp_path):
    assert train(tmp_path, "--init-from", unbroken / inside, steps=1) == 0
    assert losses(tmp_path)[0] == pytest.approx(losses(unbroken)[-1], abs=0.1)
