"""The shapes that public data sets have, each with its right reading."""

import json
import sys

import pytest

from dflash_train import cli
from dflash_train.corpus import load_corpus
from dflash_train.data.cache import prepare
from dflash_train.data.records.shapes import Columns
from dflash_train.data.rules import Rules
from dflash_train.errors import UserError
from tests.trainer.chat_models import (
    THINKING,
    VOCAB_SIZE,
    chat,
    jsonl,
    load,
    make_tokenizer,
    save_target,
    write,
)
from tests.trainer.runs import tiny_config
from tests.trainer.templates import answers_of, trained_answers

USER, ASSISTANT = chat("Q", "Yes")["messages"]
WRONG = {"role": "assistant", "content": "No"}
ONE = [("^user:Q$^assistant:", "Yes$")]
CALL = {"name": "clock", "arguments": {"city": "Oslo"}}


def read(path, **settings):
    return prepare(path, make_tokenizer(), max_length=256, vocab_size=VOCAB_SIZE, **settings)


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Q", "input": "", "output": "Yes", "text": "the same, in another template"},
        {"prompt": "Q", "completion": "Yes"},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"prompt": json.dumps([USER]), "completion": "Yes"},
        {"Question": "Q", "Answer": "Yes"},
        {"problem": "Q", "solution": "Yes", "answer": 1},
        {"input": "Q", "output": "Yes"},
        {"prompt": "Q", "chosen": "Yes", "rejected": "No"},
        {"prompt": "Q", "chosen": [USER, ASSISTANT], "rejected": [USER, WRONG]},
        {"prompt": [USER], "chosen": [ASSISTANT], "rejected": [WRONG]},
        {"chosen": [USER, ASSISTANT], "rejected": [USER, WRONG]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: Yes", "rejected": "\n\nHuman: Q\n\nAssistant: No"},
        {"conversations": [USER], "chosen": {"from": "gpt", "value": "Yes"}, "rejected": WRONG},
        {"messages": [USER, WRONG], "chosen": "Yes", "rejected": "No"},
        {"messages": [USER, ASSISTANT | {"tool_calls": "[]"}], "chosen": 1, "rejected": 0},
        {"messages": [USER, ASSISTANT], "answer": "42", "prompt": "Q", "images": []},
        {"messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in (USER, ASSISTANT)]},
        {"messages": [USER | {"loss_weight": 0.0}, ASSISTANT | {"loss_weight": 1.0}]},
    ],
    ids=lambda record: ",".join(record),
)
def test_one_question_and_its_answer(tmp_path, record):
    assert answers_of(tmp_path, [record]) == ONE


def test_alpacas_system_and_history_come_first_and_its_input_follows_the_instruction(tmp_path):
    record = {"instruction": "Q2", "input": "x", "output": "A2", "system": "S", "history": [["Q1", "A1"]]}
    assert answers_of(tmp_path, [record])[-1] == (
        "^system:S$^user:Q1$^assistant:A1$^user:Q2\nx$^assistant:",
        "A2$",
    )


@pytest.mark.parametrize("weight", [{"weight": 0}, {"loss_weight": 0.0}, {"Weight": "0"}, {"train": False}])
def test_an_answer_of_weight_zero_is_context(tmp_path, weight):
    record = {"messages": [USER, WRONG | weight, USER, ASSISTANT]}
    assert answers_of(tmp_path, [record]) == [("^user:Q$^assistant:No$^user:Q$^assistant:", "Yes$")]


def test_an_undesirable_completion_is_named_and_not_trained(tmp_path):
    dataset = load(
        tmp_path, [{"prompt": "Q", "completion": "Yes", "label": label} for label in (True, False)]
    )
    assert (len(dataset), dataset.report.unusable) == (1, 1)


def test_plain_text_is_all_trained_and_needs_no_template(tmp_path):
    tokenizer = make_tokenizer(None)
    assert trained_answers(load(tmp_path, [{"text": "Rain."}], tokenizer)) == [
        ([], tokenizer.encode("Rain."))
    ]


@pytest.mark.parametrize(
    "call",
    [
        {"from": "function_call", "value": json.dumps(CALL)},
        {"role": "assistant", "function_call": CALL | {"arguments": json.dumps(CALL["arguments"])}},
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
    ],
)
def test_a_tool_call_is_trained_or_its_record_is_named(tmp_path, call):
    messages = [USER, call, {"from": "observation", "value": "9"}, ASSISTANT]
    record = {"conversations": messages, "tools": json.dumps([{"name": "clock"}])}
    first, second = answers_of(tmp_path, [record])
    assert first == ("clock^user:Q$^assistant:", json.dumps([CALL]) + "$")
    assert second == ("".join(first) + "^tool:9$^assistant:", "Yes$")
    with pytest.raises(UserError, match=r"data:1: message 2: .* no place for its tool call"):
        load(tmp_path, [record])


def test_a_tool_result_that_the_template_drops_is_named(tmp_path):
    template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}</s>{% endfor %}"
    with pytest.raises(UserError, match="no place for its tool result"):
        load(
            tmp_path,
            [{"messages": [USER, {"role": "tool", "content": "9"}, ASSISTANT]}],
            make_tokenizer(template),
        )


def test_a_record_with_pictures_is_bad_but_the_word_is_text(tmp_path):
    tag = chat("<image>", "Yes")
    records = [tag | {"image": "a.jpg"}, tag | {"Images": ["a.jpg"]}, {"prompt": "Q", "video_url": "v"}, tag]
    dataset = load(tmp_path, records, skip_bad_records=True)
    assert [example.split("data:")[1][:12] for example in dataset.report.bad_examples] == [
        f"{n}: only text" for n in (1, 2, 3)
    ]
    assert "<image>" in make_tokenizer().decode(dataset[0].input_ids)


