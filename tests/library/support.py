"""Every library test runs in a process of its own, through one of these decorators."""

import importlib.util
import os
import re
import threading

import pytest
import torch

from torch_threadsafe._check.harness import TIMEOUT, Worker
from torch_threadsafe._check.isolation import run_isolated

os.environ["OMP_NUM_THREADS"] = "1"  # for the children: an OpenMP pool does not survive a fork

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def _run(scenario, skip, fresh, seconds):
    preload = None if fresh else "tests.library.preload"
    return run_isolated(scenario.__module__, scenario.__name__, skip=skip, preload=preload, seconds=seconds)


def _as_test(test, scenario):
    test.scenario, test.__doc__ = scenario, scenario.__doc__
    return test


def isolated(*, installed=True, fresh=False, seconds=150):
    """The function must pass after install(), or on stock torch. `fresh` gives it a new interpreter."""

    def decorate(scenario):
        def test():
            problem = _run(scenario, () if installed else None, fresh, seconds).problem
            assert not problem, problem

        return _as_test(test, scenario)

    return decorate


def as_on_stock(scenario):
    """The function must pass both on stock torch and after install()."""

    @pytest.mark.parametrize("skip", [None, ()], ids=["stock", "installed"])
    def test(skip):
        problem = _run(scenario, skip, fresh=False, seconds=150).problem
        assert not problem, problem

    return _as_test(test, scenario)


def cured_by(patch, symptom, *, where=True, fresh=False, seconds=150):
    """The function must pass after install(), and fail with `symptom` when only `patch` is left out.

    `where` says whether this torch has the race, for a patch that it needs for other races.
    """

    def decorate(scenario):
        def test():
            cured = _run(scenario, (), fresh, seconds)
            assert not cured.problem, cured.problem
            if where and patch not in cured.not_needed:
                problem = _run(scenario, [patch], fresh, seconds).problem
                assert problem, f"passes without {patch}"
                assert re.search(symptom, problem.partition("\nTraceback")[0]), problem

        test.patch = patch
        return _as_test(test, scenario)

    return decorate


def together(function, count):
    """Call `function(index)` on `count` threads that start together, and return the results."""
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait(TIMEOUT)
        return function(index)

    workers = [Worker(lambda index=index: run(index)) for index in range(count)]
    return [worker.result(5 * TIMEOUT) for worker in workers]


def on_autograd_thread(function):
    """The result of `function`, called in a backward pass on one of autograd's own threads.

    Without a GPU the only way there is to nest backward passes more deeply than one thread takes them.
    """
    caller, results = threading.get_ident(), []

    def nest(gradient=None):
        if threading.get_ident() != caller:
            results.append(function())
            return
        with torch.enable_grad():
            x = torch.ones((), requires_grad=True)
            x.register_hook(nest)
            x.backward()

    nest()
    return results[0]
