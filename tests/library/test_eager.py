"""State that eager code shares: autograd, modules, decorators, loading and first uses."""

import argparse
import copy
import faulthandler
import io
import os
import pickle
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize

from torch_threadsafe._check import eager_races
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.races import Backend, Net

from .support import as_on_stock, beside, cured_by
from .test_hand_swaps import older_thread

X = torch.ones(3)


@cured_by("forward_ad", "tangents|forward AD|forward mode")
def test_forward_ad_takes_turns():
    def tangent(pause):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(X * 3, X)
            pause()
            return forward_ad.unpack_dual(dual * dual).tangent.tolist()

    eager_races.overlapping_jvps()
    gate = Gate()
    assert race(lambda: tangent(gate), gate, lambda: tangent(int), may_wait=True) == ([6] * 3,) * 2


@as_on_stock
def test_forward_ad_nests_fails_and_compiles():
    def slope(x):
        return torch.func.jvp(lambda y: y**3, (x,), (X,))[1]

    assert torch.func.jvp(slope, (X,), (X,))[1].tolist() == [6] * 3
    assert torch.compile(slope, backend="aot_eager", fullgraph=True)(X).tolist() == [3] * 3
    with forward_ad.dual_level(), ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="Nested"):
        pool.submit(slope, X).result(TIMEOUT)
    assert Worker(lambda: slope(X)).result().tolist() == [3] * 3


def filled(module, value):
    return {name: torch.full_like(weight, value) for name, weight in module.named_parameters()}


@cured_by("functional_call", "the other's weights")
def test_functional_calls_on_one_module():
    eager_races.overlapping_functional_calls()
    gates = [Gate(), Gate(), Gate()]
    waiting = gates.copy()
    net = Net(lambda: waiting and waiting.pop(0)())
    own, dicts = dict(net.named_parameters()), net.first._parameters
    ones, twos = (lambda value=value: functional_call(net, filled(net, value), X)[0] for value in (1, 2))
    assert race(ones, gates[0], twos, gates[1]) == (13, 50)

    def look():
        return net.state_dict(), pickle.loads(pickle.dumps(net.first)), copy.deepcopy(net.second), served(X)

    served = torch.compile(net.first, backend="eager", fullgraph=True)
    _, (state, first, second, result) = race(ones, gates[2], look)
    torch.testing.assert_close((state, first.weight, second.bias), (own, net.first.weight, net.second.bias))
    assert torch.equal(result, net.first(X)) and type(first._parameters) is dict
    assert net.first._parameters is dicts and all(p is own[name] for name, p in net.named_parameters())


@as_on_stock(needs="module_views.in_dynamo", symptom="Error|Unsupported")
def test_functional_call_beside_an_idle_thread():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls = self.calls + 1
            return super().forward(x)

    def after_a_break(weights):
        with torch.nn.utils.stateless._reparametrize_module(layer, weights):
            torch._dynamo.graph_break()
            return layer(X)

    older_thread()
    layer = Counting(3, 1)
    layer.calls = nn.Buffer(torch.tensor(0))
    assert (functional_call(layer, filled(layer, 1), X), layer.calls) == (4, 1)
    given = {"calls": torch.tensor(7)}
    functional_call(layer, given, X)
    assert (given["calls"], layer.calls) == (8, 1)
    assert torch.func.grad(lambda w: functional_call(layer, w, X)[0])(filled(layer, 1))["bias"] == 1
    backend = Backend()
    compiled = torch.compile(layer, backend=backend)
    compiled(X)
    for value in (1, 2):
        assert functional_call(compiled, filled(compiled, value), X) == 4 * value
    assert (backend.runs, layer.calls) == (3, 5)
    assert torch.compile(after_a_break, backend="eager")(filled(layer, 3)) == 12
    whole = torch.compile(lambda w: functional_call(layer, w, X), backend="eager", fullgraph=True)
    assert whole(filled(layer, 4)) == 16


