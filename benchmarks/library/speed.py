"""What install() costs, beside stock torch and beside one lock round every call. Needs no GPU.

Arguments choose the parts: cold, serving, scaling, install. Default: all. `calls.py` times warm calls.
"""

import gc
import logging
import os
import statistics
import subprocess
import sys
import threading
import time

import torch
from timing import compare, in_a_process, medians, on_threads, report

import torch_threadsafe


def locked(function, lock):
    def call(*args):
        with lock:
            return function(*args)

    return call


def mlp(depth):
    return torch.nn.Sequential(*[m for _ in range(depth) for m in (torch.nn.Linear(8, 8), torch.nn.Tanh())])


def tiny(**options):
    """Each has a code object, and so a cache, of its own."""
    function = lambda x: x.sin() + 1  # noqa: E731
    function.__code__ = function.__code__.replace()
    return torch.compile(function, **options)


def compile_something(x):
    torch.compile(lambda x, model=mlp(24): model(x), backend="aot_eager")(x)  # noqa: B008


def serving_during_compile(x):
    compile_something(x)  # first on the main thread, which stock torch 2.11 needs
    served = torch.compile(lambda x: x.cos() * 2)

    def calls_per_second(wrap):
        torch._dynamo.reset_code_caches()
        served(x)
        serve, compile_, done = wrap(served), wrap(compile_something), threading.Event()

        def work(index):
            start, calls = time.perf_counter(), 0
            if index == 0:
                compile_(x)
                done.set()
            while not done.wait(0.001):
                try:
                    serve(x)
                    calls += 1
                except RuntimeError:  # on stock torch; counted all the same, in its favour
                    calls += 1
            return calls / (time.perf_counter() - start)

        return sum(on_threads(work, 3))

    lock = threading.RLock()
    variants = {
        "stock": (False, lambda f: f),
        "installed": (True, lambda f: f),
        "one lock": (False, lambda f: locked(f, lock)),
    }
    report("2 threads serve during a compile", compare(calls_per_second, variants, 7), "calls/s")


def cold_start(x):
    model = mlp(12)

    def prepare(install):
        if install:
            torch_threadsafe.install()
        compile_something(x)
        return seconds

    def seconds(threads, with_lock=False):
        wrap = (lambda f: locked(f, threading.RLock())) if with_lock else lambda f: f
        torch._dynamo.reset_code_caches()
        compiled, start = wrap(torch.compile(lambda x: model(x), backend="aot_eager")), time.perf_counter()

        def call(index):
            try:
                return compiled(x)
            except RuntimeError:  # on stock torch
                return None

        on_threads(call, threads)
        return time.perf_counter() - start

    stock, patched = in_a_process(prepare, False), in_a_process(prepare, True)
    variants = {
        "stock, 1 thread": lambda: stock(1),
        "installed, 1": lambda: patched(1),
        "installed, 12": lambda: patched(12),
        "stock, 12": lambda: stock(12),
        "one lock, 12": lambda: stock(12, True),
    }
    rounds = [{name: measure() for name, measure in variants.items()} for _ in range(11)]
    report("cold start", medians({name: [each[name] for each in rounds] for name in variants}), "s")


def scaling(x):
    """Only a Python without the GIL can gain anything here."""
    served = tiny(backend="eager")
    served(x)

    def seconds(threads):
        def serve(_):
            own = x.clone()
            served(own)  # A thread's first call sets it up.
            start = time.perf_counter()
            for _ in range(2000):
                served(own)
            return start, time.perf_counter()

        starts, stops = zip(*on_threads(serve, threads), strict=True)
        return max(stops) - min(starts)

    def gain(threads):
        gc.collect()  # Or what install() left behind would be collected while it is timed.
        alone, together = zip(*((seconds(1), seconds(threads)) for _ in range(5)), strict=True)
        return threads * min(alone) / min(together)

    variants = {"stock": (False, os.cpu_count()), "installed": (True, os.cpu_count())}
    report(f"warm calls on {os.cpu_count()} threads", compare(gain, variants, 21), "times one thread's")


def install_time(x):
    """Each run is a new interpreter. The best of them leaves out what other processes cost."""
    for first in ("torch", "torch._dynamo"):
        program = (
            f"from time import perf_counter as now; import {first}; start = now(); import torch_threadsafe; "
            "imported = now(); torch_threadsafe.install(); print(now() - imported, imported - start)"
        )
        runs = [
            subprocess.check_output([sys.executable, "-c", program], timeout=120).split() for _ in range(9)
        ]
        ours, importing = ([float(run[column]) * 1e3 for run in runs] for column in (0, 1))
        figures = f"best {min(ours):.0f} ms, median {statistics.median(ours):.0f} ms"
        print(f"install() after {first}: {figures}; its import {min(importing):.0f} ms")


if __name__ == "__main__":
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}")
    torch.set_num_threads(1)
    torch._logging.set_logs(dynamo=logging.ERROR)  # stock torch reports hitting its recompile limit
    batch = torch.ones(4, 8)
    parts = {
        "cold": cold_start,
        "serving": serving_during_compile,
        "scaling": scaling,
        "install": install_time,
    }
    for name in sys.argv[1:] or parts:
        parts[name](batch)
