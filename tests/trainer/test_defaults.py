"""Which recipe a command means, and that stored settings keep theirs."""

import shutil

import pytest

from dflash_train import cli
from dflash_train.commands.train import resolve
from dflash_train.errors import UserError
from dflash_train.output.folder import RunFolder
from tests.trainer.runs import assert_same_run, train

PAPER, WINNER = ("dflash", "decay", "adamw"), ("dflash2", "dpace", "muon")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings(flags):
    command = f"train --target some/model --data a.jsonl --output run {flags}"
    return resolve(cli._parser().parse_args(command.split()))[0]


def recipe(run):
    return run.drafter.architecture, run.train.slot_weights, run.train.optimiser


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", WINNER),
        ("--recipe 1", PAPER),
        ("--preset qwen3-8b", WINNER),
        ("--preset qwen3.6-27b", WINNER),
        ("--preset qwen3-8b --recipe 1", PAPER),
        ("--preset tiny", PAPER),
        ("--preset tiny --recipe 2", WINNER),
        ("--set train.optimiser=adamw", ("dflash2", "dpace", "adamw")),
        ("--preset qwen3-8b --set train.gamma=5", ("dflash2", "decay", "muon")),
        ("--preset qwen3-8b --init-from old", ("dflash", "dpace", "muon")),
        ("--set drafter.architecture=dflash2 --init-from old", WINNER),
    ],
)
def test_flags_and_presets(flags, expected):
    assert recipe(settings(flags)) == expected


@pytest.mark.parametrize(
    ("text", "flags", "expected", "rate"),
    [
        ("", "", WINNER, 6e-4),
        ('preset = "tiny"', "", PAPER, 3e-3),
        ('preset = "smollm2-gpu"', "", WINNER, 3e-3),
        ('preset = "smollm2-gpu"', "--recipe 1", PAPER, 1.2e-3),
        ('preset = "smollm2-gpu"\nrecipe = 2\ntrain.learning_rate = 0.5', "", WINNER, 0.5),
        ("recipe = 2\ntrain.gamma = 3", "", ("dflash2", "decay", "muon"), 6e-4),
        ("recipe = 2", "--recipe 1", PAPER, 6e-4),
    ],
)
def test_a_file_follows_its_presets_recipe_or_else_the_newest(text, flags, expected, rate, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    run = settings(f"--config mine.toml {flags}")
    assert (recipe(run), run.train.learning_rate) == (expected, rate)


@pytest.mark.parametrize("value", ["3", '"2"', "0"])
def test_an_unknown_recipe_is_refused(value, tmp_path):
    (tmp_path / "mine.toml").write_text(f"recipe = {value}")
    with pytest.raises(UserError, match="recipe must be one of 1 or 2"):
        settings("--config mine.toml")


@pytest.mark.parametrize(
    "flags", ["", "--preset smollm2-gpu", "--preset smollm2-gpu --set train.optimiser=muon"]
)
@pytest.mark.parametrize("number", [1, 2])
def test_a_stored_run_keeps_its_recipe_when_the_command_names_none(flags, number, tmp_path):
    began = settings(f"{flags} --recipe {number}")
    (tmp_path / "run").mkdir()
    RunFolder(tmp_path / "run").write_config(began)
    assert settings(f"{flags} --resume") == began


def test_a_run_goes_on_under_its_recipe_and_under_no_other(tmp_path, capsys):
    assert train(tmp_path / "whole", "--recipe", 2, "--checkpoint-every", 2, steps=3) == 0
    shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    shutil.rmtree(max((tmp_path / "cut/checkpoints").iterdir()))
    assert train(tmp_path / "cut", "--resume", "--recipe", 1, steps=3) == 1
    assert "cannot resume with drafter.architecture = 'dflash'" in capsys.readouterr().err
    assert train(tmp_path / "cut", "--resume", steps=3) == 0
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
