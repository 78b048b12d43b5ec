import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_train.data.cache import prepare
from dflash_train.data.files import readers
from dflash_train.data.files.readers import MAX_RECORD_SIZE
from dflash_train.errors import UserError
from tests.trainer.chat_models import VOCAB_SIZE, chat, jsonl, load, make_tokenizer, write

RECORDS = [chat("Hi", "Hello"), chat("你好", "مرحبا 🙂\u2028é", "And?", "a\r\nb\t[1, 2]")]
CLEAN = jsonl(RECORDS)


def parquet(records):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), stream)
    return stream.getvalue()


def each_message(change, key="messages"):
    return [{key: [change(m["role"], m["content"]) for m in record["messages"]]} for record in RECORDS]


def share_gpt(role, text):
    return {"from": {"user": "human", "assistant": "gpt"}[role], "value": text}


FORMS = {
    "byte-order mark": "\ufeff" + CLEAN,
    "joined files with marks": "".join("\ufeff" + jsonl([record]) for record in RECORDS),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \t\n"),
    "no final newline": CLEAN[:-1],
    "UTF-16": CLEAN.encode("utf-16"),
    "ASCII escapes": "\n".join(map(json.dumps, RECORDS)),
    "gzip": gzip.compress(("\ufeff" + CLEAN).encode()),
    "array": json.dumps(RECORDS),
    "indented array": "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "gzipped UTF-16 array": gzip.compress(json.dumps(RECORDS).encode("utf-16")),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "Parquet": parquet(RECORDS),
    "Parquet with JSON cells": parquet([{"messages": json.dumps(r["messages"])} for r in RECORDS]),
    "Parquet with two forms": parquet([RECORDS[0], each_message(share_gpt, "conversations")[1]]),
    "extra keys": [{"id": 7, "tools": None, "meta": {"a": []}, **record} for record in RECORDS],
    "extra message keys": each_message(lambda role, text: {"role": role, "content": text, "tool_calls": []}),
    "ShareGPT": each_message(share_gpt, "conversations"),
    "roles under conversations": each_message(lambda r, text: {"role": r, "content": text}, "conversations"),
    "other case": each_message(lambda role, text: {"Role": role.upper(), "Content": text}, "Messages"),
    "text parts": each_message(
        lambda role, text: {"role": role, "content": [{"type": "text", "text": part} for part in text]}
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(tmp_path, form):
    clean, other = load(tmp_path, CLEAN), load(tmp_path, FORMS[form])
    assert (other.fingerprint, other.report) == (clean.fingerprint, clean.report)
    assert make_tokenizer().decode(other[1].input_ids[other[1].loss_mask]) == (
        "مرحبا 🙂\u2028é<|im_end|>a\r\nb\t[1, 2]<|im_end|>"
    )


def test_many_files_and_folders_keep_their_order(tmp_path):
    (tmp_path / "parts").mkdir()
    ready = {"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}
    write(tmp_path / "parts" / "b.parquet", parquet(RECORDS[1:]))
    write(tmp_path / "parts" / "a.jsonl", RECORDS[:1])
    write(tmp_path / "parts" / "README.md", "not data")
    files = [tmp_path / "parts", write(tmp_path / "ids.jsonl", [ready])]
    many = prepare(
        files, make_tokenizer(), max_length=256, vocab_size=VOCAB_SIZE, cache_dir=tmp_path / "cache"
    )
    assert many.fingerprint == load(tmp_path, [*RECORDS, ready]).fingerprint
    assert [part.tolist() for part in many[2]] == [[5, 6, 7], [False, True, True]]


BAD_LINES = [
    (b'{"messages": [', "not valid JSON"),
    pytest.param(b'{"a":' * 100_000, "nested too deeply", id="deep"),
    (b"42", "must be a JSON object"),
    (b'{"body": "x"}', r"needs 'messages'.*\['body'\]"),
    (b'{"messages": []}', "'messages' is empty"),
    (b'{"messages": "hi"}', "'messages' must be a list"),
    (b'{"messages": ["hi"]}', "message 1: a message must be a JSON object"),
    (b'{"messages": [{"content": "x"}]}', "no 'role'"),
    (b'{"messages": [{"role": "user", "content": null}]}', "no 'content'"),
    (b'{"messages": [{"role": "robot", "content": "x"}]}', "unknown role 'robot'"),
    (b'{"messages": [{"role": "user", "content": 4}]}', "must be text"),
    (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "type 'image_url'"),
    (json.dumps(chat("café", "ok"), ensure_ascii=False).encode("cp1252"), "0xe9 is not valid UTF-8"),
    (json.dumps(chat("x", "\ud83d")).encode(), "half of a surrogate pair"),
    (b'{"input_ids": [1, 2]}', "needs a 'loss_mask'"),
    (b'{"input_ids": [1, 2], "loss_mask": [1]}', "2 entries but 'loss_mask' has 1"),
    (b'{"input_ids": [1, 272], "loss_mask": [1, 1]}', "holds 272; ids are whole numbers from 0 to 271"),
    (b'{"input_ids": [1, -100], "loss_mask": [1, 1]}', "holds -100"),
    (b'{"input_ids": [1, 2.5], "loss_mask": [1, 1]}', "holds 2.5"),
    (b'{"input_ids": [1, 2], "loss_mask": [1, 2]}', "only 0 and 1"),
    pytest.param(json.dumps(chat("x", "y" * MAX_RECORD_SIZE)).encode(), "larger than the limit", id="huge"),
]


@pytest.mark.parametrize(("line", "cause"), BAD_LINES)
def test_a_bad_record_is_named_or_counted(tmp_path, line, cause):
    content = jsonl(RECORDS[:1]).encode() + b"\n" + line + b"\n" + jsonl(RECORDS[1:]).encode()
    with pytest.raises(UserError, match=f"data:3: .*{cause}.*--skip-bad-records"):
        load(tmp_path, content)
    skipped = load(tmp_path, content, skip_bad_records=True)
    assert skipped.fingerprint == load(tmp_path, CLEAN).fingerprint
    assert (skipped.report.records, skipped.report.bad_records) == (3, 1)
    assert "data:3: " in skipped.report.notes()[1]


def test_a_list_on_the_first_line_is_one_bad_record(tmp_path):
    report = load(tmp_path, "[1, 2, 3]\n{oops\n" + CLEAN, skip_bad_records=True).report
    assert (report.bad_records, report.samples) == (2, 2)


def test_parquet_adds_no_null_fields_to_tools(tmp_path):
    records = [{**RECORDS[0], "tools": [{"parameters": {name: "string"}}]} for name in ("city", "day")]
    assert [
        entry.value for entry in readers.read_entries(write(tmp_path / "data", parquet(records)))
    ] == records


BAD_FILES = {
    "data:4: a record needs": "[\n" + json.dumps(RECORDS[0]) + ",\n\n {\n}]",
    "data:3: not valid JSON": "[\n{\n'messages': 1}]",
    "data:1: .*the end of the file": json.dumps(RECORDS)[:-1],
    "data:2: .*larger than the limit": '[\n{"messages": "' + "y" * 3 * MAX_RECORD_SIZE,
    "data: row 2: 'messages' is empty": parquet([RECORDS[0], {"messages": []}]),
    "data: row 1: .*larger than the limit": parquet([chat("x", "y" * MAX_RECORD_SIZE)]),
    "data: the Parquet file is damaged": parquet(RECORDS)[:-20],
    "data: the gzip stream is damaged": gzip.compress(CLEAN.encode())[:-12],
    "data: this is a zip file": b"PK\x03\x04....",
    "data: the file has no records": "\n",
    r"no usable sample[\s\S]*data:1: it has no assistant message": [chat("Hi")],
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named(tmp_path, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, BAD_FILES[message])
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] in ([], [".lock"])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"absent\.jsonl: no such data file"):
        prepare(tmp_path / "absent.jsonl", None, max_length=8, vocab_size=8)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(
    st.lists(st.dictionaries(st.text(), values, max_size=3), max_size=4), st.integers(1, 40), st.booleans()
)
def test_an_array_reads_the_same_wherever_the_window_ends(tmp_path_factory, records, chunk, escaped):
    items = [json.dumps(record, indent=1, ensure_ascii=escaped) for record in records]
    path = write(tmp_path_factory.getbasetemp() / "array.json", "[" + ",\n".join(items) + "]")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_CHUNK", chunk)
        entries = list(readers.read_entries(path))
    lines = [1 + sum(item.count("\n") + 1 for item in items[:index]) for index in range(len(items))]
    assert entries == [(f"{path}:{line}", record) for line, record in zip(lines, records, strict=True)]
