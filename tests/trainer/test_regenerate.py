import json
from collections import Counter
from contextlib import closing

import pytest
import torch

from dflash_train import cli
from dflash_train.data.records import parse_conversation
from dflash_train.data.templating import ChatFormat
from dflash_train.decoding.answers import Answerer, Prompter
from dflash_train.decoding.journal import Journal
from dflash_train.errors import UserError
from tests.trainer.chat_models import chat, greedy, make_target, make_tokenizer, save_target, write

RECORDS = [
    {"id": 0, **chat("Hi")},
    {"id": 1, **chat("A much longer question", "old", "And then?", "old")},
    {"id": 2, "conversations": [{"from": "human", "value": "你好"}, {"from": "gpt", "value": "old"}]},
    {"id": 3, **chat("One", "old", "Two")},
    {"id": 4, **chat("Last")},
]


@pytest.fixture
def regenerate(tmp_path):
    source = write(tmp_path / "in.jsonl", RECORDS)

    def run(*flags, output="out.jsonl", family="llama"):
        target = tmp_path / family
        if not target.exists():
            save_target(target, family)
            write(target / "generation_config.json", '{"do_sample": true, "repetition_penalty": 9.0}')
        command = ["regenerate", source, "--target", target, "--output", tmp_path / output, "--device", "cpu"]
        return cli.main([*map(str, command), "--max-new-tokens", "6", "--batch-size", "2", *flags])

    return run


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_batched_answers_are_the_targets_greedy_ones(tmp_path, regenerate, family):
    assert regenerate(family=family) == 0
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text("utf-8").splitlines()]
    assert [(record["id"], len(record["messages"])) for record in records] == list(enumerate([2, 4, 2, 4, 2]))
    assert records[2].keys() == {"id", "messages"}
    model, tokenizer = make_target(family), make_tokenizer()
    for messages in (record["messages"] for record in records):
        for turn in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            text = tokenizer.decode(greedy(model, prompt, 6))
            assert messages[turn]["content"] == text.split("<|im_end|>")[0].split("</s>")[0]


def test_an_answer_ends_at_a_stop_token_or_is_marked_as_cut():
    model, tokenizer = make_target("llama"), make_tokenizer()
    prompter = Prompter(ChatFormat(tokenizer), context=256, max_new_tokens=4)
    conversations = [parse_conversation(chat(text)) for text in ("Hi", "Something else")]
    tokens = greedy(model, prompter.chat.prompt_ids(conversations[0]), 4)
    model.generation_config.eos_token_id = tokens[2]
    stopped, cut = Answerer(model, tokenizer, prompter, temperature=0)(conversations)
    assert stopped[1] == {"role": "assistant", "content": tokenizer.decode(tokens[:2])}
    assert cut[1]["finish_reason"] == "length"


@pytest.mark.parametrize("lines", [0, 2, 3, 5])
def test_a_stopped_job_continues_to_the_same_file(tmp_path, regenerate, monkeypatch, lines):
    assert regenerate("--temperature", "1") == 0
    whole = (tmp_path / "out.jsonl").read_bytes()
    write(tmp_path / "out.jsonl", b"".join(whole.splitlines(keepends=True)[:lines]) + b'{"id": 9, "mess')
    asked, answer = [], Answerer.__call__
    monkeypatch.setattr(Answerer, "__call__", lambda self, batch: asked.extend(batch) or answer(self, batch))
    assert regenerate("--temperature", "1") == 0
    assert (tmp_path / "out.jsonl").read_bytes() == whole
    assert len(asked) == {0: 5, 2: 3, 3: 3, 5: 0}[lines]


def test_out_of_memory_names_the_batch_size_and_a_smaller_one_continues(tmp_path, regenerate, capsys):
    answer = Answerer.__call__

    def fails_later(self, batch):
        if self.counts:
            raise torch.OutOfMemoryError
        return answer(self, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Answerer, "__call__", fails_later)
        assert regenerate("--batch-size", "3") == 1
    assert "lower --batch-size" in capsys.readouterr().err
    assert regenerate() == regenerate(output="unbroken.jsonl") == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


def test_other_files_and_other_jobs_are_left_alone(tmp_path, regenerate, capsys):
    write(tmp_path / "notes.txt", "no final newline")
    assert regenerate() == 0
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert regenerate(output="notes.txt") == regenerate(output="in.jsonl") == 1
    assert regenerate("--max-new-tokens", "7") == 1
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
    write(tmp_path / "in.jsonl", RECORDS[::-1])
    assert regenerate() == 1
    errors = capsys.readouterr().err
    for cause in ("notes.txt exists", "one of the input files", "max-new-tokens = 6, not 7", "with input ="):
        assert cause in errors


def test_two_jobs_cannot_share_a_file(tmp_path):
    with closing(Journal(tmp_path / "out", {})), pytest.raises(UserError, match="another process"):
        Journal(tmp_path / "out", {})


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, 2], "loss_mask": [1, 1]}, "the record has token ids"),
        ({"messages": [{"role": "system", "content": "S"}]}, "it has no question"),
        (chat("Q", "A", "\ud83d"), "the text holds half of a surrogate pair"),
        (chat("x" * 300), "its prompt has 319 tokens"),
    ],
)
def test_a_bad_record_stops_the_job_before_it_starts(tmp_path, regenerate, capsys, record, cause):
    write(tmp_path / "in.jsonl", f"{json.dumps(RECORDS[0])}\n{json.dumps(record)}")
    assert regenerate() == 1
    assert not (tmp_path / "out.jsonl").exists()
    assert regenerate("--skip-bad-records") == 0
    assert len((tmp_path / "out.jsonl").read_bytes().splitlines()) == 1
    assert capsys.readouterr().err.count(f"in.jsonl:2: {cause}") == 2


def test_tool_calls_stay_and_an_overlong_conversation_ends_early():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}
    messages = [
        *chat("Q")["messages"],
        call,
        {"role": "tool", "content": "T"},
        *chat("", "old")["messages"][1:],
    ]
    conversation = parse_conversation({"messages": messages + chat("x" * 200, "old")["messages"]})
    counts, new = Counter(), {"role": "assistant", "content": "new"}
    rewrite = Prompter(ChatFormat(make_tokenizer()), 128, None).rewrite(conversation, counts)
    next(rewrite)
    with pytest.raises(StopIteration) as finished:
        rewrite.send(new)
    assert finished.value.value == [*messages[:3], new]
    assert counts == {"kept": 1, "shortened": 1}
