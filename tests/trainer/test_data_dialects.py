"""Files as common tools save them are read rightly, and whatever is not read is named."""

import csv
import gzip
import io
import json
import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from dflash_train.data.cache import prepare
from dflash_train.data.chat.template import Template
from dflash_train.data.files.entries import MAX_RECORD_SIZE
from dflash_train.data.rules import Rules
from dflash_train.errors import UserError
from tests.trainer.chat_models import VOCAB_SIZE, chat, load, make_tokenizer, write
from tests.trainer.templates import TEMPLATES, tokenizer_for, trained_answers, turns

ASKED, ANSWER = chat("Why blue?", "Scattering.")["messages"]
PLAIN = {"messages": [ASKED, ANSWER]}
THOUGHT = {"messages": [ASKED, ANSWER | {"reasoning_content": "Short waves."}]}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
REPLY = {"choices": [{"message": ANSWER, "finish_reason": "stop"}, {"message": {"content": "No idea."}}]}
FORMATTED = "<|im_start|>user:Why blue?<|im_end|><|im_start|>assistant:"


def read(path, template="switched", **settings):
    settings = {"max_length": 256, "vocab_size": VOCAB_SIZE} | settings
    return prepare(path, tokenizer_for(template), **settings)


def assert_reads_as(path, records, template="switched"):
    found, expected = read(path, template), read(write(path.with_name("expected"), records), template)
    assert trained_answers(found) == trained_answers(expected)
    assert found.report.notes() == []


def table(*rows, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue()


def with_parts(*parts, **fields):
    return {"messages": [ASKED, {"role": "assistant", "content": list(parts), **fields}]}


REPLY_PART = {"type": "text", "text": "Scattering."}
RECORDS = {
    "a response to an open question": (
        chat("Hi", "Hello", "Why blue?") | {"response": "Scattering."},
        chat("Hi", "Hello", "Why blue?", "Scattering."),
    ),
    "a reasoning part": (with_parts({"type": "reasoning", "text": "Short waves."}, REPLY_PART), THOUGHT),
    "a thinking part": (with_parts({"type": "thinking", "thinking": "Short waves."}, REPLY_PART), THOUGHT),
    "a part marked as thought": (with_parts({"thought": True, "text": "Short waves."}, REPLY_PART), THOUGHT),
    "a reasoning column": (
        {"query": "Why blue?", "reasoning": "Short waves.", "answer": "Scattering."},
        THOUGHT,
    ),
    "a proxy's log": ({"id": 7, "request": {"model": "m", "messages": [ASKED]}, "response": REPLY}, PLAIN),
    "a log with bodies as text": (
        {"request": {"body": json.dumps({"messages": [ASKED]})}, "response": {"body": json.dumps(REPLY)}},
        PLAIN,
    ),
    "a stop token that is spelt out": ({"prompt": "Why blue?", "completion": "Scattering.<|im_end|>"}, PLAIN),
    "a system prompt in parts": (
        PLAIN | {"system": [{"type": "text", "text": "Be brief."}]},
        PLAIN | {"system": "Be brief."},
    ),
    "labels and padding": (
        {"input_ids": [9, 8, 7, 6, 0], "attention_mask": [1, 1, 1, 1, 0], "labels": [-100, -100, 7, 6, -100]},
        {"input_ids": [9, 8, 7, 6], "loss_mask": [0, 0, 1, 1]},
    ),
    "padding on the left": (
        {"input_ids": [0, 8, 7, 6], "attention_mask": [0, 1, 1, 1], "completion_mask": [0, 0, 1, 1]},
        {"input_ids": [8, 7, 6], "loss_mask": [0, 1, 1]},
    ),
    "bookkeeping": (PLAIN | {"id": "a-1", "source": "my/set", "metadata": {"by": "a b c d e f"}}, PLAIN),
}


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_reads_as_its_plain_form(tmp_path, name):
    record, plain = RECORDS[name]
    assert_reads_as(write(tmp_path / "data.jsonl", [record]), [plain])


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    "rows",
    [
        [("", "question", "answer"), (0, "Why blue?", "Scattering.")],
        [("Unnamed: 0", "question", "answer"), (0, "Why blue?", "Scattering.")],
        [("prompt", "completion"), ([ASKED], [ANSWER])],
        [("prompt", "completion"), (f" {[ASKED]} ", f" {json.dumps([ANSWER])} ")],
        [("```csv",), ("", "question", "answer"), (0.0, "Why blue?", "Scattering."), ("```",)],
        [("", "messages"), (0, [ASKED, ANSWER])],
        [("messages",), (f"[{ASKED}\n {ANSWER}]",)],  # As NumPy prints an array.
    ],
)
def test_a_table_from_pandas(tmp_path, rows, separator):
    assert_reads_as(write(tmp_path / "data.csv", table(*rows, separator=separator)), [PLAIN])


