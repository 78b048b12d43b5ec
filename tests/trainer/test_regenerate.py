import json
import re
from collections import Counter
from contextlib import closing

import pytest
import torch

from dflash_train import cli
from dflash_train.data.chat.templating import ChatFormat
from dflash_train.data.rules import Rules
from dflash_train.errors import UserError
from dflash_train.inference.batches import BatchEngine
from dflash_train.inference.continuous import ContinuousEngine
from dflash_train.inference.pool import Pool
from dflash_train.regenerate.answers import Answerer, Prompter
from dflash_train.regenerate.journal import Journal
from tests.trainer.chat_models import (
    CHATML,
    chat,
    greedy,
    make_target,
    make_tokenizer,
    save_target,
    write,
)
from tests.trainer.runs import on_call
from tests.trainer.templates import TEMPLATES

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


def answered(model, answerer, conversations):
    tasks = (answerer.task(*numbered) for numbered in enumerate(conversations))
    return [messages for batch in Pool([BatchEngine(model)]).run(tasks) for messages in batch]


def test_an_answer_ends_at_a_stop_token_or_is_marked_as_cut():
    model, tokenizer = make_target("llama"), make_tokenizer()
    prompter = Prompter(ChatFormat(tokenizer), context=256, max_new_tokens=4)
    conversations = [Rules().conversation(chat(text)) for text in ("Hi", "Something else")]
    tokens = greedy(model, prompter.chat.prompt_ids(conversations[0]), 4)
    stopped, cut = answered(model, Answerer(prompter, {tokens[2]}), conversations)
    assert (stopped[1]["content"], stopped[1]["token_ids"]) == (tokenizer.decode(tokens[:2]), tokens[:3])
    assert "finish_reason" not in stopped[1]
    assert cut[1]["finish_reason"] == "length"


@pytest.mark.parametrize("lines", [0, 2, 3, 5])
def test_a_stopped_job_continues_to_the_same_file(tmp_path, regenerate, capsys, lines):
    assert regenerate("--temperature", "1") == 0
    whole = (tmp_path / "out.jsonl").read_bytes()
    write(tmp_path / "out.jsonl", b"".join(whole.splitlines(keepends=True)[:lines]) + b'{"id": 9, "mess')
    assert regenerate("--temperature", "1", "--batch-size", "3", "--device", "cpu,cpu") == 0
    assert (tmp_path / "out.jsonl").read_bytes() == whole
    generated = re.findall(r"(\d) answer\(s\) generated", capsys.readouterr().err)
    assert generated == {0: ["7", "7"], 2: ["7", "4"], 3: ["7", "3"], 5: ["7"]}[lines]


def test_out_of_memory_names_the_batch_size_and_a_smaller_one_continues(tmp_path, regenerate, capsys):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, ContinuousEngine, "_launch", 16, out_of_memory)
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
    write(tmp_path / "in.jsonl", [chat("Another"), *RECORDS[1:]])
    assert regenerate() == 1
    errors = capsys.readouterr().err
    for cause in (
        "notes.txt exists",
        "one of the input files",
        "max-new-tokens = 6, not 7",
        "jsonl:1 answers no",
    ):
        assert cause in errors


def test_a_job_goes_by_the_content_of_its_target_and_not_by_its_place(tmp_path, regenerate, capsys):
    assert regenerate("--limit", "2") == 0
    moved = (tmp_path / "llama").rename(tmp_path / "moved")
    assert regenerate("--limit", "3", "--target", str(moved)) == 0
    before, model = (tmp_path / "out.jsonl").read_bytes(), make_target("llama")
    assert len(before.splitlines()) == 3
    make_tokenizer(CHATML.replace("m.content", "m.content + ' '")).save_pretrained(moved)
    assert regenerate("--target", str(moved)) == 1
    assert "the chat template or the tokenizer has changed" in capsys.readouterr().err
    model.lm_head.weight[0, 0] += 1
    model.save_pretrained(moved)
    assert regenerate("--target", str(moved)) == 1
    assert "was started with another target: its weights" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_lines_that_were_deleted_or_reordered_are_neither_lost_nor_doubled(tmp_path, regenerate):
    write(tmp_path / "in.jsonl", [*RECORDS, *[chat("Same")] * 2])
    assert regenerate() == 0
    lines = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    write(tmp_path / "out.jsonl", b"".join(lines[number] for number in (6, 4, 0, 3)))
    assert regenerate() == 0
    assert sorted((tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)) == sorted(lines)


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
@pytest.mark.parametrize("at_once", [True, False])
def test_a_target_that_gives_nan_is_an_error(tmp_path, regenerate, capsys, family, at_once):
    model, tokenizer = make_target(family), make_tokenizer()
    if at_once:
        model.model.norm.weight[0] = torch.nan
    else:
        model.model.embed_tokens.weight[tokenizer.encode("<|im_start|>")] = torch.nan
    model.save_pretrained(tmp_path / family)
    tokenizer.save_pretrained(tmp_path / family)
    assert regenerate(family=family) == 1
    assert "logits that are not finite" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == b""


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_the_least_top_p_leaves_only_the_likeliest_token(tmp_path, regenerate, family):
    outputs = {"greedy": [], "cut": ["--temperature", "1", "--top-p", "1e-6"], "free": ["--temperature", "1"]}
    for name, flags in outputs.items():
        assert regenerate(*flags, "--limit", "3", output=name, family=family) == 0
    greedy_text, cut, free = ((tmp_path / name).read_bytes() for name in outputs)
    assert greedy_text == cut != free


