"""The example server under a stream of new shapes, with `torch.compile` and with `compile_in_background`.

Each variant starts cold in a process of its own, with an empty compiler cache. Then both serve warm, in
alternating rounds. Every answer is compared with the eager model's.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLIENTS = 2
SENTENCE = "the film is not very good but I think the plot was fine and a little slow"


def serve(variant, args, pipe, cache):
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples/serving"))
    import server
    import torch

    import torch_threadsafe

    torch_threadsafe.install()
    model = server.AutoModelForSequenceClassification.from_pretrained(args.model or server.MODEL).to(
        args.device
    )
    wrap = {
        "eager": lambda model: model,
        "torch.compile": torch.compile,
        "background": torch_threadsafe.compile_in_background,
    }
    tokenizer = server.AutoTokenizer.from_pretrained(args.model or server.MODEL)
    texts = ["Load the kernels and the libraries.", "All variants do."]
    server.classifier(model, tokenizer)(texts)
    http = server.make_server(server.classifier(wrap[variant](model), tokenizer), 0)
    http.RequestHandlerClass.log_message = lambda *_: None
    threading.Thread(target=http.serve_forever, daemon=True).start()
    pipe.send(http.server_port)
    while pipe.poll(3600) and pipe.recv():
        pipe.send(torch_threadsafe.stats())


class Server:
    def __init__(self, variant, args):
        context, self._cache = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(variant, args, theirs, self._cache.name))
        self._process.start()

    def _receive(self):
        assert self._pipe.poll(600), "the server does not answer"
        return self._pipe.recv()

    def wait_for_start(self):
        self._url = f"http://127.0.0.1:{self._receive()}"

    def stats(self):
        self._pipe.send(True)
        return self._receive()

    def stop(self):
        self._pipe.send(False)
        self._process.join(60)

    def ask(self, texts):
        start = time.perf_counter()
        with urllib.request.urlopen(self._url, json.dumps(texts).encode(), timeout=900) as reply:
            return json.load(reply), time.perf_counter() - start


def play(server, requests, expected):
    """Each request's seconds."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        replies = list(pool.map(server.ask, requests))
    for (got, _), want in zip(replies, expected, strict=True):
        worst = max(abs(a[label] - b[label]) for a, b in zip(got, want, strict=True) for label in b)
        assert worst < 1e-3, f"a wrong answer: {got}, not {want}"
    return [seconds for _, seconds in replies]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=31)
    args, rng = parser.parse_args(), random.Random(0)
    requests = [
        [" ".join(rng.choices(SENTENCE.split(), k=rng.randint(3, 24))) for _ in range(rng.randint(2, 4))]
        for _ in range(12)
    ]
    servers = {name: Server(name, args) for name in ("eager", "torch.compile", "background")}
    for server in servers.values():
        server.wait_for_start()
    eager = servers.pop("eager")
    expected = [eager.ask(texts)[0] for texts in requests]
    eager.stop()

    longest = {}
    for name, server in servers.items():
        seconds, start, before = [], time.perf_counter(), None
        while (now := server.stats()) != before:  # until a pass changes nothing
            assert not now["failed_compiles"]
            seconds, before = seconds + play(server, requests, expected), now
            time.sleep(0.5)
        longest[name] = max(seconds)
        print(
            f"{name}: warm after {time.perf_counter() - start:.0f} s and {len(seconds)} right answers, "
            f"the longest in {longest[name]:.2f} s; {now}",
            flush=True,
        )
    print(f"the longest request is {longest['torch.compile'] / longest['background']:.1f} times shorter")

    ratios = []
    for round_ in range(args.rounds):
        order = sorted(servers, reverse=round_ % 2 == 1)
        seconds = {name: sum(play(servers[name], requests, expected)) for name in order}
        ratios.append(seconds["torch.compile"] / seconds["background"])
    low, median, high = statistics.quantiles(ratios, n=4)
    print(f"warm throughput beside torch.compile: {median:.3f} (quartiles {low:.3f} and {high:.3f})")
    for server in servers.values():
        server.stop()


if __name__ == "__main__":
    main()
