"""What was stored with an earlier release still opens, and what was written against one still runs."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from dflash_train import cli
from dflash_train._moved import MOVED
from dflash_train.drafter import export
from dflash_train.drafter.model import Drafter
from tests.trainer.runs import assert_same_run

STORED = Path(__file__).parent / "stored/0.1.1"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def context_keys(drafter, states):
    return drafter.project_context(torch.cat([states[tap] for tap in drafter.config.target_layer_ids], dim=1))


@pytest.mark.parametrize("drafters", ["cpu", "cpu:0,cpu:1,cpu:2"])
def test_a_stored_run_resumes_to_its_own_end_and_exports_rising_taps(drafters, run, capsys):
    assert cli.main(["train", "--resume", "--output", str(run), "--drafter-devices", drafters]) == 0
    assert "Resuming after step 3" in capsys.readouterr().err
    assert_same_run(run, STORED)
    ours, theirs = (export.load_drafter(folder / "drafter") for folder in (run, STORED))
    assert (ours.config.target_layer_ids, theirs.config.target_layer_ids) == ((1, 3), (3, 1, 1))
    states = torch.randn(4, 5, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(context_keys(ours, states), context_keys(theirs, states), atol=0.03, rtol=0)


def test_putting_taps_in_order_changes_nothing_that_the_drafter_computes():
    stored = export.load_drafter(STORED / "drafter")
    served = Drafter(*export.with_served_taps(stored.config, dict(stored.named_parameters())))
    states = torch.randn(4, 5, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(context_keys(served, states), context_keys(stored, states))


def test_a_stored_drafter_is_evaluated_with_a_word_on_its_taps(run, capsys):
    assert cli.main(["eval", "--run", str(run), "--device", "cpu", "--max-prompts", "1", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["matches_greedy"]
    assert "taps [3, 1, 1] do not rise" in output.err


@pytest.mark.parametrize("old", MOVED)
def test_a_module_that_moved_is_still_found(old):
    assert importlib.import_module(old) is importlib.import_module(MOVED[old])
