"""compile_in_background: calls do not wait for the backend, give eager's results, and get warm."""

import contextlib
import copy
import functools
import gc
import importlib.util
import logging
import os
import pickle
import random
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_threadsafe
from torch_threadsafe import (
    ThreadSafetyWarning,
    UnsupportedError,
    compile_in_background,
    compile_state,
    stats,
    wait_for_compiles,
    warm_up,
)
from torch_threadsafe._check.harness import TIMEOUT, Worker
from torch_threadsafe._check.races import Backend

from .support import cured_by, isolated, needs_transformers

X = torch.arange(1.0, 5.0)
WARM, COMPILING = {"state": "warm", "reason": ""}, {"state": "compiling", "reason": ""}


class Held(Backend):
    """Holds each compile until `go` is set."""

    def __init__(self, seconds=TIMEOUT):
        self.reached, self.go, self.gave_up = threading.Event(), threading.Event(), False
        super().__init__(lambda: self._hold(seconds))

    def _hold(self, seconds):
        self.reached.set()
        self.gave_up |= not self.go.wait(seconds)


@contextlib.contextmanager
def worker_held(*, with_the_lock=False, seconds=TIMEOUT, wait=True):
    """What is traced in this block is compiled after it. With the lock held, nothing can be traced."""
    held = Held(seconds)
    backend = aot_autograd(fw_compiler=held) if with_the_lock else held
    with torch.no_grad():
        compile_in_background(eval("lambda x: x + 1"), backend=backend)(X)
    assert held.reached.wait(TIMEOUT)
    yield
    held.go.set()
    assert (not wait or wait_for_compiles(TIMEOUT)) and not held.gave_up, "a call waited for the worker"


def warm(call, most=4):
    """Call until no part of the call is eager, and return the last result."""
    for _ in range(most):
        before = stats()["eager_calls"]
        result = call()
        assert wait_for_compiles(2 * TIMEOUT)
        if stats()["eager_calls"] == before:
            return result
    raise AssertionError(f"it is still eager: {stats()}")


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6), torch.nn.GELU())


@cured_by("background.answer_misses", "needs the patch")
def test_a_call_runs_eagerly_while_it_compiles_and_later_ones_use_the_graph():
    lines, backend = [], Held()
    logger = logging.getLogger("torch_threadsafe")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    compiled = compile_in_background(lambda x: x.sin(), backend=backend)
    assert compile_state(compiled) == {"state": "eager", "reason": "it has not been called yet"}
    for _ in range(3):
        assert torch.equal(compiled(X), X.sin())
    assert backend.reached.wait(TIMEOUT) and not wait_for_compiles(0.01)
    assert [stats()[name] for name in ("eager_calls", "pending_compiles", "lock_waits")] == [3, 1, 0]
    assert (compile_state(compiled), lines) == (COMPILING, [])
    backend.go.set()
    assert wait_for_compiles(TIMEOUT) and compile_state(compiled) == WARM
    assert len(lines) == 1 and lines[0].startswith(f"Compiled {compiled.__qualname__} in ")
    assert torch.equal(compiled(X), X.sin())
    assert (backend.compiles, backend.runs) == (1, 1)
    assert (stats()["eager_calls"], stats()["pending_compiles"]) == (3, 0)


@isolated()
def test_a_call_that_finds_the_compiler_busy_is_eager_and_warm_up_waits():
    def function(x):
        x = x.cos()
        torch._dynamo.graph_break()
        return x.tanh()

    backend = Backend()
    compiled = compile_in_background(function, backend=backend)
    with worker_held(with_the_lock=True):
        assert torch.equal(compiled(X), function(X)) and "busy" in compile_state(compiled)["reason"]
    assert torch.equal(warm_up(compiled, x=X), function(X))
    assert (compile_state(compiled), backend.compiles, backend.runs) == (WARM, 2, 2)
    assert compile_state(function)["state"] == "eager"


