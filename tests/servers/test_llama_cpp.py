"""Exported drafters in llama-server, by the commands of their own cards. `make test-servers` runs this."""

import json
import os
import shlex
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import pytest
import urllib3
from huggingface_hub import snapshot_download
from markdown_it import MarkdownIt

from tests.trainer.chat_models import chat, write
from tests.trainer.runs import NO_EXTRAS, ONE_AND_ONE, TIMEOUT, wait_until

TOKENS = 48
# A drafter half learns the first four answers by heart. Then a small difference in its inputs costs it much.
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a list.",
    "Tom has 12 apples and gives 5 away. How many are left? Explain.",
    "Describe a cat to someone who has never seen one.",
    "Why is the sea salty?",
    "Write a Python function that adds two numbers.",
]
SLIDING = ["drafter.sliding_window=16", 'drafter.layer_types=["sliding_attention", "sliding_attention"]']
DRAFTERS = {
    "DFlash": ['drafter.layer_types=["full_attention", "full_attention"]'],
    "DFlash with causal sliding layers": SLIDING,
    "DFlash 2 with a two-way sliding layer": [
        *("drafter.architecture=dflash2", "drafter.selector_rank=32"),
        *("drafter.sliding_window=16", "drafter.two_way=true"),
    ],
    "Recipe 3, with the ten taps and nine key-value heads of smollm2-gpu": [
        *("drafter.architecture=dflash2", "drafter.selector_rank=32", "drafter.key_value_heads=9"),
        *("drafter.layer_type=sliding_attention", "drafter.sliding_window=16", "drafter.two_way=true"),
        "drafter.target_layer_ids=[0, 4, 8, 12, 16, 19, 22, 24, 26, 28]",
    ],
}
TRAINING = [
    *("drafter.target_layer_ids=[1, 5, 9]", "train.learning_rate=2e-3", "train.optimiser=muon"),
    *("train.batch_size=4", "train.anchors=12", "runtime.row_anchors=48"),
    *("output.eval_every=0", "output.checkpoint_every=0"),
]
IN_FLOAT32 = "--flash-attn off -ctk f32 -ctv f32 -ctkd f32 -ctvd f32"


def dflash_train(*arguments):
    command = [sys.executable, "-m", "dflash_train", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, timeout=3 * TIMEOUT, check=True).stdout


@pytest.fixture(scope="module")
def target():
    files = ["*.json", "*.safetensors", "*.txt"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)


@pytest.fixture(autouse=True)
def environment(target, tmp_path, monkeypatch):
    programs = Path(sys.executable).parent, Path(os.environ["LLAMA_CPP"], "build/bin"), os.environ["PATH"]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, programs)))
    monkeypatch.setenv("TARGET", target)
    monkeypatch.setenv("DFLASH_TRAIN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def answered(target, tmp_path_factory):
    """The questions, each with the answer that the target gives in torch."""
    folder = tmp_path_factory.mktemp("answers")
    questions, answers = (
        write(folder / "questions.jsonl", list(map(chat, QUESTIONS))),
        folder / "answers.jsonl",
    )
    flags = "--device", "cpu", "--max-new-tokens", TOKENS, "--temperature", 0
    dflash_train("regenerate", questions, "--target", target, "--output", answers, *flags)
    return list(map(json.loads, answers.read_text().splitlines()))


@contextmanager
def serving(command, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = shlex.split(f"{command} {IN_FLOAT32} --host 127.0.0.1 --port {port} --ctx-size 512 --parallel 1")
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        try:
            return urllib3.request("GET", f"{url}/health", retries=False, timeout=TIMEOUT).status == 200
        except urllib3.exceptions.NewConnectionError:
            return False

    with subprocess.Popen(words, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            wait_until(is_ready, server)
            yield url
        finally:
            server.kill()


def replies(command, folder):
    options = {"temperature": 0, "max_tokens": TOKENS, "cache_prompt": False}
    with serving(command, folder) as url:
        return [
            urllib3.request(
                "POST", f"{url}/v1/chat/completions", json=chat(text) | options, timeout=TIMEOUT
            ).json()
            for text in QUESTIONS
        ]


def texts(replies):
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def acceptance(reply):
    """As `eval` counts it: the first token comes from the prompt's pass, which is no round."""
    tokens = reply["timings"]["predicted_n"] - 1
    return tokens / (tokens - reply["timings"]["draft_n_accepted"])


@pytest.mark.parametrize("kind", DRAFTERS)
def test_it_answers_as_plain_decoding_does_and_accepts_what_eval_does(kind, target, answered, tmp_path):
    run, data = tmp_path / "run", write(tmp_path / "train.jsonl", answered[:4])
    flags = [word for setting in (*TRAINING, *DRAFTERS[kind]) for word in ("--set", setting)]
    flags += [*ONE_AND_ONE, *NO_EXTRAS, "--compile-mode", "none", "--max-steps", 22]
    dflash_train("train", "--preset", "smollm2", "--target", target, "--data", data, "--output", run, *flags)
    questions = write(tmp_path / "questions.jsonl", list(map(chat, QUESTIONS)))
    flags = "--device", "cpu", "--max-new-tokens", TOKENS, "--json"
    ours = json.loads(dflash_train("eval", "--run", run, "--data", questions, *flags))["acceptance_length"]

    card = (run / "drafter/README.md").read_text()
    fences = [token.content for token in MarkdownIt().parse(card) if token.type == "fence"]
    *conversions, server = fences[-1].replace("q8_0", "f32").splitlines()
    for command in conversions:
        subprocess.run(command, shell=True, cwd=run / "drafter", check=True, timeout=TIMEOUT)
    drafted, plain = (
        replies(command, run / "drafter") for command in (server, "llama-server -m target.gguf")
    )

    theirs = fmean(map(acceptance, drafted))
    print(f"{kind}: acceptance {theirs:.3f} in llama-server, {ours:.3f} in eval")
    assert texts(drafted) == texts(plain) == [record["messages"][-1]["content"] for record in answered]
    assert ours > 1.5
    assert theirs == pytest.approx(ours, rel=0.05)
    assert "may accept less" not in card
