"""examples/sharing/servers.py, with a tiny model, on the real frameworks and under the race finder."""

import json
import os
import runpy
import socket
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT, Worker
from torch_threadsafe._finder.tracing import finding_races

from .support import isolated, needs, together

REQUESTS = [("a", 2), ("b+a", 3), ("c+c+b", 4)]


def tiny_pipeline():
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate("abcdefgh")}, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, eos_token_id=None, initializer_range=1.0)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    return transformers.pipeline(
        "text-generation", transformers.LlamaForCausalLM(config), tokenizer=tokenizer
    )


def over_http(port):
    def ask(prompt, tokens):
        url = f"http://127.0.0.1:{port}/complete?prompt={prompt}&tokens={tokens}"
        with urllib.request.urlopen(url, timeout=TIMEOUT) as reply:
            return json.load(reply)

    with pytest.raises(urllib.error.HTTPError, match="400"):
        ask("a", 0)
    return ask


def serve_fastapi(app):
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0))
    Worker(lambda: uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener]))
    return over_http(listener.getsockname()[1])


def serve_flask(app):
    from werkzeug.serving import make_server

    server = make_server("127.0.0.1", 0, app, threaded=True)
    Worker(server.serve_forever)
    return over_http(server.server_port)


def serve_gradio(app):
    from gradio_client import Client

    _, url, _ = app.launch(server_name="127.0.0.1", share=False, prevent_thread_lock=True, quiet=True)
    client = Client(url, verbose=False, analytics_enabled=False)
    return lambda prompt, n: client.submit(prompt.replace("+", " "), n, api_name="/complete").result(TIMEOUT)


@needs("transformers", "fastapi", "uvicorn", "flask", "gradio")
@isolated(seconds=400)
def test_each_server_answers_as_the_pipeline_does_alone_and_has_no_race():
    os.environ.update(GRADIO_ANALYTICS_ENABLED="False", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/sharing/servers.py"))
    pipeline = tiny_pipeline()
    alone = [
        pipeline(prompt.replace("+", " "), max_new_tokens=tokens, do_sample=False)[0]["generated_text"]
        for prompt, tokens in REQUESTS
    ]
    pool = torch_threadsafe.Replicas(pipeline, size=2)
    apps = {
        serve: example[f"{serve.__name__[6:]}_app"](pool)
        for serve in (serve_fastapi, serve_flask, serve_gradio)
    }
    with finding_races() as races:
        for serve, app in apps.items():
            ask = serve(app)
            assert together(lambda n, ask=ask: ask(*REQUESTS[n % 3]), 6) == alone * 2, serve
    assert not races, races[0]
