"""`regenerate --endpoint`: against a stand-in that speaks as vLLM does, and against `transformers serve`."""

import importlib.util
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dflash_train import cli
from dflash_train.regenerate import endpoint
from tests.trainer.chat_models import (
    chat,
    first_questions,
    make_target,
    make_tokenizer,
    save_target,
    write,
)
from tests.trainer.runs import TIMEOUT, started, wait_until
from tests.trainer.servers import stand_in

RECORDS = [chat(f"Question {number}", "old", "And?") for number in range(8)]


@pytest.fixture
def regenerate(tmp_path):
    source, target = write(tmp_path / "in.jsonl", RECORDS), save_target(tmp_path / "target")

    def run(output, *flags):
        command = ["regenerate", source, "--target", target, "--output", tmp_path / output, "--device", "cpu"]
        return cli.main(list(map(str, [*command, "--max-new-tokens", 5, "--concurrency", 3, *flags])))

    return run


def test_the_answers_are_the_local_ones_through_failures_and_within_the_concurrency(
    tmp_path, regenerate, monkeypatch
):
    monkeypatch.setattr(endpoint, "_FIRST_PAUSE", 0.01)
    aborted = {"choices": [{"text": "", "finish_reason": "abort"}]}
    faults = {3: (503, "busy"), 4: (429, "slow down"), 7: (0, None), 9: (200, aborted)}
    with stand_in(lambda number, body: faults.get(number)) as (url, loads):
        assert regenerate("served.jsonl", "--endpoint", f"{url}/v1/") == regenerate("local.jsonl") == 0
    assert (tmp_path / "served.jsonl").read_bytes() == (tmp_path / "local.jsonl").read_bytes()
    assert len(loads) == 2 + 2 * len(RECORDS) + len(faults)
    assert max(loads) <= 3


def test_a_server_that_stays_down_ends_the_job_which_then_goes_on_locally(tmp_path, regenerate, capsys):
    with stand_in(lambda number, body: (500, "down") if number > 12 else None) as (url, _):
        assert regenerate("out.jsonl", "--endpoint", url, "--endpoint-timeout", 1) == 1
    assert "run the command again" in capsys.readouterr().err
    assert 0 < len((tmp_path / "out.jsonl").read_bytes().splitlines()) < len(RECORDS)
    assert regenerate("out.jsonl") == regenerate("local.jsonl") == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "local.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        ((404, "no such model"), "--endpoint-model"),
        ((200, "<html>"), "did not reply with a completion"),
        ((200, {"choices": [{"text": "x"}], "usage": {"prompt_tokens": 1}}), "tokenizer of --target"),
    ],
)
def test_the_wrong_server_is_named(regenerate, capsys, reply, complaint):
    with stand_in(lambda number, body: reply) as (url, _):
        assert regenerate("out.jsonl", "--endpoint", url) == 1
    assert complaint in capsys.readouterr().err


def test_a_server_that_takes_only_text_has_its_answers_tokenised_and_closed(tmp_path, regenerate):
    def text_only(number, body):
        if "return_token_ids" in body:
            return 422, "unexpected fields"
        return 200, {"choices": [{"text": body["prompt"][-10:-1], "finish_reason": "stop"}]}

    with stand_in(text_only) as (url, _):
        assert regenerate("out.jsonl", "--endpoint", url) == 0
    answer = json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[0])["messages"][1]
    assert (answer["content"], answer["token_ids"]) == (
        "assistant",
        make_tokenizer().encode("assistant<|im_end|>"),
    )


def refusing_over(context):
    return lambda number, body: (
        (400, "too long") if len(body["prompt"]) + body["max_tokens"] > context else None
    )


@pytest.mark.parametrize("stated", [None, 64])
def test_a_refused_prompt_is_named_and_counted_and_the_rest_is_answered(tmp_path, regenerate, capsys, stated):
    write(tmp_path / "in.jsonl", [chat("One"), chat("x" * 100), chat("Three")])
    with stand_in(refusing_over(64), context=stated) as (url, _):
        for flags, status in ([], 1), (["--skip-bad-records", "--max-new-tokens", 4], 0):
            assert regenerate("out.jsonl", "--endpoint", url, *flags) == status
            assert re.search(r"Skipped 1 bad record\(s\):\n.*in.jsonl:2: ", capsys.readouterr().err)
            assert first_questions(tmp_path / "out.jsonl") == ["One", "Three"]
    assert regenerate("out.jsonl") == 0
    assert first_questions(tmp_path / "out.jsonl") == ["One", "Three", "x" * 100]


def test_limits_follow_the_servers_context_and_no_sampling_setting_is_left_to_it(tmp_path):
    source, target = write(tmp_path / "in.jsonl", [chat("Hi")]), save_target(tmp_path / "target")
    bodies = []
    with stand_in(lambda number, body: bodies.append(body), context=48) as (url, _):
        command = ["regenerate", source, "--target", target, "--output", tmp_path / "out", "--endpoint", url]
        assert cli.main([*map(str, command), "--temperature", "0.5", "--top-p", "0.9"]) == 0
    expected = {"max_tokens": 24, "temperature": 0.5, "top_p": 0.9, "top_k": -1, "min_p": 0}
    expected |= {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
    assert {name: bodies[-1].get(name) for name in expected} == expected


def test_answers_that_a_text_server_has_shortened_are_kept_only_if_allowed(tmp_path, regenerate, capsys):
    def dropping(number, body):
        reply = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": 5}}
        return (422, "unexpected fields") if "return_token_ids" in body else (200, reply)

    with stand_in(dropping) as (url, _):
        assert regenerate("out.jsonl", "--endpoint", url) == 1
        assert "it may drop special ones" in capsys.readouterr().err
        assert regenerate("out.jsonl", "--endpoint", url, "--allow-dropped-tokens") == 0
    assert len(first_questions(tmp_path / "out.jsonl")) == len(RECORDS)


def test_transformers_serve_gives_the_local_answers_though_it_is_killed(tmp_path, regenerate, capsys):
    for name in ("fastapi", "uvicorn", "openai", "accelerate"):
        if not importlib.util.find_spec(name):
            pytest.skip(f"`transformers serve` needs {name}")
    # Letters only, since this server returns text, which does not give every sequence of bytes back.
    model, letters = make_target("llama"), make_tokenizer().convert_tokens_to_ids(list("abcdefghijklmnop"))
    model.lm_head.weight[[token not in letters for token in range(model.config.vocab_size)]] = 0
    model.save_pretrained(tmp_path / "target")
    write(tmp_path / "in.jsonl", RECORDS * 6)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    serve = [
        "-m",
        "transformers.cli.transformers",
        "serve",
        tmp_path / "target",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    serve += ["--device", "cpu", "--dtype", "float32", "--log-level", "error"]
    output = tmp_path / "served.jsonl"

    def listening():
        time.sleep(0.1)
        with socket.socket() as client:
            client.settimeout(5)
            return client.connect_ex(("127.0.0.1", port)) == 0

    with ThreadPoolExecutor(1) as pool:
        with started(*serve) as server:
            wait_until(listening, server)
            job = pool.submit(
                regenerate, output.name, "--endpoint", f"http://127.0.0.1:{port}", "--endpoint-timeout", 300
            )
            wait_until(lambda: job.done() or (output.exists() and output.stat().st_size), server)
        assert not job.done(), capsys.readouterr().err
        with started(*serve):
            assert job.result(TIMEOUT) == 0
    assert "trying again" in capsys.readouterr().err
    assert regenerate("local.jsonl") == 0
    assert output.read_bytes() == (tmp_path / "local.jsonl").read_bytes()