def test_tools_and_their_calls_reach_the_output_from_any_shape(tmp_path, regenerate):
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    messages = [*chat("Q")["messages"], {"role": "assistant", "content": "", "tool_calls": [call]}]
    record = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    write(tmp_path / "in.jsonl", [record, {"body": record | chat("Next")}])
    template = write(tmp_path / "tools.jinja", TEMPLATES["tools"])
    assert regenerate("--chat-template", str(template)) == regenerate("--chat-template", str(template)) == 0
    kept, answered = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert (kept, answered["tools"], len(answered["messages"])) == (record, record["tools"], 2)


def test_two_jobs_cannot_share_a_file(tmp_path):
    with (
        closing(Journal(tmp_path / "out", lambda earlier: {})),
        pytest.raises(UserError, match="another process"),
    ):
        Journal(tmp_path / "out", lambda earlier: {})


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
    conversation = Rules().conversation({"messages": messages + chat("x" * 200, "old")["messages"]})
    counts, new = Counter(), {"role": "assistant", "content": "new"}
    rewrite = Prompter(ChatFormat(make_tokenizer()), 128, None).rewrite(conversation, counts)
    next(rewrite)
    with pytest.raises(StopIteration) as finished:
        rewrite.send(new)
    assert finished.value.value == [*messages[:3], new]
    assert counts == {"kept": 1, "shortened": 1}


def test_other_shapes_come_out_as_messages_and_an_answer_of_weight_zero_stays(tmp_path, regenerate):
    weighted = chat("Q1", "wrong", "Check that", "old")
    weighted["messages"][1]["weight"] = 0
    write(tmp_path / "in.jsonl", [{"id": 1, "prompt": "Q", "chosen": "old", "rejected": "old"}, weighted])
    assert regenerate() == 0
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert first.keys() == {"id", "messages"}
    assert second["messages"][:3] == weighted["messages"][:3]
    assert "token_ids" in first["messages"][1].keys() & second["messages"][3].keys()


def test_a_log_file_gets_lines_of_progress(regenerate, monkeypatch, capsys):
    monkeypatch.setattr("dflash_train.display._SECONDS_BETWEEN_LINES", 0)
    assert regenerate() == 0
    assert re.search(r"5 of 5 conversations, [\d,]+ tokens/s, about 0:00:00 left", capsys.readouterr().err)


@pytest.fixture
def invent(tmp_path):
    """With a target that writes only "a", "A", "b" and the end of a turn, so that its questions repeat."""
    model, tokenizer = make_target("llama"), make_tokenizer()
    model.model.embed_tokens.weight[:, 0] = 100
    model.lm_head.weight.zero_()[tokenizer.convert_tokens_to_ids(["a", "A", "b", "<|im_end|>"]), 0] = 10
    model.save_pretrained(tmp_path / "target")
    tokenizer.save_pretrained(tmp_path / "target")
    flags = ["--target", str(tmp_path / "target"), "--output", str(tmp_path / "out.jsonl"), "--device", "cpu"]
    return lambda *more: cli.main(["regenerate", *flags, "--max-new-tokens", "3", *more])


def test_invented_questions_differ_are_answered_and_survive_a_stop(tmp_path, invent, capsys):
    flags = ["--invent", "20", "--invent-start", "", "--invent-start", "Why "]
    assert invent(*flags) == 0
    assert re.search(r"[1-9]\d* repeated", capsys.readouterr().err)
    whole = (tmp_path / "out.jsonl").read_bytes()
    pairs = [json.loads(line)["messages"] for line in whole.splitlines()]
    questions = {question["content"].lower() for question, _ in pairs}
    assert len(questions) == len(pairs) == 20
    assert {re.sub("[ab]", "", question) for question in questions} == {"", "why"}
    assert all(answer["token_ids"] for _, answer in pairs)

    (tmp_path / "out.jsonl").unlink()
    begun = tmp_path / "out.jsonl.questions"
    begun.write_bytes(begun.read_bytes()[:500])
    assert invent(*flags, "--batch-size", "5") == 0
    assert (tmp_path / "out.jsonl").read_bytes() == whole


def test_inventing_ends_when_nothing_new_comes(invent, monkeypatch, capsys):
    monkeypatch.setattr("dflash_train.regenerate.invention._MOST_FAILURES_IN_A_ROW", 2)
    assert invent("--invent", "500") == invent() == 1
    errors = capsys.readouterr().err
    assert "no new one" in errors and "either data files or --invent" in errors


def test_a_conversation_ends_at_an_answer_that_the_template_cannot_go_on_from():
    template = (
        "{{ raise_exception('no') if messages | length > 2 and messages[1].content != 'Yes.' }}" + CHATML
    )
    model, tokenizer = make_target("llama"), make_tokenizer(template)
    answerer = Answerer(Prompter(ChatFormat(tokenizer), 256, 2), set())
    (messages,) = answered(model, answerer, [Rules().conversation(chat("Q1", "old", "Q2"))])
    assert (len(messages), answerer.counts["refused"]) == (2, 1)
