"""What a long run needs: the time left, its best checkpoint, its plot, and Weights & Biases."""

import json
import re
import socket
import struct
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from dflash_train import cli, display
from dflash_train.output import card, plot
from dflash_train.training.steps import Step
from tests.trainer.runs import ONE_AND_ONE, checkpoints, losses, records, train

EACH_STEP = [*ONE_AND_ONE, "--checkpoint-every", 1, "--eval-every", 1, "--keep-checkpoints", 1]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_the_time_left_forgets_the_start_and_counts_regular_pauses(clock):
    pace, estimates = display.Pace(1100), {}
    for step in range(101, 1101):  # A resumed run, which compiles for two steps and saves after every tenth.
        clock.now += 600 if step <= 102 else 11 if step % 10 == 0 else 1
        estimates[step] = pace.seconds_left(step)
    assert (estimates[101], estimates[103], estimates[1100]) == (None, 997, 0)
    assert estimates[500] == pytest.approx(2 * 600)


def test_a_log_shows_the_time_left_without_the_time_spent_compiling(clock, capsys):
    with display.Display().progress("compiling", 100) as update:
        for step, seconds in enumerate([600, 30], 1):
            clock.now += seconds
            update("steps", step)
    assert capsys.readouterr().err == "1 of 100 steps\n2 of 100 steps, about 0:49:00 left\n"


@pytest.fixture
def best_at_step_2(monkeypatch):
    record = Step.record

    def scored(step):
        found = record(step)
        found["held_out_acceptance"] = {2: 3.0, 3: 7.0}.get(step.number, 2.0)
        return found | ({"held_out_loss": float("nan")} if step.number == 3 else {})

    monkeypatch.setattr(Step, "record", scored)


def test_the_best_checkpoint_outlives_pruning_and_a_resume(best_at_step_2, tmp_path, capsys):
    assert train(run := tmp_path / "run", *EACH_STEP, steps=4) == 0
    assert checkpoints(run) == [2, 4]
    assert "The checkpoint of step 2 did better" in capsys.readouterr().err
    assert train(run, *EACH_STEP, "--resume", steps=5) == 0
    assert checkpoints(run) == [2, 5]
    assert cli.main(["export", "--run", str(run), "--checkpoint", "best", "--output", f"{tmp_path}/out"]) == 0
    assert card.stored_facts(tmp_path / "out")["step"] == 2
    assert train(run, *EACH_STEP, "--resume", "--set", "output.keep_best=false", steps=6) == 0
    assert checkpoints(run) == [6]


def test_without_held_out_samples_no_checkpoint_is_the_best(tmp_path, capsys):
    flags = ["--set", "data.held_out_samples=0", "--set", "output.plot=true"]
    assert train(tmp_path, *EACH_STEP, *flags, steps=2) == 0
    assert checkpoints(tmp_path) == [2]
    assert cli.main(["export", "--run", str(tmp_path), "--checkpoint", "best"]) == 1
    assert "none is known to be the best" in capsys.readouterr().err


def test_the_plot_has_acceptance_by_position_which_adds_up_to_the_acceptance(tmp_path):
    assert train(tmp_path, *ONE_AND_ONE, "--eval-every", 4, steps=8) == 0
    log = records(tmp_path)
    shares = [log[-1][f"held_out_acceptance_at_{position}"] for position in range(1, 8)]
    assert shares == sorted(shares, reverse=True) and shares[0] > 0
    assert 1 + sum(shares) == pytest.approx(log[-1]["held_out_acceptance"])
    assert log[-1]["seconds_left"] == 0 < log[1]["seconds_left"]
    loss, _, positions, *_ = plot.figure_of(log).axes
    assert [line.get_label() for line in positions.lines] == ["step 4", "step 8"]
    assert list(positions.lines[-1].get_ydata()) == shares
    raw, smooth, _ = (line.get_ydata() for line in loss.lines)
    assert list(raw) == losses(tmp_path)
    assert smooth[1] == pytest.approx(raw[:3].mean())


def test_smoothing_takes_out_noise_and_does_not_lag():
    trend, noise = np.linspace(5, 1, 1000), np.random.default_rng(0).normal(size=1000)
    assert plot.smoothed(trend)[:-20] == pytest.approx(trend[:-20])
    assert abs(plot.smoothed(noise)[20:]).max() < 0.6


def test_a_missing_wandb_is_named_before_anything_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert train(tmp_path, "--wandb", "drafters") == 1
    assert re.fullmatch(r"error: --wandb needs `pip install.*\n", capsys.readouterr().err)


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    """The real package, offline."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    module = pytest.importorskip("wandb")
    yield module
    module.teardown()


def uploads(folder):
    """The messages in an offline run's log, which has LevelDB's format after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("*.wandb")
    content, at, message = path.read_bytes(), 7, b""
    while at < len(content):
        if (room := -at % 32768) < 7:
            at += room
        _, size, kind = struct.unpack_from("<IHB", content, at)
        message, at = message + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # A whole message, or its last part.
            yield Record.FromString(message)
            message = b""


def test_wandb_gets_each_step_and_no_path_or_secret(wandb, tmp_path, monkeypatch):
    run, secret = tmp_path / "mine", "0123456789" * 4
    monkeypatch.setenv("WANDB_API_KEY", secret)
    monkeypatch.setattr(sys, "argv", ["dflash-train", "--output", str(run)])
    flags = [*ONE_AND_ONE, "--wandb", "drafters", "--set", f"data.cache_dir={tmp_path}/cache"]
    assert train(run, *flags, steps=2) == 0
    assert train(run, *flags, "--resume", "--init-from", run / "drafter", steps=3) == 0
    names, logged = set(), {}
    for folder in (run / "wandb").glob("offline-run-*"):
        assert not list((folder / "files").iterdir())
        messages = list(uploads(folder))
        for private in (secret, str(tmp_path.parent), sys.prefix, f'"{socket.gethostname()}"'):
            assert private not in str(messages)
        for message in messages:
            if message.HasField("run"):
                names.add((message.run.project, message.run.run_group, message.run.display_name))
            for item in message.history.item:
                if "loss" in (item.key, *item.nested_key):
                    logged[message.history.step.num] = json.loads(item.value_json)
    assert names == {("drafters", "mine", "mine"), ("drafters", "mine", "mine from step 3")}
    assert logged == dict(enumerate(losses(run), 1))


def test_a_failure_of_wandb_does_not_stop_the_run(wandb, tmp_path, monkeypatch, capsys):
    def broken(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr(wandb.Run, "log", broken)
    assert train(tmp_path / "run", *ONE_AND_ONE, "--wandb", "drafters", steps=2) == 0
    assert capsys.readouterr().err.count("Weights & Biases has failed") == 1
    assert train(tmp_path / "other", *ONE_AND_ONE, "--wandb", "no/slash", steps=2) == 1
    assert "cannot log to Weights & Biases" in capsys.readouterr().err
