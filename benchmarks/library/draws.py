"""What install() costs draws: alone, and beside a seeded thread. Uses a GPU too, if there is one."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch
from timing import installed, medians, report, seconds_per_call


@contextmanager
def beside_a_seeded_thread():
    seeded, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (torch.manual_seed(1), seeded.set(), done.wait(600)))
    with installed():
        thread.start()
        seeded.wait(60)
        yield
        done.set()
        thread.join(60)


def calls():
    x, pool = torch.ones(8), ThreadPoolExecutor(1)
    yield "rand(8)", lambda: torch.rand(8)
    yield "rand(100,000)", lambda: torch.rand(100_000)
    yield "dropout", lambda: torch.nn.functional.dropout(x)
    yield "nn.Linear(8, 8)", lambda: torch.nn.Linear(8, 8)
    if torch.cuda.is_available():
        on_gpu = x.cuda()
        yield "dropout on the GPU", lambda: torch.nn.functional.dropout(on_gpu)
    yield "a task of a pool", lambda: pool.submit(int).result(60)


if __name__ == "__main__":
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}")
    torch.set_num_threads(1)
    variants = {"stock": nullcontext, "installed": installed, "contended": beside_a_seeded_thread}
    for title, call in calls():
        figures = {name: [] for name in variants}
        for _ in range(21):
            for name, variant in variants.items():
                with variant():
                    figures[name].append(seconds_per_call(call, 20 if "100" in title else 100))
        report(title, medians(figures), "us", 1e6)