@isolated()
def test_new_kernels_for_a_gpu_first_run_while_the_worker_rests():
    """Their first launch times them. Any device but the CPU stands in for a GPU."""

    def backend(graph, inputs):
        def run(*args):
            runs.append(reached.set() or go.wait(TIMEOUT))
            return graph(*args)

        return run

    runs, reached, go, x = [], threading.Event(), threading.Event(), X.to("meta")
    compiled = compile_in_background(lambda x: x.sin(), backend=backend)
    compiled(x)
    assert wait_for_compiles(TIMEOUT)
    with worker_held():
        compiled(x)
        assert (runs, compile_state(compiled)) == ([], COMPILING)
    assert compile_state(compiled) == WARM

    first = Worker(lambda: compiled(x))
    assert reached.wait(TIMEOUT)
    compile_in_background(lambda x: x.cos(), backend="eager")(X)
    assert not wait_for_compiles(0.5)
    go.set()
    first.result()
    assert wait_for_compiles(5)
    with worker_held():
        compiled(x)
    assert runs == [True, True]


@isolated()
def test_each_device_has_a_recompile_limit_of_its_own():
    def serve(gradients):
        torch.compiler.reset()
        backend = Backend()
        compiled = compile_in_background(torch.nn.Tanh(), backend=backend, dynamic=False, recompile_limit=2)
        inputs = [torch.ones(size, device=device) for device in ("cpu", "meta") for size in (2, 3)]
        with torch.set_grad_enabled(gradients):
            warm(lambda: [(compiled(x), wait_for_compiles(TIMEOUT)) for x in inputs])
        return backend.compiles

    assert [Worker(functools.partial(serve, each)).result() for each in (False, True)] == [4, 4]


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return 2 * result if function is torch.ones else result


@isolated()
def test_the_backend_gets_the_settings_and_the_tensors_as_they_were_in_the_call():
    def function(x):
        return (x @ x.T).tanh(), torch.ones(2)

    @contextlib.contextmanager
    def by_hand():
        torch.set_default_dtype(torch.float64)
        yield
        torch.set_default_dtype(torch.float32)

    def described(results):
        return [(each.dtype, each.requires_grad, each.is_inference(), each.tolist()) for each in results]

    def call(setting, function):
        with setting():
            x = torch.full((2, 3), 1.0, requires_grad=True)
            results = described(function(x))
            x.requires_grad_(False).unsqueeze_(0)
            return results

    for setting in (
        torch.enable_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        Doubling,
        lambda: torch_threadsafe.scoped(default_dtype=torch.float64),
        by_hand,
    ):
        compiled = compile_in_background(function, backend="aot_eager")
        with worker_held():
            assert call(setting, compiled) == call(setting, function)
        assert warm(functools.partial(call, setting, compiled)) == call(setting, function)
    assert stats()["failed_compiles"] == 0


@isolated()
def test_training_compiles_both_passes_and_changes_nothing_that_the_program_sees():
    def train(wrap):
        torch.manual_seed(0)
        random.seed(0)
        model = torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(6), torch.nn.Dropout())
        step, x = wrap(lambda x: model(x.add_(1)).square().sum()), torch.randn(8, 4)
        for _ in range(3):
            loss = step(x.clone())
            loss.backward(retain_graph=True)
            loss.backward()
            assert wait_for_compiles(TIMEOUT)
        return [p.grad for p in model.parameters()], model.state_dict(), torch.rand(2), random.random()

    def backend(graph, inputs):
        torch.rand(3)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    got = train(lambda step: compile_in_background(step, backend=backend))
    torch.testing.assert_close(got, train(lambda step: step), atol=1e-4, rtol=1e-4)
    assert (stats()["eager_calls"], stats()["compiles"]) == (1, 1)  # A lazy backward would count as a second.


@isolated()
def test_what_the_backend_assumes_of_sizes_aliases_and_floats_is_guarded():
    def by_size(graph, inputs):
        small = bool(inputs[-1].shape[0] < 10)
        return lambda *args: (torch.tensor(small),)

    compiled = compile_in_background(lambda x: x.sum(), backend=by_size, dynamic=True)
    assert [warm(lambda n=n: compiled(torch.ones(n))).item() for n in (3, 20, 4)] == [True, False, True]

    def write(written, read):
        written.mul_(10)
        return read + 1

    def call(function, start):
        base = torch.arange(8.0)
        return function(base[:4], base[start : start + 4] if start else torch.arange(4.0)).tolist()

    compiled = compile_in_background(write, backend="aot_eager")
    for start in (0, 2, 1, 0):
        assert call(compiled, start) == warm(lambda start=start: call(compiled, start)) == call(write, start)

    def normalise(x, eps, factor):
        return torch.nn.functional.layer_norm(x, (4,), eps=eps) * factor

    compiled = compile_in_background(normalise, backend="aot_eager", dynamic=True)
    for eps, factor in ((0.5, 2.0), (0.25, 3.0)):
        got = warm(lambda eps=eps, factor=factor: compiled(X, eps, factor))
        torch.testing.assert_close(got, normalise(X, eps, factor))
    assert stats()["failed_compiles"] == 0


