"""No record is both trained on and held out, by any route."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_train import cli
from dflash_train.corpus import load_corpus
from dflash_train.errors import UserError
from tests.trainer.chat_models import THINKING, VOCAB_SIZE, chat, make_tokenizer, save_target, write
from tests.trainer.runs import ONE_AND_ONE, tiny_config, train

TOKENIZER = make_tokenizer(THINKING)


def numbered(numbers):
    return [chat(f"Is {number} odd?", f"Maybe {number} is") for number in numbers]


def corpus(files, held_out=None):
    given = [f"data.held_out_files={held_out}"] if held_out else []
    return load_corpus(tiny_config(f"data.files={files}", *given), TOKENIZER, VOCAB_SIZE)


def questions(subset):
    texts = (TOKENIZER.decode(subset[index].input_ids) for index in range(len(subset)))
    return {text.partition("<|im_end|>")[0] for text in texts}


@settings(max_examples=10)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=10, max_size=20), st.randoms())
def test_repeats_and_longer_forms_of_a_conversation_stay_on_one_side(tmp_path_factory, copies, random):
    records = [
        chat(f"Is {number} odd?", "Maybe", *["And?", "No"] * turns)
        for number, lengths in enumerate(copies)
        for turns in lengths
    ]
    data = tmp_path_factory.mktemp("data") / "data"
    found, shuffled = (
        corpus(write(data, order)) for order in (records, random.sample(records, len(records)))
    )
    assert questions(found.held_out) == questions(shuffled.held_out) != set()
    assert not questions(found.held_out) & questions(found.train)
    assert len(found.held_out) + len(found.train) == len(found.train.dataset)


def test_a_greeting_that_opens_every_conversation_does_not_make_them_one(tmp_path):
    found = corpus(write(tmp_path / "data", [chat("Hi", "Hello", f"{n}?", "Yes") for n in range(40)]))
    # Four records, of two samples each, are held out. With them goes the sample that all records share.
    assert (len(found.train), len(found.held_out)) == (36, 8)


def test_a_held_out_file_in_the_training_folder_is_left_out(tmp_path):
    (folder := tmp_path / "chats").mkdir()
    write(folder / "train.jsonl", numbered(range(50)))
    found = corpus(folder, write(folder / "test.jsonl", numbered(range(50, 60))))
    assert (len(found.train), len(found.held_out)) == (50, 10)
    assert "Left 10 sample(s) out of training" in found.notes[-1]
    with pytest.raises(UserError, match="every training sample is also held out"):
        corpus(folder, folder)


def test_a_held_out_record_is_known_in_another_shape_or_with_another_answer(tmp_path):
    data = write(tmp_path / "data", numbered(range(5)))
    ids, mask = corpus(data).train[2]
    others = [
        {"prompt": "Is 0 odd?", "completion": "Maybe 0 is"},
        chat("Is 1 odd?", "It is"),
        {"input_ids": ids.tolist(), "loss_mask": mask.tolist()},
    ]
    assert len(corpus(data, write(tmp_path / "others", others)).train) == 2


def test_eval_takes_the_runs_own_held_out_samples_or_none(tmp_path, capsys):
    data, run = write(tmp_path / "data", numbered(range(30))), tmp_path / "run"
    assert (
        train(run, "--target", save_target(tmp_path / "target"), "--data", data, *ONE_AND_ONE, steps=1) == 0
    )
    command = ["eval", "--run", str(run), "--device", "cpu", "--max-new-tokens", "2", "--json"]
    assert cli.main(command) == 0
    assert json.loads(capsys.readouterr().out)["prompts"] == 3
    card = (run / "drafter/README.md").read_bytes()
    write(data, numbered(range(60)))
    assert cli.main(command) == cli.main([*command, "--checkpoint", "latest"]) == 1
    assert capsys.readouterr().err.count("no longer what this drafter was trained on") == 2
    assert (run / "drafter/README.md").read_bytes() == card