@pytest.mark.parametrize("answer", ["[{'a': 1}, {'b': 2}]", "{'from': 'Paris'}", json.dumps(ANSWER)])
def test_text_that_only_looks_like_messages_stays_text(tmp_path, answer):
    texts = "Sort [2, 1]", answer
    assert_reads_as(write(tmp_path / "data.csv", table(("prompt", "response"), texts)), [chat(*texts)])


def test_parquet_whose_messages_are_marked_as_json(tmp_path):
    texts = pyarrow.array(map(json.dumps, THOUGHT["messages"]), pyarrow.json_())
    messages = pyarrow.ListArray.from_arrays([0, 2], texts)
    pyarrow.parquet.write_table(pyarrow.table({"messages": messages}), tmp_path / "data.parquet")
    assert_reads_as(tmp_path / "data.parquet", [THOUGHT])


def test_a_folder_from_save_to_disk_stands_for_its_train_split(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"test": [chat("Other", "Unseen")], "train": [PLAIN, THOUGHT]}
    splits = {name: datasets.Dataset.from_list(records) for name, records in splits.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    for folder in ("set", "set/train"):
        assert_reads_as(tmp_path / folder, [PLAIN, THOUGHT])


def test_each_body_of_a_batch_file_is_a_prompt():
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions"}
    for body in ({"messages": [ASKED]}, {"prompt": "Why blue?"}):
        assert Rules().conversation(line | {"body": body | {"max_tokens": 9}}).messages == [ASKED]


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"question": "Which?", "choices": ["Red", "Blue"], "answer": 1}, "the column 'choices'"),
        ({"prompt": "Say it in French", "source": "The sky is blue today", "output": "Oui"}, "'source'"),
        (PLAIN | {"response": "A note"}, "the column 'response'"),
        (PLAIN | {"": "no row number"}, "the column ''"),
        ({"system": "A", "messages": [{"role": "system", "content": "B"}, ASKED, ANSWER]}, "'system'"),
        ({"text": "Plain words", "system": "Be brief."}, "the column 'system'"),
        ({"messages": [ASKED | {"attachment": "a.txt"}, ANSWER]}, "the key 'attachment' of a message"),
        (with_parts({"type": "thinking", "text": "A"}, REPLY_PART, reasoning="B"), "a part with reasoning"),
        ({"text": FORMATTED + "Scattering.<|im_end|>"}, "all of each is trained, its questions too"),
    ],
)
def test_what_is_not_read_is_named_also_from_the_cache(tmp_path, record, named):
    path = write(tmp_path / "data.jsonl", [PLAIN, record])
    for _ in range(2):
        (note,) = read(path).report.notes()
        assert named in note


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": FORMATTED, "completion": "Yes<|im_end|>"}, "in a chat template already"),
        ({"prompt": "Why?<|im_end|><|im_start|>assistant:", "completion": "Yes"}, "in a chat template"),
        ({"prompt": "[INST] Why? [/INST]", "completion": "Yes"}, "in a chat template already"),
        ({"prompt": "Why?", "completion": json.dumps([ANSWER])[:-5]}, "damaged or cut short"),
        ({"input_ids": [9, 8], "labels": [9, 8], "attention_mask": [None, 1]}, "only 0 and 1"),
        ({"input_ids": [9, 8, 7], "labels": [8, 7, -100]}, "do not shift them"),
        (with_parts({"type": "citation", "text": "A book"}), "a part has type 'citation'"),
        (with_parts(REPLY_PART, weight=0.5), "with --round-weights"),
        ({"request": {"messages": [ASKED]}, "response": {"error": "busy"}}, "has no choices"),
    ],
)
def test_a_record_that_would_be_misread_is_bad(tmp_path, record, cause):
    with pytest.raises(UserError, match=f"data:1: .*{cause}"):
        read(write(tmp_path / "data", [record]), "tools")


def test_other_weights_count_as_one_if_that_is_asked_for(tmp_path):
    path = write(tmp_path / "data", [with_parts(REPLY_PART, weight=0.5)])
    assert len(read(path, rules=Rules(rounds_weights=True))) == 1


@pytest.mark.parametrize("template", ["switched", "tools"])
@pytest.mark.parametrize("max_length", [30, 45, 128, 1000])
def test_every_answer_is_trained_or_counted(tmp_path, template, max_length):
    answer = ANSWER | ({"reasoning_content": "Short waves."} if template == "switched" else {})
    records = [{"messages": [ASKED, answer] * 30}, {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}]
    dataset = read(write(tmp_path / "data", records), template, max_length=max_length)
    past = sum(int(remark.split()[0]) for remark in dataset.report.remarks if "past the max" in remark)
    assert len(trained_answers(dataset)) + dataset.report.unusable + past == 31


