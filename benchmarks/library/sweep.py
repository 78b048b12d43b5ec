"""Shares each tiny model and pipeline between four threads, and compares with the same requests made alone.

python benchmarks/library/sweep.py [NAME ...]
"""

import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext

import diffusers
import torch
import transformers
from timing import on_threads
from tiny_models import DIFFUSERS, TRANSFORMERS

import torch_threadsafe

THREADS, ROUNDS = 4, 4
WAYS = ("stock", "install()", "Replicas")


def built(name):
    torch.manual_seed(0)
    obj, ask = (TRANSFORMERS | DIFFUSERS)[name]()
    return obj, torch.no_grad()(ask)


def alone(name):
    """Each request has a model of its own, on stock torch."""
    return [ask(obj, n) for n in range(THREADS) for obj, ask in [built(name)]]


def fault(name, way, expected):
    """The first way in which a request went wrong, or ""."""

    def serve(n):
        for _ in range(ROUNDS):
            with pool.borrow() if pool else nullcontext(obj) as own:
                torch.testing.assert_close(ask(own, n), expected[n], rtol=1e-5, atol=1e-6)

    if way != "stock":
        torch_threadsafe.install()
    obj, ask = built(name)
    pool = torch_threadsafe.Replicas(obj) if way == "Replicas" else None
    sys.setswitchinterval(1e-5)
    try:
        on_threads(serve, THREADS)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:60]}"
    return ""


def forked(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result(600)


def main(names):
    warnings.simplefilter("ignore")
    for library in (transformers, diffusers):
        library.logging.set_verbosity_error()
    for title, models in (("transformers", TRANSFORMERS), ("diffusers", DIFFUSERS)):
        chosen = [name for name in models if name in names or not names]
        right = dict.fromkeys(WAYS, 0)
        for name in chosen:
            expected = alone(name)
            faults = {way: forked(fault, name, way, expected) for way in WAYS}
            right = {way: count + (not faults[way]) for way, count in right.items()}
            print(f"{name:24}", "  ".join(f"{way}: {faults[way] or 'right'}" for way in WAYS), flush=True)
        print(f"{title}, of {len(chosen)}:", ", ".join(f"{n} right with {way}" for way, n in right.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
