"""Without gradients the worker traces too, while the program goes on and changes whatever it likes."""

import contextlib
import gc
import os
import random
import sys
import threading
import types
import weakref
from unittest.mock import patch

import pytest
import torch

from torch_threadsafe import compile_in_background, compile_state, stats, wait_for_compiles, warm_up
from torch_threadsafe._check.harness import TIMEOUT
from torch_threadsafe._check.races import Backend

from .support import isolated, needs_transformers
from .test_background import COMPILING, WARM, X, warm, worker_held

THIS = sys.modules[__name__]
reached, go = threading.Event(), threading.Event()
tracers = []


@torch.library.custom_op("background_snapshots::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pause.register_fake
def _(x):
    """Dynamo runs this in mid-trace. It holds the worker there until `go` is set."""
    tracers.append(threading.current_thread())
    if tracers[-1] is not threading.main_thread():
        reached.set()
        assert go.wait(TIMEOUT)
    return x.clone()


def traced_by_the_caller():
    return threading.main_thread() in tracers


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.factor = torch.nn.Linear(4, 4), 2

    def forward(self, x, cache):
        cache.seen.append(pause(x).add_(1))
        return self.linear(x.mul_(self.factor)) * (3 if self.training else 5)


class Cache:
    def __init__(self):
        self.seen = []


@isolated()
def test_the_worker_traces_the_call_as_it_was_and_runs_none_of_it():
    def call(model):
        with torch.inference_mode(), torch.autocast("cpu"), net.linear.register_forward_hook(triple):
            x, cache = torch.arange(16.0).view(2, 8)[:, ::2], Cache()
            net.eval().factor = 7
            result = model(x, cache)
            net.train().factor = 2
            return result, x.unsqueeze_(0), cache.seen

    def triple(module, inputs, output):
        return 3 * output

    go.set()
    net, backend = Net(), Backend()
    compiled, want = compile_in_background(net, backend=backend), call(net)
    with worker_held():
        got = call(compiled)
    assert (compile_state(compiled), backend.compiles, backend.runs) == (WARM, 1, 0)
    assert stats()["compiles"] == 2  # with the one that held the worker
    torch.testing.assert_close((got, call(compiled)), (want, want))
    assert (backend.runs, stats()["compiles"]) == (1, 2) and tracers and not traced_by_the_caller()
    with torch.inference_mode():
        torch.testing.assert_close(compiled(X.clone(), Cache()), net(X.clone(), Cache()))


@isolated()
def test_calls_go_on_during_the_trace_and_keep_their_random_numbers():
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return pause(x) + random.random() + torch.rand(4)

    def calls(model, between):
        random.seed(0)
        torch.manual_seed(0)
        results = [model(X)]
        between[0]()
        results.append(model(X))
        between[1]()
        return [*results, model(X)]

    def held():
        assert reached.wait(TIMEOUT) and compile_state(compiled) == COMPILING

    def finished():
        go.set()
        assert wait_for_compiles(TIMEOUT) and stats()["lock_waits"] == 0

    torch.set_grad_enabled(False)
    compiled = compile_in_background(Noisy(), backend="eager")
    torch.testing.assert_close(calls(compiled, [held, finished]), calls(Noisy(), [int, int]))


@isolated()
def test_the_worker_traces_where_there_is_a_gpu():
    """There, each trace begins by fetching the current stream, which is a new object every time."""
    state = torch._dynamo.symbolic_convert.SymbolicStreamState
    original = state.__init__

    def with_a_stream(self):
        with patch.object(torch.accelerator, "is_available", lambda: True):
            original(self)
        assert self.cur_stream_stack

    go.set()
    torch.set_grad_enabled(False)
    state.__init__ = with_a_stream
    torch.accelerator.current_stream = torch.compiler.disable(lambda *_: torch.Stream(device="cpu"))
    compiled = compile_in_background(Reader(lambda _: 1), backend=Backend())
    assert torch.equal(warm(lambda: compiled(X)), X + 1)
    assert tracers and not traced_by_the_caller()


@isolated()
def test_the_workers_guards_keep_their_short_cut_for_unchanged_modules():
    def managers(manager):
        yield manager
        for child in manager.get_child_managers():
            yield from managers(child)

    torch.set_grad_enabled(False)
    torch._dynamo.config.use_recursive_dict_tags_for_guards = True
    model = Net()
    compiled = compile_in_background(model, backend=Backend())
    go.set()
    warm(lambda: compiled(X.clone(), Cache()))
    gc.collect()
    (entry,) = torch._dynamo.eval_frame._debug_get_cache_entry_list(Net.forward.__code__)
    roots = [each for each in managers(entry.guard_manager.root) if each.is_tag_safe_root()]
    assert roots and not any(each.is_recursive_dict_tag_matching_disabled() for each in roots)
    assert not traced_by_the_caller()


SHIFT, TABLE, ITEMS, OFFSET, LOCAL = 0, {}, [1], torch.zeros(4), threading.local()
settings = types.ModuleType("settings")
settings.shift = 0


class Options:
    shift = 0

    def method(self):
        return 0


class Other(Options):
    def method(self):
        return 1


OPTIONS = Options()


def closure():
    shift = 0
    return lambda: shift


def with_default(shift=0):
    return shift


in_closure, constant = closure(), torch.compiler.assume_constant_result(lambda: SHIFT)


@contextlib.contextmanager
def changed(target, name, value):
    """Unlike `patch.object`, this also assigns what cannot be deleted."""
    before = getattr(target, name)
    setattr(target, name, value)
    yield
    setattr(target, name, before)


@contextlib.contextmanager
def longer(items):
    items.append(1)
    yield
    items.pop()


@contextlib.contextmanager
def without_cudnn_attention():
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


# What a forward reads, and a change to it. Dynamo guards the first group, and not all of the second.
GUARDED = {
    "a global": (lambda _: SHIFT, lambda: changed(THIS, "SHIFT", 1)),
    "a module's attribute": (lambda _: settings.shift, lambda: changed(settings, "shift", 1)),
    "a global object": (lambda _: OPTIONS.shift, lambda: patch.object(OPTIONS, "shift", 1)),
    "a dict's keys": (lambda _: len(TABLE), lambda: patch.dict(TABLE, key=1)),
    "a list's length": (lambda _: len(ITEMS), lambda: longer(ITEMS)),
    "a cell": (lambda _: in_closure(), lambda: changed(in_closure.__closure__[0], "cell_contents", 1)),
    "a class's attribute": (lambda own: own.shift, lambda: changed(Options, "shift", 1)),
    "a thread's value": (lambda _: getattr(LOCAL, "n", 0), lambda: patch.object(LOCAL, "n", 1, create=True)),
}
UNGUARDED = {
    "a method": (lambda own: own.method(), lambda: changed(Options, "method", lambda _: 1)),
    "a special method": (
        lambda own: 1 if own else 2,
        lambda: patch.object(Options, "__len__", lambda _: 0, create=True),
    ),
    "a missing name": (
        lambda _: getattr(settings, "n", 0),
        lambda: patch.object(settings, "n", 1, create=True),
    ),
    "a missing global": (lambda _: getattr(THIS, "n", 0), lambda: patch.object(THIS, "n", 1, create=True)),
    "an object's class": (lambda _: OPTIONS.method(), lambda: changed(OPTIONS, "__class__", Other)),
    "a tensor's shape": (lambda _: OFFSET.dim(), lambda: changed(OFFSET, "data", torch.zeros(1, 4))),
    "the environment": (
        lambda _: len(os.environ.get("SHIFT", "")),
        lambda: patch.dict(os.environ, SHIFT="1"),
    ),
    "a builtin": (lambda _: abs(2), lambda: patch.object(THIS, "abs", lambda _: 1, create=True)),
    "a default": (lambda _: with_default(), lambda: changed(with_default, "__defaults__", (1,))),
    "a flag of torch's": (lambda _: int(torch._C._get_cudnn_sdp_enabled()), without_cudnn_attention),
    "a constant result": (lambda _: constant(), lambda: changed(THIS, "SHIFT", 1)),
}


class Reader(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.own = read, type("Own", (Options,), {})()  # Dynamo remembers a class for good.

    def forward(self, x):
        return pause(x + self.read(self.own))


def change_round_a_trace(read, first, in_trace, in_guards, afterwards):
    """Each argument but `read` gives the block that is in force at that time."""
    torch.compiler.reset()
    model, backend = Reader(read), Backend()
    compiled = compile_in_background(model, backend=backend)
    reached.clear()
    go.clear()
    with contextlib.ExitStack() as trace:
        with worker_held(wait=False):
            with first():
                assert torch.equal(compiled(X), model(X))
            trace.enter_context(in_trace())
        for _ in range(int(100 * TIMEOUT)):
            if reached.is_set() or wait_for_compiles(0.01):
                break
    with in_guards():
        go.set()
        assert wait_for_compiles(TIMEOUT)
    for block in afterwards:
        with block():
            runs = backend.runs
            for _ in range(4):
                assert torch.equal(compiled(X), model(X)) and wait_for_compiles(TIMEOUT)
            assert backend.runs > runs, "it never got warm"


@isolated()
def test_what_changes_between_calls_never_gets_into_a_graph():
    torch.set_grad_enabled(False)
    wrong, usual = [], contextlib.nullcontext
    for name, (read, change) in (GUARDED | UNGUARDED).items():
        both = name in GUARDED
        for times in (
            (usual, change, change, [usual]),
            (change, usual, usual, [change]),
            (usual, change, usual, [usual, change][: 1 + both]),
            *[(usual, usual, change, [change, usual])] * both,
        ):
            try:
                change_round_a_trace(read, *times)
            except AssertionError as error:
                wrong.append((name, [each is change for each in times[:3]], str(error)))
    assert not wrong, wrong


@isolated()
@pytest.mark.filterwarnings("ignore::torch_threadsafe.ThreadSafetyWarning")
def test_a_module_that_is_replaced_for_a_while_never_gets_into_a_graph():
    def read(_):
        import replaced

        return replaced.shift

    real, other = types.ModuleType("replaced"), types.ModuleType("replaced")
    real.shift, other.shift, sys.modules["replaced"] = 0, 1, real
    go.set()
    torch.set_grad_enabled(False)
    compiled = compile_in_background(Reader(read), backend=Backend())
    with worker_held():
        compiled(X)
        sys.modules["replaced"] = other
    sys.modules["replaced"] = real
    assert tracers and all(torch.equal(compiled(X), X) and wait_for_compiles(TIMEOUT) for _ in range(3))


@isolated()
def test_code_that_is_replaced_in_mid_trace_never_gets_into_a_graph():
    @torch.library.custom_op("background_snapshots::put", mutates_args=())
    def put(x: torch.Tensor, which: int) -> torch.Tensor:
        return x.clone()

    @put.register_fake
    def _(x, which):
        """As if the program did this at just that moment of the worker's trace."""
        if threading.current_thread() is not threading.main_thread():
            shift.__code__ = codes[which]
        return x.clone()

    def shift():
        return 0

    class Shifted(torch.nn.Module):
        def forward(self, x):
            return put(put(x + shift(), 1) + shift(), 0)

    codes = shift.__code__, (lambda: 1).__code__
    torch.set_grad_enabled(False)
    compiled = compile_in_background(Shifted(), backend=Backend())
    assert torch.equal(warm(lambda: compiled(X)), X)


class Token:
    pass


TOKEN, BY_OBJECT, BY_ID, WEAKLY = Token(), {}, {}, weakref.WeakKeyDictionary()
BY_OBJECT[TOKEN] = BY_ID[id(TOKEN)] = WEAKLY[TOKEN] = 1
SOME = frozenset([TOKEN])


@isolated()
def test_a_copy_is_not_taken_for_another_object():
    torch.set_grad_enabled(False)
    for read in (
        lambda own: int(own is TOKEN),
        lambda own: BY_OBJECT.get(own, 0),
        lambda own: BY_ID.get(id(own), 0),
        lambda own: WEAKLY.get(own, 0),
        lambda own: int(own in SOME),
    ):
        torch.compiler.reset()
        go.set()
        model, backend = Reader(read), Backend()
        model.own, compiled = TOKEN, compile_in_background(model, backend=backend)
        for _ in range(4):
            assert torch.equal(compiled(X), X + 1) and wait_for_compiles(TIMEOUT)
        assert backend.runs


@isolated()
def test_a_snapshot_calls_no_method_of_the_program_and_keeps_no_memory():
    class Owner:
        def __del__(self):
            log.append("freed")

    class Copied:
        def __deepcopy__(self, memo):
            log.append("copied")

    torch.set_grad_enabled(False)
    go.set()
    log, model, x = [], Reader(lambda _: 1), torch.ones(3)
    model.owner, model.copied, compiled = Owner(), Copied(), compile_in_background(model, backend="aot_eager")
    compiled(x)
    x = weakref.ref(x.untyped_storage())
    assert wait_for_compiles(TIMEOUT)
    gc.collect()
    assert x() is None
    compiled(torch.ones(3))
    gc.collect()
    assert (log, stats()["eager_calls"], traced_by_the_caller()) == ([], 1, False)


@isolated()
def test_recompile_limit_counts_traces_that_no_call_has_used_and_not_requests_that_raise():
    torch.set_grad_enabled(False)
    backend = Backend()
    compiled = compile_in_background(torch.nn.Linear(4, 1), backend=backend, dynamic=False, recompile_limit=2)
    for size in range(5, 9):
        pytest.raises(RuntimeError, compiled, torch.ones(size))
        assert not stats()["pending_compiles"]
    for size in range(2, 9):
        assert len(compiled(torch.ones(size, 4))) == size and wait_for_compiles(TIMEOUT)
    assert (backend.compiles, backend.runs) == (2, 0) and "recompile_limit" in compile_state(compiled)[
        "reason"
    ]
    compiled(torch.ones(2, 4))
    warm_up(compiled, torch.ones(3, 4))
    assert (backend.compiles, backend.runs, stats()["failed_compiles"]) == (2, 2, 0)


@isolated()
def test_a_later_call_traces_what_follows_a_graph_break_or_a_trace_that_fits_no_call():
    class Broken(torch.nn.Module):
        def forward(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    torch.set_grad_enabled(False)
    compiled = compile_in_background(Broken(), backend=(backend := Backend()))
    compiled(X)
    assert wait_for_compiles(TIMEOUT) and compile_state(compiled)["state"] == "eager"
    assert torch.equal(warm(lambda: compiled(X), most=2), X.sin().cos()) and backend.compiles == 2

    compiled = compile_in_background(torch.nn.Tanh(), backend="eager", recompile_limit=2)
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    with torch._C._ExcludeDispatchKeyGuard(keys):  # The worker lacks this, and tensors' guards see it.
        before = stats()["eager_calls"]
        assert torch.equal(warm(lambda: compiled(X), most=5), X.tanh())
    assert stats()["eager_calls"] - before == 4  # two traces, one that meets the limit, and the caller's own


@needs_transformers
@isolated()
def test_generate_is_traced_by_the_worker():
    from transformers import LlamaConfig, LlamaForCausalLM

    def reply(model):
        return model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4, do_sample=False).tolist()

    go.set()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, eos_token_id=None, **sizes)).eval()
    model.lm_head.register_forward_hook(lambda *seen: pause(seen[2]))
    model.model.norm.register_forward_hook(lambda *seen: seen[2] * len(os.environ.get("SCALE", "1")))
    backend = Backend(
        lambda: os.environ.update({f"TORCHINDUCTOR_{len(os.environ)}": "1"})
    )  # as Inductor does
    compiled = compile_in_background(model, backend=backend)
    assert warm(lambda: reply(compiled), most=5) == reply(model)
    assert tracers and not traced_by_the_caller()
