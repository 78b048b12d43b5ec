"""The race finder. Each program runs twice, on threads that only an event or nothing keeps in order."""

import ast
import copy
import gc
import io
import itertools
import os
import queue
import re
import subprocess
import sys
import threading
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

from torch_threadsafe import Replicas
from torch_threadsafe._check.harness import TIMEOUT, Worker
from torch_threadsafe._check.races import Backend
from torch_threadsafe._finder.lines import uses_in
from torch_threadsafe._finder.tracing import finding_races
from torch_threadsafe.testing import hammer

from .support import isolated, together

X = torch.ones(2, 4)


def races_in(prepare):
    """`prepare()` gives two jobs. The second begins when the first is done, so no answer is ever wrong."""
    with finding_races() as reports:
        first, second = prepare()
        done = threading.Event()
        later = Worker(lambda: done.wait(TIMEOUT) and second())
        Worker(lambda: (first(), done.set())).result()
        later.result()
    return reports


class Helper:
    def __init__(self):
        self.__last, self.seen = None, {}

    def pass_on(self, x):
        self.__last = x + 0
        return self.__last


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop, self.helper = nn.Linear(4, 4), nn.Dropout(0), Helper()
        self.grids, self.buffer, self.log, self.calls = [None, None], torch.zeros(2, 4), [], 0
        self.eval()

    def forward(self, x):
        return self.drop(self.layer(x))


class Holder:
    def __init__(self, model):
        self.model = model


class Ensemble:
    def __init__(self):
        self.models = [Net()]

    def __call__(self, x):
        return self.models[0](x)


def attribute(model):
    model.memory = model(X)
    return model.memory


def by_name(model, name="memory"):
    setattr(model, name, model(X))
    return getattr(model, name)


def item(model):
    grids = model.grids
    grids[1] = model(X)
    return grids[1]


def helper(model):
    return model.helper.pass_on(X)


def hook(model):
    with model.layer.register_forward_hook(lambda *_: None):
        model(X)


def mode(model):
    model.train()(X)
    model.eval()


def scratch(model):
    return model.buffer.copy_(X).sum()


def counter(model):
    model.calls += 1


def cast(model):
    model.double()(X.double())
    model.float()


def saliency(model):
    model.zero_grad()
    model(X).sum().backward()
    return model.layer.weight.grad


OWN_STATE = {
    attribute: r"model\.memory",
    by_name: r"model\.memory",
    item: r"\.grids\[1\]",
    helper: r"\.helper\._Helper__last",
    hook: r"\.layer\._forward_hooks",
    mode: r"\.training",
    scratch: r"\.buffer",
    counter: r"\.calls",
    saliency: r"\.layer\.weight\.grad",
    cast: r"\.layer\.weight\.data",
}


@isolated()
def test_it_names_state_on_a_model_and_is_silent_after_the_cure_or_under_a_lock():
    def twice(call):
        return call, call

    def borrowing(pool):
        with pool.borrow() as model:
            request(model)

    def locked(lock, model):
        with lock:
            request(model)

    def from_a_queue(models):
        request(model := models.get(timeout=TIMEOUT))
        models.put(model)

    def filled(models):
        models.put(Net())
        return models

    for request, path in OWN_STATE.items():
        report, *_ = races_in(lambda: twice(lambda model=Net(): request(model)))  # noqa: B008, B023
        assert re.match(rf"race on \S*{path.removeprefix('model')}", report) and "Replicas" in report, report
        _, *threads = report.split("  Thread '")
        assert [f"in {request.__name__}\n" in each and __file__ in each for each in threads] == [True] * 2
        cures = {
            borrowing: [lambda: [Replicas(Net())]],
            from_a_queue: [lambda: [filled(queue.Queue())], lambda: [filled(queue.SimpleQueue())]],
            locked: [
                lambda kind=kind: [getattr(threading, kind)(), Net()]
                for kind in ("Lock", "RLock", "Condition", "Semaphore")
            ],
        }
        for cure, makers in cures.items():
            for make in makers:
                assert not races_in(lambda: twice(lambda given=make(): cure(*given))), (request, cure)  # noqa: B008, B023


