"""Which recipe a command means, and that stored settings keep theirs."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from dflash_train import cli
from dflash_train.commands.train import resolve
from dflash_train.drafter import export
from dflash_train.errors import UserError
from dflash_train.output.folder import RunFolder
from dflash_train.training.preflight import window_for
from tests.trainer.runs import EAGER, NO_EXTRAS, ONE_AND_ONE, assert_same_run, train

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
        ('preset = "smollm2-gpu"', "", WINNER, 6e-3),
        ('preset = "smollm2-gpu"', "--recipe 2", WINNER, 3e-3),
        ("recipe-2.train.learning_rate = 0.2", "", WINNER, 0.2),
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


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("sliding_attention", None, True)),
        ("--recipe 2", ("full_attention", 2048, False)),
        ("--preset qwen3-8b --set drafter.sliding_window=512", ("sliding_attention", 512, True)),
        ("--preset qwen3-8b --set drafter.layer_type=full_attention", ("full_attention", None, True)),
    ],
)
def test_recipe_3_slides(flags, expected):
    shape = settings(flags).drafter
    assert (shape.layer_type, shape.sliding_window, shape.two_way) == expected


def test_layers_that_are_listed_mean_the_same_under_every_recipe():
    flags = '--set drafter.layers=2 --set drafter.layer_types=["sliding_attention","full_attention"]'
    shape = settings(flags).drafter
    assert (len(shape.layer_types), shape.sliding_window, shape.two_way) == (2, 2048, False)


@pytest.mark.parametrize(
    ("lengths", "trained", "expected"),
    [
        ([20], [10], 64),
        ([300], [200], 192),
        ([100] * 9 + [3000], [50] * 9 + [2000], 1664),
        ([9000], [500], 2048),
    ],
)
def test_the_window_is_near_the_mean_position_of_a_trained_token(lengths, trained, expected):
    assert window_for(SimpleNamespace(lengths=np.array(lengths), candidates=np.array(trained))) == expected


def test_the_window_from_the_data_is_exported_and_outlives_a_resume_and_a_fine_tuning(tmp_path):
    def window(name):
        return export.load_config(tmp_path / name / "drafter").sliding_window

    (tmp_path / "mine.toml").write_text(
        'target.random = {model_type="llama", vocab_size=128, hidden_size=64, num_hidden_layers=4, '
        "intermediate_size=64}\n"
        'data = {builtin="synthetic", synthetic_samples=32}\n'
        "drafter = {layers=1, selector_rank=8, mask_token_id=127, intermediate_size=64}\n"
        "train = {batch_size=2, anchors=4}"
    )
    command = ["train", "--config", "mine.toml", *EAGER, *ONE_AND_ONE, *NO_EXTRAS, "--max-steps"]
    assert cli.main([*command, "1", "--output", "a", "--set", "data.max_length=400"]) == 0
    assert 64 < (first := window("a")) < 400
    assert cli.main(["train", "--resume", "--max-steps", "2", "--output", "a"]) == 0
    assert cli.main([*command, "1", "--output", "b", "--set", "data.max_length=40", "--init-from", "a"]) == 0
    assert window("a") == window("b") == first


@pytest.mark.parametrize("value", ["4", '"2"', "0"])
def test_an_unknown_recipe_is_refused(value, tmp_path):
    (tmp_path / "mine.toml").write_text(f"recipe = {value}")
    with pytest.raises(UserError, match="recipe must be one of 1, 2 or 3"):
        settings("--config mine.toml")


@pytest.mark.parametrize(
    "flags", ["", "--preset smollm2-gpu", "--preset smollm2-gpu --set train.optimiser=muon"]
)
@pytest.mark.parametrize("number", [1, 2, 3])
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