@as_on_stock
def test_a_module_s_dicts_behave_as_dicts_in_a_functional_call():
    class Reading(nn.Linear):
        def forward(self, x):
            held, extra = self._parameters, {"extra": None}
            assert held == held == given and (held != given) is False and repr(held) == repr(given)
            assert dict(held) == {**held} == held.copy() == given and extra | held == held | extra
            self._parameters |= extra
            held.update(other=None)
            assert (held.pop("other"), held.setdefault("extra", 1)) == (None, None)
            return list(reversed(held))

    older_thread()
    layer = Reading(3, 1)
    given = filled(layer, 1)
    assert functional_call(layer, given, X) == ["extra", "bias", "weight"]
    assert type(layer._parameters) is dict and list(layer._parameters) == ["weight", "bias", "extra"]


class Ordered(nn.Linear):
    """Its guards watch the order of its parameters."""

    def forward(self, x):
        return sum(weight.sum() for weight in self.parameters()) + super().forward(x)


@cured_by("functional_call", "the other's weights")
def test_functional_call_that_runs_compiled_code():
    for kind in (nn.Linear, Ordered):
        gate, layer = Gate(), kind(3, 1)
        holds = [int, gate]
        backend = Backend(running=lambda holds=holds: holds and holds.pop(0)())
        compiled = torch.compile(layer, backend=backend, fullgraph=True)
        own, extra = compiled(X), 4 * (kind is Ordered)

        def call(value, compiled=compiled):
            return functional_call(compiled, filled(compiled, value), X)

        def others(layer=layer, compiled=compiled):
            return layer(X), compiled(X), layer.state_dict()["bias"]

        one, (eager, warm, bias) = race(lambda: call(1), gate, others)
        assert (eager, warm, bias) == (own, own, layer.bias), "got the other's weights"
        gate = Gate()
        holds.append(gate)
        assert (one, *race(lambda: call(2), gate, lambda: call(3))) == tuple(
            n * (4 + extra) for n in (1, 2, 3)
        )
        assert (backend.compiles, backend.runs) == (3, 5)  # once more for its own weights
        wide = {name: torch.ones(2, *weight.shape[1:]) for name, weight in compiled.named_parameters()}
        assert functional_call(compiled, wide, X).tolist() == [4 + 2 * extra] * 2
        assert (compiled(X), backend.compiles) == (own, 4)


@cured_by("module_views.in_dynamo", "Error|Unsupported")
def test_first_functional_call_during_a_compile():
    compiling, calling = Gate(), Gate()
    net = Net(calling)
    backend = Backend(compiling)
    compiled = torch.compile(net.first, backend=backend, fullgraph=True)
    compiler = compiling.hold(lambda: compiled(X))
    caller = calling.hold(lambda: functional_call(net, filled(net, 1), X))
    compiling.open()
    assert torch.equal(compiler.result(), net.first(X))
    calling.open()
    assert caller.result().tolist() == [13] * 3
    assert torch.equal(compiled(X), net.first(X)) and backend.compiles == 1


@cured_by("export_module", "FakeTensor")
def test_state_dict_during_an_export():
    gate = Gate()
    net = Net(gate)
    program, state = race(lambda: torch.export.export(net, (X,)), gate, net.state_dict)
    assert {type(tensor).__name__ for tensor in state.values()} == {"Tensor"}, "got a FakeTensor"
    assert torch.equal(program.module()(X), net(X))


class Counted(nn.Module):
    calls = 0

    def forward(self, weight):
        self.calls += 1
        return weight * 2


@cured_by("parametrize", "cached outside")
def test_cached_parametrizations():
    def reads():
        counted.calls = 0
        assert torch.equal(layer.weight, layer.weight)
        return counted.calls

    def cached_reads():
        with parametrize.cached(), parametrize.cached():
            return reads() + Worker(reads).result()

    layer, counted = nn.Linear(3, 3), Counted()
    parametrize.register_parametrization(layer, "weight", counted)
    assert beside(parametrize.cached, reads) == 2, "cached outside any block"
    assert (cached_reads(), beside(parametrize.cached, cached_reads), reads()) == (1, 1, 2)
    compiled = torch.compile(lambda x: layer(x), backend="eager", fullgraph=True)
    assert torch.equal(beside(parametrize.cached, lambda: compiled(X)), layer(X))