@isolated()
def test_it_watches_what_holds_a_list_of_models():
    (report,) = races_in(lambda: [lambda ensemble=Ensemble(): attribute(ensemble)] * 2)  # noqa: B008
    assert re.match(r"race on \w+\.memory \(class Ensemble\)", report), report


@isolated(installed=False)
def test_it_reads_a_file_though_a_finalizer_parses_another():
    def interrupt(phase, info):
        if sys._getframe(1).f_code is ast.parse.__code__ and not interrupted:
            interrupted.append(ast.parse("1"))

    interrupted = []
    gc.callbacks.append(interrupt)
    assert uses_in(__file__)


@isolated()
def test_it_names_weights_that_change_under_a_call_or_a_save():
    def by_hand():
        for weight in model.parameters():
            weight.data.mul_(2)

    def reload(pool):
        with pool.exclusive() as original:
            original.load_state_dict(state)

    def call(pool):
        with pool.borrow() as own:
            own(X)

    model = Net()
    model(X).sum().backward()
    state, step = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), foreach=True).step
    for change in (lambda: model.load_state_dict(state), step, by_hand):
        for use in (lambda: model(X), lambda live=model.state_dict(): torch.save(live, io.BytesIO())):  # noqa: B008
            (report,) = races_in(lambda jobs=(use, change): jobs)
            assert re.match(r"race on \S*layer\.weight", report) and "exclusive()" in report, report
    assert not races_in(lambda: (lambda: torch.save(state, io.BytesIO()), step))
    pool = Replicas(model)
    assert not races_in(lambda: (lambda: call(pool), lambda: reload(pool)))


@isolated()
def test_it_names_torchs_settings_and_a_seeded_stream():
    def precision():
        torch.set_float32_matmul_precision("high")
        torch.set_float32_matmul_precision("highest")

    def flag():
        torch.backends.mkldnn.enabled = not torch.backends.mkldnn.enabled

    def seed_and_share(generator):
        torch.manual_seed(0)
        drawn = threading.Event()
        other = Worker(lambda: (torch.rand(1), drawn.set()))
        drawn.wait(TIMEOUT)
        torch.rand(1, generator=generator)
        other.result()

    for change, name in ((precision, "set_float32_matmul_precision"), (flag, "backends.mkldnn.enabled")):
        (report,) = races_in(lambda change=change: (lambda: X @ X.T, change))
        assert report.startswith(f"race on torch.{name}") and "scoped(matmul_precision=" in report, report
    (report,) = races_in(lambda: (lambda: seed_and_share(None), int))
    assert "random stream" in report and "torch.Generator" in report and "in seed_and_share" in report
    assert not races_in(lambda: (lambda: seed_and_share(torch.Generator()), int))
    assert not races_in(lambda: [lambda: (torch.manual_seed(0), torch.rand(1))] * 2)


@isolated()
def test_it_names_the_swaps_that_install_cannot_keep_to_their_thread():
    def calls_with(name):
        model = Net()
        model.forward = lambda x: model.layer(x) + model.buffer
        tensors = {name: torch.ones(4, 4) if "." in name else X}
        return lambda: torch.func.functional_call(model, tensors, X), lambda: model(X)

    def swap_method(cls=nn.Module):
        register = cls.register_parameter
        cls.register_parameter = lambda *args: register(*args)
        cls.register_parameter = register

    (report,) = races_in(lambda: calls_with("buffer"))  # which is a plain attribute
    assert report.startswith("race on model.buffer"), report
    assert not races_in(lambda: calls_with("layer.weight"))
    (report,) = races_in(lambda: (swap_method, lambda: nn.Linear(2, 2)))
    assert "Module.register_parameter" in report.partition("\n")[0], report


@isolated()
def test_it_is_silent_on_threads_that_hook_models_of_their_own():
    def hooked():
        with (model := Net()).register_forward_hook(lambda *_: None):
            model(X)

    assert not races_in(lambda: (hooked, hooked))


