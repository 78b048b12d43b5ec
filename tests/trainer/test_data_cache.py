import errno
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import pytest

from dflash_train import cli
from dflash_train.corpus import BUNDLED_HELD_OUT, BUNDLED_TRAIN
from dflash_train.data import cache
from dflash_train.data.cache import prepare
from dflash_train.errors import UserError
from tests.trainer.chat_models import THINKING, VOCAB_SIZE, chat, make_tokenizer, save_target, write

RECORDS = [chat("Q1", "A1"), chat("Q2", "Answer 2")]


@pytest.fixture
def builds(monkeypatch):
    """Grows by one each time that files are tokenised."""
    calls, tokenize = [], cache.tokenize_files
    monkeypatch.setattr(cache, "tokenize_files", lambda *a, **k: calls.append(1) or tokenize(*a, **k))
    return calls


@pytest.fixture
def open_data(tmp_path):
    path = write(tmp_path / "data", RECORDS)
    settings = {"max_length": 64, "vocab_size": VOCAB_SIZE, "cache_dir": tmp_path / "cache"}
    return lambda tokenizer=None, **changes: prepare(
        path, tokenizer or make_tokenizer(), **settings | changes
    )


def test_data_is_tokenised_once(open_data, builds):
    used = make_tokenizer()
    used(["a call leaves its truncation behind in the tokenizer"], truncation=True, max_length=3)
    first, second = open_data(used), open_data()
    assert len(builds) == 1
    assert second.report == first.report
    assert used.decode(second[-1].input_ids[second[-1].loss_mask]) == "Answer 2<|im_end|>"


def test_whatever_changes_the_samples_is_noticed(open_data, tmp_path):
    larger = make_tokenizer()
    larger.add_tokens(["Answer"])
    datasets = [
        open_data(),
        open_data(max_length=24),
        open_data(larger),
        open_data(make_tokenizer(THINKING)),
        open_data(make_tokenizer(THINKING), template_args={"enable_thinking": False}),
    ]
    path, before = tmp_path / "data", (tmp_path / "data").stat()
    write(path, path.read_text().replace("A1", "B1"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert len({dataset.fingerprint for dataset in [*datasets, open_data()]}) == 6


def test_skipping_once_does_not_hide_a_bad_record_later(open_data, tmp_path):
    write(tmp_path / "data", [*RECORDS, {}])
    assert [open_data(skip_bad_records=True).report.bad_records for _ in range(2)] == [1, 1]
    with pytest.raises(UserError, match="data:3"):
        open_data()


@pytest.mark.parametrize("name", ["tokens.bin", "index.bin", "meta.json"])
def test_a_damaged_entry_is_rebuilt(open_data, tmp_path, builds, name):
    expected = open_data()[1].input_ids.tolist()
    (file,) = tmp_path.glob(f"cache/*/{name}")
    file.write_bytes(file.read_bytes()[:-8])
    assert open_data()[1].input_ids.tolist() == expected
    assert len(builds) == 2


def test_a_flipped_bit_is_never_trained_on(open_data, tmp_path):
    expected = open_data()[1].input_ids.tolist()
    (file,) = tmp_path.glob("cache/*/tokens.bin")
    content = bytearray(file.read_bytes())
    content[-8] ^= 2
    file.write_bytes(content)
    with pytest.raises(UserError, match="is damaged"):
        open_data()[1]
    assert open_data()[1].input_ids.tolist() == expected


def test_what_a_killed_process_left_is_not_trusted(open_data, tmp_path, builds):
    open_data()
    (meta,) = tmp_path.glob("cache/*/meta.json")
    partial = meta.parent.rename(meta.parent.with_suffix(".partial"))
    assert len(open_data()) == 2
    assert len(builds) == 2
    assert not partial.exists()


def test_a_full_disk_is_reported_and_leaves_no_entry(open_data, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left on device"):
        open_data()
    assert not list(tmp_path.glob("cache/*/*"))


def test_of_several_that_find_no_entry_one_builds_it(open_data, builds):
    # The lock is a file's, taken through separate descriptors, so threads contend as processes do.
    all_missed = threading.Barrier(4, timeout=60)

    def progress(status):
        if status.startswith("Waiting"):
            all_missed.wait()

    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(lambda _: open_data(progress=progress), range(4), timeout=120))
    assert len(builds) == 1
    assert [len(dataset) for dataset in datasets] == [2] * 4


def test_a_tokenizer_too_large_for_the_target_is_refused(open_data):
    with pytest.raises(UserError, match="only 200 embeddings"):
        open_data(vocab_size=200)


def test_check_data_prints_counts_and_a_sample_as_plain_text(tmp_path, capsys):
    path = write(tmp_path / "data", [chat("Q", "[red]\x1b[2J"), chat("Q", "y" * 50), chat("Q"), {}])
    command = ["check-data", str(path), "--target", save_target(tmp_path / "target"), "--max-length", "40"]
    command += ["--cache-dir", str(tmp_path / "cache")]
    (tmp_path / "target" / "model.safetensors").unlink()
    assert cli.main(command) == 1
    assert "data:4: " in capsys.readouterr().err

    assert cli.main([*command, "--skip-bad-records"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert (
        "samples: 2 tokens: 71 trained tokens: 30 truncated samples: 1 unusable samples: 1 bad records: 1"
        in shown
    )
    assert r"context | <|im_start|>assistant\n trained | [red]\x1b[2J<|im_end|> context | \n" in shown

    assert cli.main([*command, "--skip-bad-records", "--json", "--show", "2"]) == 0
    assert json.loads(capsys.readouterr().out)["sample"][-1] == {"trained": True, "text": "y" * 20}


@pytest.mark.parametrize("cause", ["No space left on device", "standard output is closed"])
def test_a_result_that_cannot_be_written_is_an_error_of_one_line(tmp_path, capsys, cause):
    command = ["check-data", str(write(tmp_path / "data", RECORDS)), "--target", save_target(tmp_path / "t")]
    capsys.readouterr()
    with open("/dev/full", "w") as full, redirect_stdout(None if "closed" in cause else full):
        assert cli.main(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: cannot write the result") and cause in line


def test_the_bundled_conversations_are_small_usable_and_held_apart(tmp_path):
    prompts = []
    for path in (BUNDLED_TRAIN, BUNDLED_HELD_OUT):
        prompts.append(
            {json.loads(line)["messages"][0]["content"] for line in path.read_bytes().splitlines()}
        )
        dataset = prepare(path, make_tokenizer(), max_length=4096, vocab_size=VOCAB_SIZE, cache_dir=tmp_path)
        assert len(dataset) == len(prompts[-1])
    assert len(prompts[0]) >= 300
    assert not prompts[0] & prompts[1]
    assert BUNDLED_TRAIN.stat().st_size + BUNDLED_HELD_OUT.stat().st_size < 1_000_000
