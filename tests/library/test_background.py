"""compile_in_background: no call waits, and no later call is wrong."""

import random
import subprocess
import sys
import threading
import time
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch

import torch_threadsafe
from torch_threadsafe import (
    ThreadSafetyWarning,
    UnsupportedError,
    compile_in_background,
    stats,
    wait_for_compiles,
)
from torch_threadsafe._check.harness import TIMEOUT
from torch_threadsafe._check.races import Backend
from torch_threadsafe._patches.background.misses import MOST_CHANGES
from torch_threadsafe._patches.background.worker import MOST_PENDING
from torch_threadsafe._patches.dynamo.contexts import context_of

from .support import cured_by, isolated, needs_transformers

X = torch.arange(1.0, 5.0)
SCALE = 2


class Held(Backend):
    """Holds each compile, after it has been traced, until `go` is set."""

    def __init__(self):
        self.reached, self.go = threading.Event(), threading.Event()
        super().__init__(lambda: (self.reached.set(), self.go.wait(TIMEOUT)))


def warm(call, most=6):
    """Call until no part of the call is eager, and return the last result."""
    for _ in range(most):
        before = stats()["eager_calls"]
        result = call()
        assert wait_for_compiles(2 * TIMEOUT)
        if stats()["eager_calls"] == before:
            return result
    raise AssertionError(f"it is still eager: {stats()}")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.shift, self.steps = (
            torch.nn.Linear(4, 4),
            torch.nn.BatchNorm1d(4),
            1,
            [1],
        )

    def forward(self, x, options=None):
        x = self.linear(x) * SCALE + self.shift + len(self.steps) + hasattr(self, "extra")
        return (x.sin() if self.training else x.cos()) * (options or {}).get("factor", 1)


@cured_by("background", "needs the patch")
def test_a_call_runs_eagerly_while_it_compiles_and_later_ones_use_the_graph():
    backend = Held()
    compiled = compile_in_background(lambda x: x.sin(), backend=backend)
    for _ in range(3):
        assert torch.equal(compiled(X), X.sin())
    assert backend.reached.wait(TIMEOUT) and not wait_for_compiles(0.01)
    assert torch.equal(compiled(X), X.sin())
    assert [stats()[name] for name in ("eager_calls", "pending_compiles", "lock_waits")] == [4, 1, 0]
    backend.go.set()
    assert wait_for_compiles(TIMEOUT)
    for _ in range(2):
        assert torch.equal(compiled(X), X.sin())
    assert (backend.compiles, backend.runs, stats()["eager_calls"], stats()["pending_compiles"]) == (
        1,
        2,
        4,
        0,
    )


@isolated()
def test_new_shapes_graph_breaks_and_the_callers_settings():
    def function(x):
        x = x @ x.T
        torch._dynamo.graph_break()
        return x.tanh()

    backend = Backend()
    compiled = compile_in_background(function, backend=backend)
    settings = [
        torch.enable_grad,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
    ]
    for setting in settings:
        with setting():
            x = torch.ones(2, 3)
            torch.testing.assert_close(warm(lambda x=x: compiled(x)), function(x))
    warm(lambda: compiled(torch.ones(3, 3)))
    compiles, runs, eager = backend.compiles, backend.runs, stats()["eager_calls"]
    torch.testing.assert_close(compiled(torch.ones(9, 3)), function(torch.ones(9, 3)))
    assert (backend.compiles, backend.runs, stats()["eager_calls"]) == (compiles, runs + 2, eager)


@isolated()
def test_training_compiles_both_passes_and_changes_nothing_that_the_program_sees():
    def train(wrap, settle):
        torch.manual_seed(0)
        random.seed(0)
        model, log = torch.nn.Sequential(Model(), torch.nn.BatchNorm1d(4), torch.nn.Dropout()), []

        def step(x, log):
            log.append(x.add_(1).sum())
            return model(x).square().sum()

        step, x = wrap(step), torch.randn(8, 4)
        for _ in range(4):
            log.append(0)
            step(x, []).backward()
            settle()
        return (
            x,
            [p.grad for p in model[1].parameters()],
            model.state_dict(),
            len(log),
            torch.rand(2),
            random.random(),
        )

    def settle():
        assert wait_for_compiles(TIMEOUT)

    want = train(lambda step: step, settle)
    torch.testing.assert_close(
        train(lambda step: compile_in_background(step, backend="aot_eager"), settle), want
    )
    assert (stats()["eager_calls"], stats()["compiles"]) == (1, 1)  # A lazy backward would count as a second.


def set_global(model, options, value):
    global SCALE
    SCALE = 2 + value


CHANGES = {
    "argument": lambda model, options, value: options.update(factor=2 + value),
    "attribute": lambda model, options, value: setattr(model, "shift", 1 + value),
    "list": lambda model, options, value: model.steps.append(1) if value else model.steps.pop(),
    "new attribute": lambda model, options, value: (
        setattr(model, "extra", 1) if value else delattr(model, "extra")
    ),
    "global": set_global,
    "mode": lambda model, options, value: model.train(not value),
}


@isolated()
def test_what_the_caller_changes_during_the_compile_never_misleads_a_later_call():
    for name, change in CHANGES.items():
        torch.compiler.reset()
        model, options, backend = Model(), {"factor": 2}, Held()
        compiled = compile_in_background(model, backend=backend)
        compiled(X, options)
        assert backend.reached.wait(TIMEOUT)
        change(model, options, 1)
        backend.go.set()
        assert wait_for_compiles(TIMEOUT)
        for value in (0, 1, 0):
            for _ in range(2):
                torch.testing.assert_close(compiled(X, options), model(X, options), msg=name)
                assert wait_for_compiles(TIMEOUT)
            change(model, options, value)
        assert backend.runs >= 3, name


@isolated()
def test_a_value_that_is_changed_for_the_trace_and_changed_back_for_the_guards_is_noticed():
    model, blocker, backend = Model(), Held(), Held()
    compile_in_background(lambda x: x + 1, backend=blocker)(X)
    compiled = compile_in_background(model, backend=backend)
    compiled(X)
    model.eval()
    blocker.go.set()
    assert backend.reached.wait(TIMEOUT)
    model.train()
    backend.go.set()
    assert wait_for_compiles(TIMEOUT)
    torch.testing.assert_close([compiled(X), warm(lambda: compiled(X))], [model(X)] * 2)


@isolated()
def test_the_arguments_are_compiled_as_they_were_before_the_call_changed_them():
    class Cache:
        def __init__(self):
            self.seen = []

    def function(x, cache):
        cache.seen.append(x)
        return x * len(cache.seen)

    blocker, backend = Held(), Backend()
    compile_in_background(lambda x: x + 1, backend=blocker)(X)
    compiled, x = compile_in_background(function, backend=backend), X.clone()
    compiled(x, Cache())
    x.unsqueeze_(0)
    blocker.go.set()
    assert wait_for_compiles(TIMEOUT)
    assert torch.equal(compiled(X, cache := Cache()), X) and (len(cache.seen), backend.runs) == (1, 1)


@isolated()
def test_an_argument_that_the_code_also_reaches_in_another_way_is_not_copied():
    shared = [1]

    def function(x, items):
        items[0] = 5
        total = x * shared[0]
        items[0] = 1
        return total + (items is shared)

    compiled = compile_in_background(function, backend="eager")
    assert torch.equal(warm(lambda: compiled(X, shared)), 5 * X + 1)


@isolated()
def test_a_finished_compile_is_dropped_once_an_object_that_it_knows_by_id_has_died():
    """Another object could get that id, and pass its guard."""
    holder = SimpleNamespace(kind=type("First", (), {"factor": 2}))
    compiled = compile_in_background(lambda x: x * holder.kind.factor, backend="eager")
    compiled(X)
    assert wait_for_compiles(TIMEOUT)
    (codes,) = context_of(compiled).callback._threadsafe_background._codes.values()
    ((finished,),) = (code.ready.values() for code in codes.values())
    assert finished.is_current()
    assert not finished._replace(identified=[*finished.identified, weakref.ref(Backend())]).is_current()
    assert holder.kind in [ref() for ref in finished.identified]


