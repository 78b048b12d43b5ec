"""examples/serving/server.py, with a tiny model, over real HTTP."""

import json
import runpy
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT, Worker

from .support import isolated, needs_transformers, together


@needs_transformers
@isolated()
def test_the_server_answers_alike_before_and_after_the_compile_and_refuses_bad_requests():
    import transformers

    def ask(body):
        with urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}", body, TIMEOUT) as reply:
            return json.load(reply)

    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/serving/server.py"))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    config = transformers.BertConfig(vocab_size=7, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    model = transformers.BertForSequenceClassification(config).eval()
    compiled = torch_threadsafe.compile_in_background(model, backend="eager")
    server = example["make_server"](example["classifier"](compiled, tokenizer), 0)
    Worker(server.serve_forever)

    texts = ["good", "bad bad"]
    want = example["classifier"](model, tokenizer)(texts)
    for _ in range(3):
        eager_calls = torch_threadsafe.stats()["eager_calls"]
        torch.testing.assert_close(together(lambda _: ask(json.dumps(texts).encode()), 3), [want] * 3)
        assert torch_threadsafe.wait_for_compiles(2 * TIMEOUT)
    assert torch_threadsafe.stats()["eager_calls"] == eager_calls > 0
    for body in (b"{", b"[]", b"[1]", b'"text"'):
        with pytest.raises(urllib.error.HTTPError, match="400"):
            ask(body)
