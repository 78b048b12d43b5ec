"""Inference, a training loop or `generate`, with `torch.compile` and with `compile_in_background`.

Each variant starts cold in a process of its own, with an empty compiler cache. Then both run warm, in
alternating rounds. Every answer is compared with the eager model's.
"""

import argparse
import copy
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the film is not very good but I think the plot was fine and a little slow"


def load(kind, name, args, **options):
    import torch
    import transformers

    name, maker = args.model or name, getattr(transformers, kind)
    if args.layers:
        options["num_hidden_layers"] = args.layers
    torch.manual_seed(0)
    if args.random:
        model = maker.from_config(transformers.AutoConfig.from_pretrained(name, **options), dtype="float32")
    else:
        model = maker.from_pretrained(name, dtype="float32", **options)
    return model.eval().to(args.device), transformers.AutoTokenizer.from_pretrained(name)


def batches(count):
    rng = random.Random(0)
    return [
        [" ".join(rng.choices(WORDS.split(), k=rng.randint(3, 24))) for _ in range(rng.randint(2, 4))]
        for _ in range(count)
    ]


def timed(function):
    def call(request):
        start = time.perf_counter()
        return function(request), time.perf_counter() - start

    return call


# A workload gives the model, and a function that makes one pass: a list of numbers and seconds per request.


def inference(args):
    """Two threads send batches of changing shapes to the example server's classifier."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples/serving"))
    from server import classifier

    plain, tokenizer = load("AutoModelForSequenceClassification", CLASSIFIER, args)

    def play(model):
        classify = classifier(model, tokenizer)
        with ThreadPoolExecutor(2) as pool:
            ask = timed(lambda texts: [score for row in classify(texts) for score in row.values()])
            return list(pool.map(ask, batches(12)))

    return plain, play


def training(args):
    """Steps of SGD on batches of one shape. Each pass starts from the same weights."""
    import torch

    no_dropout = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
    plain, tokenizer = load("AutoModelForSequenceClassification", CLASSIFIER, args, **no_dropout)
    optimizer, weights = torch.optim.SGD(plain.train().parameters(), 1e-3), copy.deepcopy(plain.state_dict())

    def play(model):
        def step(texts):
            batch = tokenizer(texts[:2], padding="max_length", max_length=32, return_tensors="pt")
            loss = model(**batch.to(args.device), labels=torch.arange(2, device=args.device)).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return [loss.item()]

        plain.load_state_dict(weights)
        return list(map(timed(step), batches(3)))

    return plain, play


def generate(args):
    """One prompt, and eight greedy tokens."""
    plain, tokenizer = load("AutoModelForCausalLM", WRITER, args)
    prompt = tokenizer(WORDS, return_tensors="pt").to(args.device)

    def play(model):
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
        return [timed(lambda prompt: model.generate(**prompt, **options)[0].tolist())(prompt)]

    return plain, play


WORKLOADS = {each.__name__: each for each in (inference, training, generate)}


def work(variant, args, pipe, cache):
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    import torch_threadsafe

    torch_threadsafe.install()
    model, play = WORKLOADS[args.workload](args)
    expected = play(model)  # which also loads the kernels and the libraries
    if variant == "background":
        model = torch_threadsafe.compile_in_background(model)
    else:
        model.compile()  # `torch.compile(model).generate()` would run the plain model
    while pipe.recv():
        start, replies = time.process_time(), play(model)
        cpu = time.process_time() - start
        for (got, _), (want, _) in zip(replies, expected, strict=True):
            worst = max(abs(a - b) for a, b in zip(got, want, strict=True))
            assert worst < 1e-3, f"a wrong answer: {got}, not {want}"
        pipe.send(([seconds for _, seconds in replies], cpu, torch_threadsafe.stats()))


class Variant:
    def __init__(self, name, args):
        context, self._cache = multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=work, args=(name, args, theirs, self._cache.name))
        self._process.start()
        theirs.close()  # so that its death ends our wait

    def play(self):
        """Each request's seconds, the process's CPU seconds, and `stats()`."""
        self._pipe.send(True)
        assert self._pipe.poll(1800), "the process does not answer"
        return self._pipe.recv()

    def stop(self):
        self._pipe.send(False)
        self._process.join(60)


def until_warm(variant, pause):
    """Play until a pass changes nothing, and return each request's seconds."""
    seconds, before = [], None
    while True:
        more, _, now = variant.play()
        seconds += more
        assert not now["failed_compiles"]
        if now == before:
            return seconds
        before = now
        time.sleep(pause * now["pending_compiles"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", help="a Hugging Face id or a folder")
    parser.add_argument("--random", action="store_true", help="seeded random weights; none are read")
    parser.add_argument("--together", action="store_true", help="both start cold at once; needs spare cores")
    parser.add_argument("--layers", type=int, help="keep only this many of the model's layers")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--pause", type=float, default=5, help="seconds between passes while it compiles")
    args, variants, longest = parser.parse_args(), {}, {}

    def start(name):
        variants[name] = Variant(name, args)
        seconds = until_warm(variants[name], args.pause)
        longest[name] = max(seconds)
        slowest = sorted(enumerate(seconds, 1), key=lambda request: -request[1])[:3]
        listed = ", ".join(f"number {number} in {taken:.2f} s" for number, taken in slowest)
        print(f"{name}: {len(seconds)} right answers; the longest were {listed}", flush=True)

    with ThreadPoolExecutor(2 if args.together else 1) as pool:
        try:
            list(pool.map(start, ("background", "torch.compile")))
        except BaseException:
            for process in multiprocessing.active_children():
                process.kill()
            raise
    print(f"the longest request is {longest['torch.compile'] / longest['background']:.1f} times shorter")

    ratios = {"the clock": [], "CPU time": []}
    for round_ in range(args.rounds):
        passes = {name: variants[name].play() for name in sorted(variants, reverse=round_ % 2 == 1)}
        ratios["the clock"].append(sum(passes["torch.compile"][0]) / sum(passes["background"][0]))
        ratios["CPU time"].append(passes["torch.compile"][1] / passes["background"][1])
    for measure, values in ratios.items():
        low, median, high = statistics.quantiles(values, n=4)
        print(f"warm throughput by {measure}: {median:.3f} times (quartiles {low:.3f} and {high:.3f})")
    for variant in variants.values():
        variant.stop()


if __name__ == "__main__":
    main()
