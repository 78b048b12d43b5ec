"""What users prove their own code with: `hammer`, the pytest plugin, and patches in child processes."""

import dataclasses
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT
from torch_threadsafe.testing import hammer

from .support import cured_by, isolated

X = torch.ones(64)


def slowly(value):
    """Lets the other threads in, as real work between two steps would."""
    time.sleep(0.002)
    return value


@cured_by("random_streams.cpu", "another value")
def test_hammer_catches_seeded_draws():
    def sample(seed):
        torch.manual_seed(seed)
        return [slowly(torch.rand(2)) for _ in range(3)]

    hammer(sample, [(1,), (2,)])


@cured_by("random_streams.cpu", "wrong gradient")
def test_hammer_catches_checkpointed_dropout():
    def step(x):
        y = checkpoint(lambda x: F.dropout(slowly(F.dropout(x))), x, use_reentrant=False)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y), "a wrong gradient"

    hammer(step, [(X.clone().requires_grad_(),)])


@cured_by("fx_patches tracing", "raised|another value")
def test_hammer_catches_traces_beside_eager_calls():
    class Slow(torch.nn.Module):
        def forward(self, x):
            return slowly(x)

    model = torch.nn.Sequential(Slow(), torch.nn.Linear(64, 64), Slow(), torch.nn.Linear(64, 64))
    hammer(
        lambda trace: (torch.fx.symbolic_trace(model) if trace else model)(X), [(True,), (False,)], rounds=5
    )


@isolated(installed=False)
def test_hammer_catches_a_race_in_the_users_code_and_shows_the_input_and_stacks():
    class Scaler:
        def __call__(self, x, factor):
            self.factor = factor
            meet = both_inside.wait if next(calls) < 2 else float
            meet(TIMEOUT)
            scaled = x * self.factor
            meet(TIMEOUT)
            return {"scaled": scaled}

    both_inside, calls = threading.Barrier(2), itertools.count()
    with pytest.raises(AssertionError, match=r"(?s)input \d, \(tensor.*result\['scaled'\].*Thread hammer-"):
        hammer(Scaler(), [(X, 2), (X, 3)], threads=2, rounds=1)


@isolated(installed=False)
def test_hammer_reports_an_error_and_a_hang():
    with pytest.raises(AssertionError, match=r"(?s)input 1, \(0,\).*ZeroDivisionError") as caught:
        hammer(lambda n: 1 / n, [(1,), (0,)])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)

    def never_released(n):
        return lock.acquire(timeout=TIMEOUT)

    lock, interval = threading.Lock(), sys.getswitchinterval()
    with pytest.raises(AssertionError, match=r"(?s)Not done after 1 s.*input 0.*in never_released"):
        hammer(never_released, [(7,)], threads=2, timeout=1)
    assert sys.getswitchinterval() == interval


@isolated(installed=False)
def test_hammer_passes_safe_code_whatever_it_returns_or_does_to_its_arguments():
    @dataclasses.dataclass
    class Output:
        values: torch.Tensor
        note: str

    def safe(x, items):
        items.append(x.add_(1))
        calls.append(threading.current_thread().name)
        return Output(x / 0 - x / 0, "nan"), len(items), x.numpy(), None

    calls = []
    hammer(safe, [(X, []), (X + 1, [1])], threads=3, rounds=4)
    assert (len(calls), len(set(calls)), X[0]) == (3 * 4 * 2 + 2, 3, 1)
    with pytest.raises(TypeError, match="tuple of arguments"):
        hammer(safe, [X])


def applied_patches():
    return sorted(name for name, patch in torch_threadsafe.status().items() if patch.state.value != "skipped")


@cured_by("children", "the child has", fresh=True)
def test_children_get_their_parents_patches():
    torch_threadsafe.uninstall()
    torch_threadsafe.install(skip="stance")
    os.environ.pop("TORCH_THREADSAFE_SKIP")
    for method in ("spawn", "forkserver"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            theirs = pool.submit(applied_patches).result(2 * TIMEOUT)
        assert theirs == applied_patches() and "stance" not in theirs, f"the child has {theirs}"


@isolated(fresh=True)
def test_a_child_imports_torch_only_if_it_wants_to_and_is_patched_then():
    modules = "__import__('sys').modules"
    is_patched = f"{modules}['torch_threadsafe'].status()['settings'].state == 'applied'"
    for first in ("torch", "torch_threadsafe"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            checks = f"'torch' not in {modules}", f"__import__('{first}') and {is_patched}"
            assert all(pool.submit(eval, check).result(2 * TIMEOUT) for check in checks)


@pytest.mark.parametrize("flags", [[], ["--torch-threadsafe"]])
def test_the_plugin_installs_only_when_it_is_asked_to(flags, tmp_path):
    check = (
        "sys.modules['torch_threadsafe'].status()['stance'].state.value != 'skipped'"
        if flags
        else "'torch' not in sys.modules"
    )
    (tmp_path / "test_it.py").write_text(f"import sys\ndef test(): assert {check}")
    environment = {
        **os.environ,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, "-m", "pytest", "-p", "pytest_torch_threadsafe", *flags]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout
