"""Every library test runs in a process of its own, through one of these decorators."""

import collections
import contextlib
import functools
import importlib.util
import os
import pkgutil
import queue
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from types import FunctionType
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.isolation import run_isolated
from torch_threadsafe._core.compile_lock import CompileLock
from torch_threadsafe._patch import PATCHES
from torch_threadsafe._patches.state.dtype_mode import real_default
from torch_threadsafe._registry import all_steps
from torch_threadsafe._stacks import current_frames, outwards_from
from torch_threadsafe._targets import expects_its_targets

os.environ["OMP_NUM_THREADS"] = "1"  # for the children: an OpenMP pool does not survive a fork

STEPS = all_steps()
TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# The default on free-threaded Python. torch's own context variables then reach the threads of a test.
INHERITS_CONTEXT = bool(getattr(sys.flags, "thread_inherit_context", False))


def needs(*packages):
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


needs_triton, needs_transformers = needs("triton"), needs("transformers")


class Scenario(NamedTuple):
    """A test's function, and how to run it."""

    function: Callable
    args: tuple = ()
    installed: bool = True
    fresh: bool = False  # in a new interpreter, rather than a fork of one that has compiled
    seconds: float = 150

    def run(self, skip=()):
        preload = None if self.fresh else "tests.library.preload"
        where, options = (self.function.__module__, self.function.__name__), {"seconds": self.seconds}
        return run_isolated(
            *where, *self.args, installed=self.installed, skip=skip, preload=preload, **options
        )

    def must_pass(self):
        outcome = self.run()
        assert not outcome.problem, outcome.problem
        return outcome


class Cure(NamedTuple):
    """The claim that a scenario shows `symptom` without any one of `steps`."""

    scenario: Scenario
    steps: list
    symptom: str
    where: bool  # whether this torch has the race, for a step that it needs for other races

    def must_fail_without(self, steps):
        problem = self.scenario.run(steps).problem
        assert problem, f"passes without {steps}"
        assert re.search(self.symptom, problem.partition("\nTraceback")[0]), problem

    def check(self):
        """This leaves out all the steps at once. scripts/leave_out_steps.py takes them one by one."""
        applied = self.scenario.must_pass().applied
        if self.where and applied.intersection(self.steps):
            self.must_fail_without(self.steps)


def _as_test(test, function, cures=()):
    test.scenario, test.cures, test.__doc__ = function, cures, function.__doc__
    return test


def isolated(**options):
    """The function must pass after install(), or on stock torch if `installed` is false."""

    def decorate(function):
        def test():
            Scenario(function, **options).must_pass()

        return _as_test(test, function)

    return decorate


def as_on_stock(function=None, *, needs="", symptom="Error"):
    """The function must pass on stock torch and after install(), and fail without the steps it `needs`."""
    if function is None:
        return functools.partial(as_on_stock, needs=needs, symptom=symptom)
    cure = Cure(Scenario(function), needs.split(), symptom, True)

    @pytest.mark.parametrize("installed", [False, True], ids=["stock", "installed"])
    def test(installed):
        cure.check() if installed else Scenario(function, installed=False).must_pass()

    return _as_test(test, function, [cure])


def _steps(names):
    """A patch's name stands for all of its own steps."""
    return [s for n in names.split() for s in ([x.name for x in PATCHES[n].steps] if n in PATCHES else [n])]


def cured_by(steps, symptom, *, where=True, **options):
    """The function must pass after install(), and fail with `symptom` when only `steps` are left out."""

    def decorate(function):
        cure = Cure(Scenario(function, **options), _steps(steps), symptom, where)

        def test():
            cure.check()

        return _as_test(test, function, [cure])

    return decorate


def each_cured_by(steps, symptom, *, where=True, **options):
    """One test for each of `steps`, which is passed to the function. Skips those that this torch lacks."""

    def decorate(function):
        cures = {step: Cure(Scenario(function, (step,), **options), [step], symptom, where) for step in steps}

        @pytest.mark.parametrize("step", cures)
        def test(step):
            if not expects_its_targets(STEPS[step]):
                pytest.skip("this torch has no such code")
            cures[step].check()

        return _as_test(test, function, list(cures.values()))

    return decorate


def all_cures(with_gpu=True):
    """Every claim that a test makes, each with its test."""
    modules = [m.name for m in pkgutil.iter_modules([os.path.dirname(__file__)])]
    names = [name for name in modules if name.startswith("test_") and (with_gpu or "gpu" not in name)]
    tests = [t for name in names for t in vars(importlib.import_module(f"{__package__}.{name}")).values()]
    return [
        (test, cure) for test in tests if type(test) is FunctionType for cure in getattr(test, "cures", ())
    ]


def inside(context, gate):
    def block():
        with context():
            gate()

    return block


def overlap(context, other_context=None):
    """Two threads enter a block, and leave it in the order in which they entered."""
    gates = Gate(), Gate()
    race(inside(context, gates[0]), gates[0], inside(other_context or context, gates[1]), gates[1])


def beside(context, function):
    """The result of `function` while another thread is in a block."""
    gate = Gate()
    return race(inside(context, gate), gate, function)[1]


def older_thread():
    """A function that runs its argument on a thread which no hand-over reaches from now on."""
    jobs, results = queue.SimpleQueue(), queue.SimpleQueue()
    Worker(lambda: collections.deque((results.put(job()) for job in iter(jobs.get, None)), 0))
    return lambda job: (jobs.put(job), results.get(timeout=TIMEOUT))[1]


def together(function, count):
    """Call `function(index)` on `count` threads that start together, and return the results."""
    barrier = threading.Barrier(count)

    def run(index):
        barrier.wait(TIMEOUT)
        return function(index)

    workers = [Worker(lambda index=index: run(index)) for index in range(count)]
    return [worker.result(5 * TIMEOUT) for worker in workers]


def waits_for_the_compile_lock(worker):
    """Whether `worker` comes to wait for the lock, rather than to its end."""
    deadline = time.monotonic() + TIMEOUT
    while worker.is_alive():
        frame = current_frames().get(worker.ident)
        if any(each.f_code is CompileLock._wait.__code__ for each in outwards_from(frame)):
            return True
        assert time.monotonic() < deadline, "the thread neither waits nor ends"
        worker.join(0.01)
    return False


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


@contextlib.contextmanager
def watching_the_real_default():
    """Yields a list of the dtypes that `scoped()` or an adapter has shown to the whole process."""
    shown, show = [], real_default.show
    with mock.patch.object(real_default, "show", lambda dtype: (shown.append(dtype), show(dtype))):
        yield shown