PAIRS = [chat("Tea; or, coffee?", 'Say "tea"\nplease'), chat("Café?", "42")]
CSV = 'prompt,response\n"Tea; or, coffee?","Say ""tea""\nplease"\nCafé?,42\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n"),
        (
            "a.csv",
            "sep=;\nOur chats, 2024\n\n"
            + CSV.replace("prompt,", "Prompt ;").replace('",', '";').replace("?,", "?;"),
        ),
        ("a.tsv", CSV.replace("t,r", "t\tr").replace('",', '"\t').replace("?,", "?\t").encode("utf-16")),
        ("a.csv", CSV.replace("t,r", "t, r").replace('",', '", ').replace("?,", "?, ")),
        ("a.csv", jsonl(PAIRS)),
        ("a.txt", json.dumps(PAIRS, indent=1)),
    ],
    ids=[
        "clean",
        "Windows",
        "semicolons and a title",
        "UTF-16 tabs",
        "spaces",
        "misnamed lines",
        "misnamed array",
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, name, content):
    assert read(write(tmp_path / name, content)).fingerprint == load(tmp_path, PAIRS).fingerprint


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (CSV + "a,b,c\n", "a.csv:5: the row has 3 cells"),
        (CSV + '"open,b\n', "a.csv:5: not valid CSV"),
        (CSV.encode("cp1252"), "a.csv:4: byte 0xe9"),
        ("Frage,Antwort\na,b\n", r"a.csv:2: .*\['frage', 'antwort'\]. --question-column"),
    ],
)
def test_a_bad_table_is_named(tmp_path, content, complaint):
    with pytest.raises(UserError, match=complaint):
        read(write(tmp_path / "a.csv", content))


def test_columns_can_be_named(tmp_path, capsys):
    path = write(tmp_path / "a.csv", "prompt;Frage;Antwort\nother;Q;Yes\n")
    flags = [
        "--target",
        save_target(tmp_path / "target"),
        "--question-column",
        "frage",
        "--answer-column",
        "Antwort",
    ]
    assert cli.main(["check-data", str(path), "--json", *flags]) == 0
    context, answer, _ = json.loads(capsys.readouterr().out)["sample"]
    assert ("user\nQ<" in context["text"], answer["text"]) == (True, "Yes<|im_end|>")
    with pytest.raises(UserError, match="nothing under 'Antwrot'"):
        read(path, rules=Rules(Columns("Frage", "Antwrot")))


@pytest.mark.parametrize(
    ("name", "content", "questions"),
    [
        ("a.txt", "[1] Why?\r\n\r\n{x} How?", [["[1] Why?"], ["{x} How?"]]),
        ("a.jsonl", [{"prompt": "def f():\n", "canonical_solution": "pass"}], [["def f():\n"]]),
        ("a.jsonl", [{"turns": ["Q1", "Q2"], "reference": ["1", "2"]}], [["Q1", "Q2"]]),
    ],
)
def test_prompts_are_for_regenerate_and_eval(tmp_path, name, content, questions):
    path = write(tmp_path / name, content)
    conversations = [Rules().conversation(entry.value) for entry in Rules().read(path)]
    assert [[m["content"] for m in c.messages if m["role"] == "user"] for c in conversations] == questions
    with pytest.raises(UserError, match="`dflash-train regenerate` answers prompts"):
        read(path)


def test_a_folder_of_tables_reads_but_tables_beside_json_are_only_mentioned(tmp_path):
    write(tmp_path / "a.csv", CSV)
    assert (len(read(tmp_path)), read(tmp_path).report.notes()) == (2, [])
    write(tmp_path / "b.jsonl", PAIRS[:1])
    assert len(read(tmp_path)) == 1
    assert "a.csv" in read(tmp_path).report.notes()[0]


@pytest.mark.parametrize(("most", "held_out"), [(256, 12), (7, 4), (1, 4), (0, 0)])
def test_whole_conversations_are_held_out(tmp_path, most, held_out):
    data = write(tmp_path / "a.jsonl", [chat(*[f"{number:02}?", "Yes"] * 4) for number in range(30)])
    tokenizer, run = (
        make_tokenizer(THINKING),
        tiny_config(f"data.files={data}", f"data.held_out_samples={most}", "data.max_length=400"),
    )
    corpus = load_corpus(run, tokenizer, VOCAB_SIZE)
    trained, kept = (
        [tokenizer.decode(part[index].input_ids).partition("?")[0] for index in range(len(part))]
        for part in (corpus.train, corpus.held_out)
    )
    assert (len(trained), len(kept)) == (120 - held_out, held_out)
    assert not set(trained) & set(kept)


def test_a_hub_data_set_is_read_from_the_files_that_datasets_keeps(tmp_path, monkeypatch):
    datasets, asked = pytest.importorskip("datasets"), []
    source = str(write(tmp_path / "source.jsonl", PAIRS))

    def offline(path, name, split):
        asked.append((path, name, split))
        return datasets.Dataset.from_json(source, cache_dir=str(tmp_path / "hub"))

    monkeypatch.setattr(datasets, "load_dataset", offline)
    for name in ("someone/chats", "someone/chats:small@test"):
        assert (
            read(tiny_config(f"data.files={name}").data.files).fingerprint
            == load(tmp_path, PAIRS).fingerprint
        )
    assert asked == [("someone/chats", None, "train"), ("someone/chats", "small", "test")]


def test_without_datasets_a_hub_name_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="pip install datasets"):
        read("someone/chats")
    with pytest.raises(UserError, match=r"no such data file$"):
        read("someone/chats.jsonl")