@isolated()
def test_it_is_silent_on_sound_programs_and_changes_nothing():
    def harmless(index):
        nonlocal total
        model.eval()(X)
        model.for_plots, model.grids[index] = compiled(X), X + index
        model.log.append(model.grids[index])
        for _ in range(200):
            with lock:
                total += 1

    def in_step(index):
        if index:
            model.train()
        barrier.wait(TIMEOUT)
        return model(X)

    def publish():
        holders.append(Holder(Net()))
        holders[0].model.train()

    with finding_races() as reports:
        model, total, lock, barrier = Net(), 0, threading.Lock(), threading.Barrier(2)
        compiled = torch.compile(model, backend=(backend := Backend()), fullgraph=True)
        sys.setswitchinterval(1e-5)
        together(harmless, 2)
        together(in_step, 2)
        with ThreadPoolExecutor(2) as pool:
            for _ in range(4):
                pool.submit(attribute, model).result(TIMEOUT)
                futures.wait([pool.submit(attribute, model)], TIMEOUT)
            (jobs := queue.Queue()).put(model)
            pool.submit(lambda: (attribute(jobs.get_nowait()), jobs.task_done()))
            jobs.join()
            attribute(model)
        together(lambda _: attribute(Net()), 2)
    assert (reports, total, backend.compiles, backend.runs) == ([], 400, 1, 2), "".join(reports)
    holders = []
    assert not races_in(lambda: (publish, lambda: holders[0].model(X)))
    assert sys.gettrace() is None and type(threading.Lock()).__module__ == "_thread"


@isolated()
def test_hammer_names_the_race_or_says_that_the_function_is_random():
    def request(x):
        model.memory = x
        meet()
        return model.memory, meet()

    def meet():
        if next(calls) < 4:  # in each thread's first call
            both_inside.wait(TIMEOUT)

    model, both_inside, calls = Net(), threading.Barrier(2), itertools.count()
    with pytest.raises(AssertionError, match=r"(?s)another value.*race on model\.memory.*Replicas"):
        hammer(request, [{"x": X}, {"x": X + 1}, {"x": X + 2}], threads=2, rounds=1)
    with pytest.raises(AssertionError, match="this function is random"):
        hammer(nn.Dropout(), [(torch.ones(64),)], threads=2, rounds=1)
    with pytest.raises(AssertionError, match="keeps state"):
        hammer(iter(range(99)).__next__, [()], threads=2, rounds=1)


@isolated(installed=False)
def test_hammer_runs_generators_and_coroutines_to_their_end():
    def generator(x, *, fails):
        yield x.add_(1)
        yield 1 / (not fails)

    async def coroutine(x, *, fails):
        return x, 1 / (not fails)

    async def both(x, *, fails):
        yield await coroutine(x, fails=fails)

    for function in (generator, coroutine, both):
        hammer(function, [{"x": X, "fails": False}], threads=2, rounds=2)
        with pytest.raises(AssertionError, match="ZeroDivisionError"):
            hammer(function, [{"x": X, "fails": True}], threads=2, rounds=1)


PROGRAM = """
import contextlib, threading, torch
from conftest import lock
model = torch.nn.Identity()
def request(lock):
    with lock:
        model.memory = torch.ones(1)
        return model.memory
def started(lock):
    threads = [threading.Thread(target=request, args=[lock]) for _ in range(2)]
    return [thread.start() or thread for thread in threads]
def test_sound():
    [thread.join() for thread in started(lock)]
def test_racy():
    [thread.join() for thread in started(contextlib.nullcontext())]
if __name__ == "__main__":
    threading.Thread(target=lambda: threading.main_thread().join(60) or test_racy()).start()
"""


@pytest.mark.parametrize(
    ("command", "status", "summary"),
    [
        ("torch_threadsafe run", 66, "races found: 1"),
        ("pytest -p pytest_torch_threadsafe", 1, "1 failed, 1 passed"),
    ],
)
def test_the_flag_of_the_command_and_of_the_plugin(command, status, summary, tmp_path):
    (tmp_path / "test_it.py").write_text(PROGRAM)
    (tmp_path / "conftest.py").write_text("import threading; lock = threading.Lock()")
    own = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    arguments = [sys.executable, "-m", *command.split(), "--find-races", "test_it.py"]
    done = subprocess.run(arguments, cwd=tmp_path, env=os.environ | own, capture_output=True, timeout=200)
    output = (done.stdout + done.stderr).decode()
    assert done.returncode == status and "race on model.memory" in output and summary in output, output