@cured_by("shared_managers", "got another thread's")
def test_shared_autocast_decorator():
    @torch.autocast("cpu", enabled=False)
    def exact(pause):
        pause()

    def mixed():
        with torch.autocast("cpu"):
            exact(gates[0])
            return torch.is_autocast_enabled("cpu")

    def plain():
        exact(gates[1])
        return torch.is_autocast_enabled("cpu")

    gates = Gate(), Gate()
    assert race(mixed, gates[0], plain, gates[1]) == (True, False), "got another thread's state"


@as_on_stock
def test_autocast_is_scripted_compiled_and_copied():
    def product(x):
        with torch.autocast("cpu"):
            return x @ x

    amp, square = torch.autocast("cpu"), torch.ones(2, 2)
    assert torch.jit._script.script(product)(square).dtype is torch.bfloat16
    assert (
        torch.compile(amp(lambda x: x @ x), backend="eager", fullgraph=True)(square).dtype is torch.bfloat16
    )
    with amp, pickle.loads(pickle.dumps(amp)):
        assert copy.deepcopy(amp).prev is False
    assert not torch.is_autocast_enabled("cpu")


def saved(value):
    torch.save(value, file := io.BytesIO())
    return lambda **options: torch.load(io.BytesIO(file.getvalue()), **options)


@cured_by("loading.safe_globals", "Weights only load failed")
def test_safe_globals_blocks():
    def allowed():
        return torch.serialization.safe_globals([argparse.Namespace])

    def load_after(pause):
        with allowed():
            pause()
            return load().rate

    load, gates = saved(argparse.Namespace(rate=1)), (Gate(), Gate())
    assert race(lambda: load_after(gates[0]), gates[0], lambda: load_after(gates[1]), gates[1]) == (1, 1)
    with pytest.raises(pickle.UnpicklingError):
        beside(allowed, load)


@as_on_stock
def test_safe_globals_in_one_thread():
    serialization = torch.serialization
    serialization.clear_safe_globals()
    serialization.add_safe_globals([int])
    with serialization.safe_globals([int, float]):
        serialization.add_safe_globals([str])
        with serialization.safe_globals([float, bool]):
            assert set(Worker(serialization.get_safe_globals).result()) == {int, float, str, bool}
        assert set(serialization.get_safe_globals()) == {int, str}
    assert serialization.get_safe_globals() == [str]
    with serialization.safe_globals([int]):
        serialization.clear_safe_globals()
        assert serialization.get_safe_globals() == []


@cured_by("loading.sparse_checks", "DID NOT RAISE")
def test_each_load_checks_its_own_sparse_tensors():
    def file(index):
        return saved([torch.sparse_coo_tensor([[index]], [1.0], (4,), check_invariants=False), torch.ones(9)])

    def place(storage, location):
        if storage.nbytes() == 36:  # the tensor after the sparse one
            gate()
        return storage

    gate, damaged, sound = Gate(), file(9), file(1)
    torch.sparse.check_sparse_tensor_invariants.enable()
    race(lambda: pytest.raises(RuntimeError, damaged, map_location=place), gate, sound)


@cured_by("first_use.lazy_modules", "has_uninitialized_params")
def test_first_calls_of_a_lazy_module():
    class Slow(nn.LazyLinear):
        def reset_parameters(self):
            if self.in_features:
                gate()
                nn.init.normal_(self.weight)
                nn.init.normal_(self.bias)

    gate = Gate()
    layer = Slow(2)
    results = race(lambda: layer(X), gate, lambda: layer(X), may_wait=True)
    assert all(torch.equal(result, layer(X)) for result in results), "computed with other weights"