def dropout_steps(recompute, steps):
    """The gradient of dropout on ones is its output. This backend draws other masks than eager code."""
    compiled = compile_in_background(
        eval("lambda x: dropout(x, 0.5)", {"dropout": torch.nn.functional.dropout}),
        backend="aot_eager_decomp_partition",
    )
    for hold in steps:
        x, before = torch.ones(64, requires_grad=True), stats()["eager_calls"]
        with hold():
            y = recompute(compiled, x)
        assert wait_for_compiles(TIMEOUT)
        y.sum().backward()
        assert torch.equal(x.grad, y) and wait_for_compiles(TIMEOUT)
    assert (stats()["eager_calls"], compile_state(compiled)) == (before, WARM)


@cured_by("background.checkpoints", "waited for the worker")
def test_a_checkpoint_recomputes_with_the_code_of_its_forward_pass_and_gets_warm():
    def nested(function, x):
        return checkpoint(lambda x: checkpoint(function, x, use_reentrant=False), x, use_reentrant=True)

    seconds = 1 if "background.checkpoints" in os.environ["TORCH_THREADSAFE_SKIP"] else TIMEOUT
    steps = [lambda: worker_held(with_the_lock=True, seconds=seconds), *[contextlib.nullcontext] * 3]
    dropout_steps(lambda function, x: checkpoint(function, x, use_reentrant=False), steps)
    dropout_steps(lambda function, x: checkpoint(function, x, use_reentrant=True), steps)
    dropout_steps(nested, steps)


@isolated()
def test_a_checkpoint_or_a_region_inside_the_graph_keeps_its_dropout_mask():
    def dropout(x):
        return torch.nn.functional.dropout(x, 0.5)

    def save_nothing():
        return create_selective_checkpoint_contexts([])

    region = torch.compiler.nested_compile_region(dropout)
    for function in (
        lambda x: checkpoint(dropout, x, use_reentrant=False),
        lambda x: checkpoint(dropout, x, use_reentrant=True),
        lambda x: checkpoint(dropout, x, use_reentrant=False, context_fn=save_nothing),
        lambda x: region(x) + region(x),
    ):
        x = torch.ones(64, requires_grad=True)
        with worker_held():
            y = compile_in_background(function, backend="eager", fullgraph=True)(x)
        y.sum().backward()
        assert torch.equal(x.grad, y)
    assert stats()["failed_compiles"] == 0


@isolated()
def test_a_programs_own_recomputation_is_compiled_in_both_passes():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x):
            ctx.function, ctx.x, ctx.state = function, x.detach().requires_grad_(), torch.get_rng_state()
            return function(x)

        @staticmethod
        def backward(ctx, gradient):
            torch.set_rng_state(ctx.state)
            with torch.enable_grad():
                return None, torch.autograd.grad(ctx.function(ctx.x), ctx.x, gradient)[0]

    dropout_steps(Recompute.apply, [contextlib.nullcontext] * 2)


@isolated()
def test_a_request_that_raises_costs_nothing():
    table = torch.ones(3, 2)

    def function(x, rows):
        if x.dim() != 1:
            raise ValueError("one dimension, please")
        with torch.no_grad(), torch.autocast("cpu"):
            return x @ torch.ones(4, 2), table[rows]

    backend, good = Backend(), torch.tensor([0])
    compiled = compile_in_background(function, backend=backend, dynamic=False)
    with (
        torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=12),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", ThreadSafetyWarning)
        for size in range(5, 18):
            pytest.raises(RuntimeError, compiled, torch.ones(size), good)
        for size in (2, 3):
            pytest.raises(ValueError, compiled, torch.ones(size, 4), good)
            pytest.raises(IndexError, compiled, X, torch.full((size,), 7))
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        assert wait_for_compiles(TIMEOUT) and (backend.compiles, stats()["failed_compiles"]) == (0, 0)
        torch.testing.assert_close(warm(lambda: compiled(X, good)), function(X, good))
    assert (backend.compiles, backend.runs, compile_state(compiled)) == (1, 1, WARM)


