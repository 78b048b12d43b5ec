"""What was stored with an earlier release still opens."""

import datetime
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from dflash_train import cli
from dflash_train.corpus import load_corpus
from dflash_train.drafter import export
from dflash_train.drafter.model import Drafter
from dflash_train.migrations import with_served_taps
from dflash_train.output.folder import RunFolder
from tests.trainer.chat_models import VOCAB_SIZE, chat, make_target, make_tokenizer, write
from tests.trainer.runs import ONE_AND_ONE, assert_same_run, train
from tests.trainer.templates import TEMPLATES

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
    served = Drafter(*with_served_taps(stored.config, dict(stored.named_parameters())))
    states = torch.randn(4, 5, 16, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(context_keys(served, states), context_keys(stored, states))


def test_a_stored_drafter_is_evaluated_with_a_word_on_its_taps(run, capsys):
    assert cli.main(["eval", "--run", str(run), "--device", "cpu", "--max-prompts", "1", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["matches_greedy"]
    assert "taps [3, 1, 1] do not rise" in output.err


@pytest.fixture
def stored(tmp_path):
    """What release 0.2.0 left in /stored."""
    folder = shutil.copytree(STORED.with_name("0.2.0"), tmp_path / "stored")
    make_tokenizer().save_pretrained(folder / "target")
    for name in ("run/run.json", "run/drafter/README.md", "answers.jsonl.resume"):
        write(folder / name, (folder / name).read_text().replace("/stored", str(folder)))
    return folder


def test_a_run_of_0_2_resumes_with_its_samples_and_losses_and_keeps_its_cards_results(stored):
    run = stored / "run"
    assert cli.main(["train", "--resume", "--output", str(run)]) == 0
    assert_same_run(run, STORED.with_name("0.2.0") / "run")
    text = (run / "drafter/README.md").read_text()
    assert "- Step 4. Greedy decoding of 1 prompts" in text and "probabilistic" in text
    assert str(stored) not in text


def test_a_drafter_of_0_2_is_scored_and_fine_tuned(stored, tmp_path):
    assert cli.main(["eval", "--run", str(stored / "run"), "--device", "cpu", "--max-new-tokens", "4"]) == 0
    folder, data = shutil.copytree(stored / "run/drafter", tmp_path / "alone"), stored / "data/table.csv"
    command = ["eval", "--drafter", folder, "--data", data, "--device", "cpu", "--max-new-tokens", 4]
    assert cli.main([*map(str, command), "--max-prompts", "1"]) == 0
    assert train(tmp_path / "new", "--init-from", folder, "--target", stored / "target", steps=1) == 0


def test_a_job_of_0_2_goes_on_to_the_file_that_it_would_have_written(stored):
    whole = (output := stored / "answers.jsonl").read_bytes()
    write(output, b"".join(whole.splitlines(keepends=True)[:4]))
    command = ["regenerate", stored / "data/table.csv", stored / "data/records.jsonl", "--output", output]
    command += ["--target", stored / "target", "--device", "cpu", "--max-new-tokens", 3, "--temperature", 1]
    assert cli.main([*map(str, command), "--skip-bad-records"]) == 0
    assert output.read_bytes() == whole


# Release 0.1.1 split these by sample, trained the answer of weight 0, lost the reasoning and the call, and
# skipped the last record. The digests are those that it gave, on the day that is named.
TEMPLATE = "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["forgetful"].replace(
    "m.content)", "m.content + '?' * loop.last)"
)
RECORDS = [
    *[chat(f"{number}?", "Hm</think>Yes", "And?", "No more") for number in range(12)],
    {"messages": [m | {"weight": 0} for m in chat("Q", "Wrong")["messages"]], "image": "a.png"},
    {
        "messages": [m | {"tool_calls": [{"name": "f"}]} for m in chat("Q", "Call")["messages"]]
        + chat("Q")["messages"]
    },
    {"prompt": "Q", "completion": "Yes"},
]
DAY, INPUT_DIGEST = "2026-12-26", "cf23a4f1ee9f1322"
SAMPLES_DIGEST = "a344347b7217c759529dced2e7114b03f8c717c3fdd2209454d2a2d6d5c84afa-1"


@pytest.fixture
def target(tmp_path):
    make_target("llama").save_pretrained(tmp_path / "target")
    make_tokenizer(TEMPLATE).save_pretrained(tmp_path / "target")
    return tmp_path / "target"


@pytest.mark.parametrize("cache", ["kept", "gone"])
def test_a_run_of_conversations_resumes_with_the_samples_that_it_began_with(
    tmp_path, target, monkeypatch, cache
):
    run, data = RunFolder(tmp_path / "run"), write(tmp_path / "chats.jsonl", RECORDS)
    flags = ["--target", target, "--data", data, "--skip-bad-records", *ONE_AND_ONE]
    with monkeypatch.context() as then:
        then.setattr("dflash_train.data.chat.template.today", lambda: DAY)
        then.setattr("dflash_train.data.chat.template.check_arguments", lambda *_: None)
        assert train(run.path, *flags, "--set", "data.rules=1", "--template-arg", "unread=1", steps=1) == 0
    settings = json.loads(run.settings.read_bytes())["settings"]
    for key in ("rules", "date", "question_column", "answer_column"):
        del settings["data"][key]
    run.settings.write_text(json.dumps({"format_version": 1, "settings": settings}))
    two_days_on = datetime.datetime.fromisoformat(DAY).timestamp() + 2 * 86400
    os.utime(run.settings, (two_days_on, two_days_on))
    monkeypatch.setattr("dflash_train.data.chat.template.today", lambda: "2031-03-04")
    if cache == "gone":
        shutil.rmtree(os.environ["DFLASH_TRAIN_CACHE"])

    moved = target.rename(tmp_path / "moved")
    resume = ["train", "--resume", "--output", str(run.path), "--max-steps", "2", "--target", str(moved)]
    assert cli.main([*resume, "--template-arg", "unread_too=1"]) == 1
    assert cli.main(resume) == 0
    assert run.read_config().data.date == (DAY if cache == "gone" else None)
    assert load_corpus(run.read_config(), make_tokenizer(TEMPLATE), VOCAB_SIZE).fingerprint == SAMPLES_DIGEST


def test_a_regeneration_goes_on_with_the_records_that_it_began_with(tmp_path, target):
    data, output = (
        write(tmp_path / "chats.jsonl", RECORDS),
        write(tmp_path / "out.jsonl", [chat(f"{n}?", "Done", "And?", "Done") for n in range(12)]),
    )
    settings = {
        "target": str(target),
        "input": INPUT_DIGEST,
        "template-arg": {"unread": 1},
        "max-new-tokens": 2,
    }
    write(
        tmp_path / "out.jsonl.resume", json.dumps({"version": 1, **settings, "temperature": 0.0, "seed": 0})
    )
    flags = ["--output", output, "--max-new-tokens", 2, "--template-arg", "unread=1", "--skip-bad-records"]
    assert cli.main(list(map(str, ["regenerate", data, "--target", target, *flags]))) == 0
    records = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [len(record["messages"]) for record in records[11:]] == [4, 2, 4]
