"""Timing that stands up to a noisy machine: the variants alternate, and each pair gives one ratio."""

import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch_threadsafe


@contextmanager
def installed():
    torch_threadsafe.install()
    try:
        yield
    finally:
        torch_threadsafe.uninstall()


def seconds_per_call(call, calls):
    """The best of eight batches, which leaves out interruptions and the interpreter's warm-up."""
    batches = []
    for _ in range(8):
        start = time.thread_time()
        for _ in range(calls):
            call()
        batches.append((time.thread_time() - start) / calls)
    return min(batches)


def compare(measure, variants, rounds):
    """Measure the variants in turn, and return their `medians`.

    `variants` maps a name to `(needs_install, argument for measure)`.
    """
    figures = {name: [] for name in variants}
    for _ in range(rounds):
        for name, (needs_install, argument) in variants.items():
            with installed() if needs_install else nullcontext():
                figures[name].append(measure(argument))
    return medians(figures)


def medians(figures):
    """Map each variant to its median figure, and its median ratio to the first variant of the same round."""
    base = next(iter(figures.values()))
    return {
        name: (statistics.median(own), statistics.median(a / b for a, b in zip(own, base, strict=True)))
        for name, own in figures.items()
    }


def report(title, results, unit, scale=1):
    cells = (
        f"{name} {figure * scale:.2f} {unit} ({ratio:.3f}x)" for name, (figure, ratio) in results.items()
    )
    print(f"{title:34}", "   ".join(cells), flush=True)


def on_threads(function, count):
    """Run `function(index)` on `count` threads that start together."""
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda i: (barrier.wait(60), function(i))[1], range(count), timeout=600))


def in_a_process(prepare, *arguments):
    """Fork, and return a function that calls `prepare(*arguments)`'s result there.

    Some of what install() does lasts for the process, and taking it off again makes Python relearn its code.
    """

    def serve():
        measure = prepare(*arguments)
        while True:
            theirs.send(measure(*theirs.recv()))

    def call(*arguments):
        ours.send(arguments)
        if not ours.poll(300):
            raise TimeoutError(arguments)
        return ours.recv()

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    context.Process(target=serve, daemon=True).start()
    return call