@isolated()
def test_recompile_limit_holds_until_a_reset_and_models_of_one_class_share_their_graphs():
    backend = Backend()
    compiled = compile_in_background(lambda x: x.sin(), backend=backend, dynamic=False, recompile_limit=2)
    for size in range(2, 7):
        assert torch.equal(compiled(torch.ones(size)), torch.ones(size).sin()) and wait_for_compiles(TIMEOUT)
    assert backend.compiles == 2 and "recompile_limit" in compile_state(compiled)["reason"]
    torch.compiler.reset()
    warm(lambda: compiled(torch.ones(6)))
    for model in [mlp() for _ in range(3)]:
        compiled = compile_in_background(model, backend=backend)
        assert torch.equal(warm(lambda compiled=compiled: compiled(X)), model(X))
    assert backend.compiles == 4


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
    assert compile_state(compiled) == {"state": "eager", "reason": "RuntimeError: no doubles here"}
    with pytest.raises(Exception, match="no doubles here"):
        warm_up(compiled, X.double())
    assert torch.equal(warm(lambda: compiled(X)), X + 1) and compile_state(compiled) == WARM

    whole = compile_in_background(fullgraph=True, backend="eager")(lambda x: x + 1)
    assert torch.equal(warm(lambda: whole(X)), X + 1)
    broken = compile_in_background(
        lambda x: (torch._dynamo.graph_break(), x + 2)[1], fullgraph=True, backend="eager"
    )
    with pytest.warns(ThreadSafetyWarning, match="graph_break"):
        assert torch.equal(broken(X), X + 2) and torch.equal(broken(X), X + 2)
    assert stats()["failed_compiles"] == 2


@cured_by("background.eager_operators", "waited for the worker")
def test_cond_and_flex_attention_do_not_wait_for_the_compiler():
    def function(x):
        return flex_attention(x, x, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))

    torch.set_grad_enabled(False)
    compiled, x = compile_in_background(function, backend="eager"), torch.rand(1, 1, 8, 16)
    want = torch.nn.functional.scaled_dot_product_attention(x, x, x.sin())
    seconds = 1 if "background.eager_operators" in os.environ["TORCH_THREADSAFE_SKIP"] else TIMEOUT
    with worker_held(with_the_lock=True, seconds=seconds):
        torch.testing.assert_close(compiled(x), want)


@isolated()
def test_a_graph_with_a_stream_is_built_during_its_trace():
    def function(x, stream):
        return x.sin(), stream.query()

    threads, stream = [], torch.Stream(device="cpu")
    backend = Backend(lambda: threads.append(threading.current_thread()))
    compiled = compile_in_background(function, backend=backend)
    assert torch.equal(warm(lambda: compiled(X, stream))[0], X.sin())
    assert threads == [threading.current_thread()] and backend.runs == 1