@cured_by("first_use.extensions", "not built yet")
def test_first_loads_of_an_extension():
    """A compiler would take seconds, so the build and the import are stood in for."""
    from torch.utils import cpp_extension

    def before_the_file_lock(event, arguments):
        if event == "open" and str(arguments[0]).endswith(f"{os.sep}lock"):
            gate()

    def load():
        return cpp_extension.load_inline("answer", "", build_directory=folder.name)

    gate, builds, folder = Gate(), [], tempfile.TemporaryDirectory()
    cpp_extension._write_ninja_file_and_build_library = lambda name, **_: builds.append(name)
    cpp_extension._import_module_from_library = lambda *_: len(builds)
    sys.addaudithook(before_the_file_lock)
    assert race(load, gate, load, may_wait=True) == (1, 1), "imported what was not built yet"


@cured_by("first_use.hub", "FileNotFoundError")
def test_first_loads_from_the_hub():
    def download(url, path, **_):
        name = url.split("/")[4]
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"{name}/", "")
            archive.writestr(f"{name}/hubconf.py", f"model = lambda: {name!r}")
        gate()

    def load(name):
        return torch.hub.load(f"owner/{name}:main", "model", trust_repo=True, skip_validation=True)

    gate, folder = Gate(), tempfile.TemporaryDirectory()
    torch.hub.set_dir(folder.name)
    torch.hub.download_url_to_file, torch.hub.urlopen = download, None
    assert race(lambda: load("one"), gate, lambda: load("two"), may_wait=True) == ("one", "two")


@cured_by("gradient_mutex", "exit code 1")
def test_parameters_used_compiled_and_eagerly():
    """The window is in C++, where no event can hold a thread. The eager side is all window instead."""
    weights, done = [nn.Parameter(torch.ones(1)) for _ in range(32)], []
    compiled = torch.compile(lambda weights: torch.cat(weights).sin(), backend="aot_eager")
    compiled(weights).sum().backward()

    def eager():
        while not done:
            for weight in weights:
                weight.neg()

    worker, end = Worker(eager), time.monotonic() + 2
    while time.monotonic() < end:
        faulthandler.dump_traceback_later(5, exit=True)  # a freeze holds the GIL
        compiled(weights), Double.apply(*weights)
        time.sleep(1e-4)
    compiled(weights).sum().backward()
    done.append(True)
    worker.result()
    torch.testing.assert_close(weights[0].grad, 2 * torch.ones(1).cos())


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *weights):
        return 2 * torch.cat(weights)

    @staticmethod
    def backward(ctx, gradient):
        return tuple(2 * gradient[:, None])


double = Double.apply


@as_on_stock
def test_a_hand_written_function_beside_a_thread_is_still_traced_and_shows_modes_nothing_new():
    older_thread()
    weight = nn.Parameter(torch.ones(1))
    for call in (lambda w: Double.apply(w), lambda w: double(w)):
        graph = make_fx(call)(weight).graph
        assert [node.target.__name__ for node in graph.nodes if node.op == "call_function"] == [
            "cat.default",
            "mul.Tensor",
        ]
        torch.compile(call, backend="aot_eager", fullgraph=True)(weight).backward()
    assert weight.grad == 4
    torch.compile(Double.apply, backend=(backend := Backend()))(weight)
    assert backend.runs == 1


@as_on_stock
def test_blocks_round_a_graph_break():
    """Dynamo then runs each block's own code frame by frame, and must compile none of ours."""

    def function(x):
        with block():
            torch._dynamo.graph_break()
            return layer(x), read()

    layer, backends = nn.Linear(3, 1), torch.backends
    blocks = [
        (parametrize.cached, lambda: parametrize._cache_enabled),
        (backends.mkldnn.flags, lambda: not backends.mkldnn.enabled),
        (lambda: torch.autograd.set_detect_anomaly(True), torch.is_anomaly_enabled),
        (lambda: eager_races.default_dtype(torch.float64), lambda: torch.ones(1).dtype is torch.float64),
    ]
    for company in (int, older_thread):
        company()
        for block, read in blocks:
            torch.compiler.reset()
            assert torch.compile(function, backend="eager")(X)[1] and not read(), block
