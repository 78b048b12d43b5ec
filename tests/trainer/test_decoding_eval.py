"""From `train` through the exported folder to `eval`."""

import json
import re
import shutil

import pytest

from dflash_train import cli
from tests.trainer.chat_models import chat, greedy, make_target, save_target, write

BLOCK = 8
PROMPTS = [[5, 80, 33, 7], [120, 9, 64, 200, 17, 3], [42, 41]]


def overfit(folder, family):
    """Trains on the target's own answers to PROMPTS until the drafter has them by heart."""
    model = make_target(family)
    records = [
        {"input_ids": prompt + greedy(model, prompt, 25), "loss_mask": [0] * len(prompt) + [1] * 25}
        for prompt in PROMPTS
    ]
    data = write(folder / "greedy.jsonl", records)
    others = [{key: values[1:] for key, values in record.items()} for record in records]
    others = write(folder / "others.jsonl", others)
    command = ["train", "--preset", "tiny", "--target", save_target(folder / "target", family)]
    command += ["--data", data, "--held-out", others, "--output", folder / "run", "--max-steps", 80]
    command += ["--target-devices", "cpu", "--drafter-devices", "cpu", "--compile-mode", "none"]
    command += ["--no-threadsafe"]
    for setting in (
        f"drafter.block_size={BLOCK}",
        "drafter.sliding_window=12",
        "train.batch_size=3",
        "train.learning_rate=8e-3",
        "runtime.row_anchors=72",
        "output.eval_every=0",
        "output.plot=false",
        "output.tensorboard=false",
        f"data.cache_dir={folder / 'cache'}",
    ):
        command += ["--set", setting]
    assert cli.main(list(map(str, command))) == 0
    return folder / "run"


@pytest.fixture(scope="module")
def llama_run(tmp_path_factory):
    return overfit(tmp_path_factory.mktemp("llama"), "llama")


def command(run, *flags):
    return ["eval", "--run", str(run), "--device", "cpu", *map(str, flags)]


def evaluate(capsys, run, *flags):
    capsys.readouterr()
    assert cli.main(command(run, "--json", *flags)) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3.5"])
def test_an_overfitted_drafter_has_most_of_its_block_accepted(request, tmp_path, capsys, family):
    # A label, position or tap that is off by one between training and decoding leaves this near 1.
    run = request.getfixturevalue("llama_run") if family == "llama" else overfit(tmp_path, family)
    result = evaluate(capsys, run, "--data", run.parent / "greedy.jsonl")
    print(f"{family}: acceptance length {result['acceptance_length']:.2f} of {BLOCK}")
    assert result["acceptance_length"] >= 0.75 * BLOCK
    assert result["matches_greedy"] is True
    assert (result["prompts"], len(result["acceptance_by_position"])) == (3, BLOCK - 1)
    assert result["tokens"] > 60


def test_a_static_cache_gives_the_same_rounds(llama_run, capsys):
    data = ["--data", llama_run.parent / "greedy.jsonl"]
    growing, static = (evaluate(capsys, llama_run, *data, *flags) for flags in ([], ["--cache", "static"]))
    assert (growing["cache"], static["cache"]) == ("growing", "static")
    for key in ("acceptance_by_position", "rounds", "tokens", "matches_greedy"):
        assert static[key] == growing[key]


def test_a_fault_is_shown_with_its_place_and_logit_gap(llama_run, capsys, monkeypatch):
    monkeypatch.setattr("dflash_train.evaluate.sessions.TargetSession.keep", lambda self, count: None)
    assert cli.main(command(llama_run, "--untrained", "--max-prompts", 1)) == 1
    shown = capsys.readouterr().out
    assert re.search(r"1 of them by a FAULT.*\n  prompt 1, token \d+: logit gap .*: FAULT", shown)


def test_an_untrained_drafter_scores_about_one(llama_run, capsys):
    result = evaluate(capsys, llama_run, "--untrained")
    assert 1 <= result["acceptance_length"] < 1.2
    assert result["matches_greedy"] is True


def test_the_held_out_samples_are_the_default_and_the_report_is_readable(llama_run, capsys):
    assert cli.main(command(llama_run, "--max-prompts", 2, "--max-new-tokens", 5)) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "10 tokens for 2 prompts" in shown
    assert "matches greedy: yes" in shown


def test_prompts_may_be_conversations_with_or_without_answers(llama_run, tmp_path, capsys):
    results = []
    for record in (chat("Hi"), chat("Hi", "Some answer", "More", "Another")):
        result = evaluate(
            capsys, llama_run, "--data", write(tmp_path / "data", [record]), "--max-new-tokens", 40
        )
        results.append((result["tokens"], result["rounds"]))
    assert results[0] == results[1]


def test_each_category_and_range_of_lengths_gets_the_figures_of_its_prompts_alone(
    llama_run, tmp_path, capsys
):
    known = {"input_ids": PROMPTS[0], "loss_mask": [0] * 4, "Category": "known", "topic": "a\n\x1b[2J"}
    long = {"input_ids": list(range(128)), "loss_mask": [0] * 128}
    first, second = write(tmp_path / "a.jsonl", [long, known]), write(tmp_path / "b.jsonl", [known])
    flags = ["--max-new-tokens", 9, "--data"]
    result, alone = (evaluate(capsys, llama_run, *flags, *files) for files in ([first, second], [second]))
    by_category, by_length = (
        [(group["name"], group["prompts"], group["acceptance_length"]) for group in result[key]]
        for key in ("by_category", "by_prompt_length")
    )
    high = alone["acceptance_length"]
    low = pytest.approx(3 * result["acceptance_length"] - 2 * high)
    assert by_category == [("a.jsonl", 1, low), ("known", 2, high)]
    assert by_length == [("1-127", 2, high), ("128-511", 1, low)]
    assert high > result["acceptance_length"]

    assert cli.main(command(llama_run, "--category-column", "topic", *flags, first)) == 0
    shown = capsys.readouterr().out
    assert re.search(rf"category .*\n\(none\) +1 .*x\na \\x1b\[2J +1 +{high:.2f} .*\n\nprompt tokens", shown)
    assert cli.main(command(llama_run, "--category-column", "tpic", *flags, first)) == 1
    assert "no prompt has anything under 'tpic'" in capsys.readouterr().err


def test_a_prompt_too_long_for_the_target_is_named_or_skipped(llama_run, tmp_path, capsys):
    data = write(tmp_path / "data", [chat("x" * 300), chat("x" * 230)])
    assert cli.main(command(llama_run, "--data", data)) == 1
    assert "data:1: its prompt has 319 tokens" in capsys.readouterr().err
    result = evaluate(capsys, llama_run, "--data", data, "--skip-bad-records")
    assert (result["prompts"], result["tokens"]) == (1, 256 - 249)


def test_a_folder_without_a_run_or_a_drafter_is_refused(llama_run, tmp_path, capsys):
    assert cli.main(command(tmp_path)) == 1
    assert "holds no run" in capsys.readouterr().err
    shutil.copy(llama_run / "run.json", tmp_path)
    assert cli.main(command(tmp_path)) == 1
    assert "--resume" in capsys.readouterr().err