@isolated()
def test_a_failed_compile_warns_once_and_that_variant_alone_stays_eager():
    def backend(graph, inputs):
        if inputs[0].dtype is torch.float64:
            raise RuntimeError("no doubles here")
        return graph

    compiled = compile_in_background(lambda x: x + 1, backend=backend)
    with pytest.warns(ThreadSafetyWarning, match="no doubles here") as caught:
        for _ in range(3):
            assert torch.equal(compiled(X.double()), X.double() + 1) and wait_for_compiles(TIMEOUT)
    assert (len(caught), stats()["failed_compiles"], stats()["eager_calls"]) == (1, 1, 3)
    assert torch.equal(warm(lambda: compiled(X)), X + 1)


@isolated()
def test_fullgraph_is_the_workers_to_enforce():
    whole = compile_in_background(fullgraph=True, backend="eager")(lambda x: x + 1)
    assert torch.equal(warm(lambda: whole(X)), X + 1)
    broken = compile_in_background(
        lambda x: (torch._dynamo.graph_break(), x + 2)[1], fullgraph=True, backend="eager"
    )
    with pytest.warns(ThreadSafetyWarning, match="graph_break"):
        assert torch.equal(broken(X), X + 2) and wait_for_compiles(TIMEOUT)


@isolated()
def test_a_value_that_never_stands_still_is_named():
    model = Model()
    compiled = compile_in_background(model, backend=Backend(lambda: model.steps.append(1)))
    with pytest.warns(ThreadSafetyWarning, match="steps.* changed while it compiled"):
        for _ in range(MOST_CHANGES):
            compiled(X)
            assert wait_for_compiles(TIMEOUT)
    torch.testing.assert_close(compiled(X), model(X))
    assert (stats()["pending_compiles"], stats()["failed_compiles"]) == (0, 1)


@isolated()
def test_the_queue_is_bounded_and_holds_no_duplicates():
    backend = Held()
    compiled = compile_in_background(lambda x: x + 1, backend=backend)
    for size in (2, 3, 2, 3):
        compiled(torch.ones(size))
    assert stats()["pending_compiles"] == 2
    for size in range(4, 2 * MOST_PENDING):
        compiled(torch.ones(size))
    assert stats()["pending_compiles"] == MOST_PENDING
    backend.go.set()
    assert wait_for_compiles(TIMEOUT) and backend.compiles == 2  # one static, and one for all other sizes


@isolated(installed=False)
def test_it_installs_by_itself_but_respects_a_skip():
    torch_threadsafe.install(skip="background")
    with pytest.raises(UnsupportedError, match="skipped"):
        compile_in_background(torch.sin)
    torch_threadsafe.uninstall()
    compiled = compile_in_background(torch.nn.Linear(4, 2), backend="eager")
    assert warm(lambda: compiled(X)).shape == (2,)


@needs_transformers
@isolated()
def test_a_transformers_model_warms_up_under_steady_calls():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)).eval(), torch.arange(5)[None]
    compiled, deadline = compile_in_background(model, backend="eager"), time.monotonic() + 2 * TIMEOUT
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", ThreadSafetyWarning)
        while not stats()["compiles"] and not stats()["failed_compiles"] and time.monotonic() < deadline:
            compiled(ids)
            time.sleep(0.05)
        torch.testing.assert_close(warm(lambda: compiled(ids)).logits, model(ids).logits)
    assert stats()["failed_compiles"] == 0


def test_a_compile_that_never_ends_does_not_hold_up_the_exit():
    program = """
import threading, torch, torch_threadsafe
began = threading.Event()
def backend(graph, inputs):
    began.set()
    while True:
        torch.ones(3).sum()
torch_threadsafe.compile_in_background(lambda x: x + 1, backend=backend)(torch.ones(3))
assert began.wait(100)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