def test_a_template_that_closes_no_turn_gets_the_stop_token_of_the_generation_config(tmp_path):
    tokenizer = make_tokenizer(turns("m.content").replace("<|im_end|>", ""))
    tokenizer.generation_stops = tokenizer.convert_tokens_to_ids(["</s>", "<|im_start|>"])
    ((_, answer),) = trained_answers(load(tmp_path, [PLAIN], tokenizer))
    assert tokenizer.decode(answer) == "Scattering.<|im_start|>"


def test_a_file_has_one_private_cache_entry_whatever_its_name_and_time(tmp_path):
    path = write(tmp_path / "data", [PLAIN])
    for moment in range(3):
        path = path.rename(tmp_path / f"data-{moment}")
        os.utime(path, (moment, moment))
        read(path, cache_dir=tmp_path / "cache")
    (entry,) = (path for path in (tmp_path / "cache").iterdir() if path.is_dir())
    assert [path.stat().st_mode & 0o077 for path in (entry, *entry.iterdir())] == [0] * 4


@pytest.mark.parametrize("cell", ["a" * 100, '"' + "a" * 99 + "\n"], ids=["one line", "many lines"])
def test_a_table_with_an_oversized_row_is_refused_unread(tmp_path, cell):
    piece = gzip.compress((cell.lstrip('"') * 10_000).encode())
    path = write(tmp_path / "data.csv.gz", gzip.compress(f"prompt,response\n{cell}".encode()) + piece * 500)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="larger than the limit"):
            list(Rules().read(path))
        assert tracemalloc.get_traced_memory()[1] < 20 * MAX_RECORD_SIZE
    finally:
        tracemalloc.stop()


def test_parquet_is_not_unpacked_a_whole_batch_of_large_rows_at_a_time(tmp_path, monkeypatch):
    size = 2 * MAX_RECORD_SIZE
    monkeypatch.setattr("dflash_train.data.files.tables._BATCH_BYTES", 2 * size)
    texts, path = pyarrow.DictionaryArray.from_arrays([0] * 64, ["a" * size]), tmp_path / "data.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, compression="zstd", store_schema=False)
    before, entries = pyarrow.total_allocated_bytes(), Rules().read(path)
    assert "larger than the limit" in str(next(entries).value)
    assert pyarrow.total_allocated_bytes() - before < 16 * size


def test_tool_calls_past_the_maximum_length_are_not_rendered(tmp_path, monkeypatch):
    rendered, render = [], Template.__call__
    monkeypatch.setattr(Template, "__call__", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    work = []
    for calls in (20, 400):
        messages = [ASKED, *[CALL, {"role": "tool", "content": "Done"}] * calls]
        load(tmp_path, [{"messages": messages}], make_tokenizer(TEMPLATES["tools"]), max_length=64)
        work.append(sum(rendered))
        rendered.clear()
    assert work[0] == work[1]


TOOL = {"name": "f", "parameters": {}}
PARTS = [m | {"content": [{"type": "text", "value": m["content"]}]} for m in (ASKED, ANSWER)]
SHAPES = {
    "alpaca.json": (
        json.dumps([{"instruction": "Why", "input": "blue?", "output": "So.", "history": [["A", "Be"]]}]),
        chat("A", "Be", "Why\nblue?", "So."),
    ),
    "completion.jsonl": ([{"prompt": "Why blue?", "completion": "Scattering."}], PLAIN),
    "lists.jsonl": ([{"prompt": [ASKED], "completion": [ANSWER]}], PLAIN),
    "questions.jsonl": (
        [{"question": "2 + 2?", "answer": "<<2+2=4>>\n#### 4"}],
        chat("2 + 2?", "<<2+2=4>>\n#### 4"),
    ),
    "pairs.csv": (table(("prompt", "response"), ('Say "a", b', "a\nb")), chat('Say "a", b', "a\nb")),
    "text.jsonl": ([{"text": "ab"}], {"input_ids": make_tokenizer().encode("ab"), "loss_mask": [1, 1]}),
    "sharegpt.json": (
        [
            {
                "conversations": [
                    {"from": "human", "value": "Why blue?"},
                    {"from": "function_call", "value": '{"name": "f", "arguments": {}}'},
                ],
                "tools": json.dumps([TOOL]),
            }
        ],
        {"messages": [ASKED, CALL], "tools": [{"type": "function", "function": TOOL}]},
    ),
    "parts.jsonl": ([{"messages": [m | {"loss_weight": float(n)} for n, m in enumerate(PARTS)]}], PLAIN),
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_usual_shapes_leave_nothing_unread(tmp_path, name):
    content, plain = SHAPES[name]
    assert_reads_as(write(tmp_path / name, content), [plain], "tools")