@isolated()
def test_a_function_that_the_compiler_runs_sees_what_it_would_in_the_call():
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return shift(x)

    def shift(x):
        threads.add(threading.current_thread())
        return x + offsets[0]

    def module_of(function):
        return type("Model", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()

    offsets, threads = [0], set()
    torch.set_grad_enabled(False)
    for function in (
        torch._dynamo.nonstrict_trace(lambda x: shift(x)),
        torch.compiler.allow_in_graph(lambda x: shift(x)),
        lambda x, marked=torch.compiler.allow_in_graph(Shift): marked.apply(x),  # noqa: B008
    ):
        torch.compiler.reset()
        compiled = compile_in_background(module_of(function), backend="aot_eager")
        for _ in range(3):
            with worker_held():
                offsets[0] = 1
                assert torch.equal(compiled(X), X + 1)
                offsets[0] = 0
        assert compile_state(compiled) == WARM and threads == {threading.current_thread()}


@isolated()
def test_a_pending_compile_keeps_no_tensor_alive():
    compiled, x = compile_in_background(lambda x: x.sin(), backend="aot_eager"), torch.ones(3)
    with worker_held():
        compiled(x)
        x = weakref.ref(x)
        gc.collect()
        assert x() is None
    assert compile_state(compiled) == WARM


class Counting(torch.nn.Linear):
    calls = 0

    def twice(self, x):
        self.calls += 1
        return self.forward(self(x)), super().extra_repr(), self.__class__, [*self.state_dict()]


@cured_by("background.methods", "the plain model")
def test_a_models_methods_and_copies_use_the_compiled_forward():
    model, backend = Counting(4, 4), Backend()
    compiled = compile_in_background(model, backend=backend)
    got = warm(lambda: compiled.twice(X))
    calls, runs, want = model.calls, backend.runs, model.twice(X)
    assert torch.equal(got[0], want[0]) and got[1:] == want[1:]
    assert runs >= 2, "its method ran the plain model"
    assert (calls, backend.runs) == (2, runs)
    outer = torch.compile(lambda x: compiled(x) + 1, backend="eager", fullgraph=True)
    assert torch.equal(outer(X), model(X) + 1)
    assert [*compiled.state_dict()] == [*torch.compile(model).state_dict()]
    compiled = compile_in_background(model, backend="eager")
    for copied in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert torch.equal(warm(lambda copied=copied: copied(X)), model(X)) and compile_state(copied) == WARM
        assert copied.weight is not model.weight


@needs_transformers
@isolated()
def test_a_transformers_model_warms_up_under_steady_calls():
    from transformers import LlamaConfig, LlamaForCausalLM

    def reply(model):
        return model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2, do_sample=False).tolist()

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, eos_token_id=None, **sizes)).eval()
    backend = Backend()
    compiled = compile_in_background(model, backend=backend)
    assert warm(lambda: reply(compiled)) == reply(model)
    assert backend.runs >= 2 and (stats()["failed_compiles"], compile_state(compiled)) == (0, WARM)


@isolated(installed=False)
def test_it_installs_by_itself_but_respects_a_skip():
    torch_threadsafe.install(skip="background")
    with pytest.raises(UnsupportedError, match="skipped"):
        compile_in_background(torch.sin)
    torch_threadsafe.uninstall()
    compiled = compile_in_background(torch.nn.Linear(4, 2), backend="eager")
    assert warm(lambda: compiled(X)).shape == (2,)


def in_child(function):
    warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
    if not (child := os.fork()):
        try:
            os._exit(0 if function() else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, "the child failed"


@cured_by("background.lost_compiles", "the child failed")
def test_a_child_that_is_forked_during_a_compile_or_a_trace_gets_warm():
    def gets_warm():
        return sys.getswitchinterval() == usual and torch.equal(warm(lambda: compiled(X)), X.sin())

    usual, compiled = sys.getswitchinterval(), compile_in_background(lambda x: x.sin(), backend="eager")
    with worker_held():
        compiled(X)
        in_child(gets_warm)

    held = Held()
    hold = torch.compiler.assume_constant_result(lambda: held._hold(TIMEOUT))
    tracer = Worker(lambda: compile_in_background(lambda x: (hold(), x + 1), backend="eager")(X))
    assert held.reached.wait(TIMEOUT)
    in_child(lambda: torch.compiler.reset() or gets_warm())
    held.go.set()
    tracer.result(TIMEOUT)


@cured_by("background.whole_imports", "the child failed")
def test_a_fork_waits_for_the_workers_import():
    class Slow:
        def find_spec(self, name, path, target=None):
            return importlib.util.spec_from_loader(name, self) if name == "slow_module" else None

        def create_module(self, spec):
            return None

        def exec_module(self, module):
            loading.set()
            forked.wait(1)
            module.is_whole = True

    loading, forked = threading.Event(), threading.Event()
    sys.meta_path.append(Slow())
    compile_in_background(lambda x: x + 1, backend=Backend(lambda: __import__("slow_module")))(X)
    assert loading.wait(TIMEOUT)
    in_child(lambda: sys.modules["slow_module"].is_whole)
    forked.set()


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
