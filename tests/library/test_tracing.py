"""Races round FX, export and mask building."""

import io
import math
import pickle
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask  # by name, and before install()

from torch_threadsafe._check import races
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Backend, Net, compile_held_in_backend

from .support import TORCH, as_on_stock, cured_by, isolated

X = torch.ones(3)
FX_ERROR = "using FX to symbolically trace a dynamo-optimized function"


@cured_by("fx_flag", FX_ERROR)
def test_warm_call_beside_trace():
    gate, backend = Gate(), Backend()
    warm = torch.compile(Net(), backend=backend)
    warm(X)
    race(lambda: torch.fx.symbolic_trace(Net(gate)), gate, lambda: warm(X))
    assert (backend.compiles, backend.runs) == (1, 2)


@isolated()
def test_warm_call_beside_compile():
    races.warm_call_beside_compile()


@pytest.mark.skipif(TORCH >= (2, 14), reason="this torch has no such global")
@isolated()
def test_module_wrapper_and_predicates_share_one_per_thread_flag():
    module = sys.modules["torch.fx._symbolic_trace"]
    assert module is torch.fx._symbolic_trace
    assert pickle.loads(pickle.dumps(module)) is module
    module._is_fx_tracing_flag = True
    assert module.is_fx_symbolic_tracing() is True
    assert Worker(lambda: (module._is_fx_tracing_flag, module.is_fx_symbolic_tracing())).result() == (
        False,
        False,
    )
    module._is_fx_tracing_flag, seen = False, []
    torch.fx.symbolic_trace(Net(lambda: seen.append(module._is_fx_tracing_flag)))
    assert seen == [True]


@as_on_stock
def test_tracing_a_compiled_function_still_raises():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    with pytest.raises(RuntimeError, match=FX_ERROR):
        torch.fx.symbolic_trace(lambda x: compiled(x))


@as_on_stock
def test_cond_compiles_inside_traces():
    class Branching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)

        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: self.layer(x) * max(2, 3), lambda x: x.cos(), (x,))

    model = Branching().requires_grad_(False)
    for traced in (make_fx(model)(X), Worker(lambda: torch.export.export(model, (X,)).module()).result()):
        assert all(torch.equal(traced(x), model(x)) for x in (X, -X))


@cured_by("fx_patches", "not installed as a submodule")
def test_eager_module_beside_trace():
    races.eager_module_beside_trace()


@cured_by("fx_patches", "Proxy")
def test_layer_called_while_its_owner_is_traced():
    gate = Gate()
    model = Net(gate)
    traced, result = race(lambda: torch.fx.symbolic_trace(model), gate, lambda: model.second(X))
    assert type(result) is torch.Tensor, type(result)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["first", "second"]


@cured_by("tracing", "_CURRENT_DESERIALIZER")
def test_overlapping_loads():
    from torch._export.serde.serialize import GraphModuleDeserializer

    gate, model, archive = Gate(), Net(), io.BytesIO()
    torch.export.save(torch.export.export(model, (X,)), archive)
    read_graph = GraphModuleDeserializer.deserialize_graph
    GraphModuleDeserializer.deserialize_graph = lambda *args: (gate(), read_graph(*args))[1]

    def load():
        from torch.export.pt2_archive._package import load_pt2

        return load_pt2(io.BytesIO(archive.getvalue())).exported_programs["model"].module()

    assert all(torch.equal(loaded(X), model(X)) for loaded in race(load, gate, load, may_wait=True))


@isolated()
def test_overlapping_traces():
    races.overlapping_traces()


@cured_by("tracing", "entered during")
def test_every_way_in_waits_for_a_compile():
    from functorch.compile import aot_function, nop

    graph, program = make_fx(lambda x: (x.view(1, 3),))(X), torch.export.export(Net(), (X,))
    inductor_options = {"cpp.vec_isa_ok": False, "compile_threads": 1}  # no C++ to build
    entries = {
        "Tracer": torch.fx.Tracer,
        "make_fx": lambda: make_fx(lambda x: x + 1)(X),
        "export": lambda: torch.export.export(Net(), (X,)),
        "run_decompositions": program.run_decompositions,
        "aot_function": lambda: aot_function(lambda x: x + 1, nop)(X),
        "inductor": lambda: torch._inductor.compile(graph, [X], inductor_options),
    }
    gate = Gate()
    compiling = gate.hold(compile_held_in_backend(gate))
    workers = {name: Worker(entry) for name, entry in entries.items()}
    entered = [name for name, worker in workers.items() if worker.settle(or_stalls=True)]
    assert not entered, f"{entered} entered during a compile"
    gate.open()
    for worker in (compiling, *workers.values()):
        worker.result()


@cured_by("graph_code", "another thread's names")
def test_two_threads_generate_the_code_of_one_graph():
    gates = Gate(), Gate()
    waiting, graph = list(gates), torch.fx.Graph()
    graph.output(x := graph.placeholder("x"))
    generate = graph._python_code

    def held(*args, **kwargs):
        namer = x._repr_fn
        waiting.pop(0)()
        assert x._repr_fn is namer, "it went on with another thread's names"
        return generate(*args, **kwargs)

    def source():
        return graph.python_code("self").src

    graph._python_code = held
    assert all("return x" in code for code in race(source, gates[0], source, gates[1], may_wait=True))


def causal(batch, head, query, key):
    return query >= key


def build(mask_mod=causal, **options):
    return create_block_mask(mask_mod, None, None, 256, 256, device="cpu", **options).to_dense().tolist()


def causal_with(hook):
    return lambda batch, head, query, key: (hook(), query >= key)[1]


@cured_by("block_mask", "overlapped")
def test_mask_builds_exclude_one_another():
    gate, order = Gate(), []
    first = causal_with(lambda: (gate(), order.append("first")))
    second = causal_with(lambda: order.append("second"))
    masks = race(lambda: build(first), gate, lambda: build(second), may_wait=True)
    assert order == ["first", "second"], "the builds overlapped"
    assert masks == ([[[[1, 0], [1, 1]]]],) * 2


@isolated()
def test_eager_build_does_not_wait_for_a_compile_even_behind_a_compiled_build():
    gate = Gate()
    torch.compiler.set_stance(force_backend="eager")
    traced = gate.hold(
        lambda: make_fx(lambda x: (gate(), create_block_mask(causal, 1, 1, 8, 8, "cpu"), x)[2])(X)
    )
    compiled = Worker(lambda: build(_compile=True))
    compiled.settle(or_stalls=True)
    eager = Worker(build).result()
    gate.open()
    traced.result()
    assert compiled.result() == eager


@isolated()
def test_build_that_needs_the_compile_lock_beside_a_compile_that_builds():
    gate = Gate()
    builder = causal_with(lambda: (gate(), torch.fx.symbolic_trace(lambda x: x + 1)))
    compiled = torch.compile(lambda x: x + 1, backend=Backend(build))
    assert race(lambda: build(builder), gate, lambda: compiled(X))[0] == build()


@as_on_stock
def test_create_block_mask_traces_whole_and_pickles():
    backend = Backend()
    compiled = torch.compile(create_block_mask, backend=backend, fullgraph=True)
    assert all(compiled(causal, 1, 1, 256, 256, "cpu").to_dense().tolist() == build() for _ in range(2))
    assert backend.compiles == 1
    assert pickle.loads(pickle.dumps(create_block_mask)) is create_block_mask


@cured_by("swapped_functions", "were replaced")
def test_builtins_beside_export():
    gate, a, b = Gate(), torch.tensor(1), torch.tensor(2)
    _, seen = race(
        lambda: torch.export.export(Net(gate), (X,)), gate, lambda: (repr(math.pow(2, 3)), max(a, b) is b)
    )
    assert seen == ("8.0", True), "the builtins were replaced"


@cured_by("swapped_functions", "DID NOT RAISE")
def test_cuda_set_rng_state_beside_compile():
    gate = Gate()

    @torch.compiler.allow_in_graph
    def stop(x):
        if "Functional" in type(x).__name__:
            gate()
        return x + 1

    compiled = torch.compile(lambda x: stop(x), backend="aot_eager")
    race(lambda: compiled(X), gate, lambda: pytest.raises(TypeError, torch.cuda.set_rng_state))


@cured_by("swapped_functions", "skipped")
def test_graph_module_built_beside_compile():
    gate, backend, graph = Gate(), Backend(), torch.fx.Graph()
    graph.output(graph.call_function(torch.sin, (graph.placeholder("x"),)))
    _, module = race(compile_held_in_backend(gate), gate, lambda: torch.fx.GraphModule({}, graph))
    torch.compile(module.forward, backend=backend)(X)
    assert backend.runs == 1, "Dynamo skipped it"


@cured_by("export_module", "FakeTensor")
def test_serving_a_module_while_it_is_exported():
    gate = Gate()
    model = Net(gate)
    program, result = race(lambda: torch.export.export(model, (X,)), gate, lambda: model(X))
    assert type(result) is torch.Tensor, type(result)
    assert torch.equal(result, model(X)) and torch.equal(program.module()(X), result)


@isolated()
def test_warm_call_that_export_disturbs_is_neither_recompiled_nor_eager():
    gate, backend = Gate(), Backend()
    warm = torch.compile(lambda x: x * max(x.shape[0], 2), backend=backend)
    warm(X)
    race(lambda: torch.export.export(Net(gate), (X,)), gate, lambda: warm(X), may_wait=True)
    assert (backend.compiles, backend.runs) == (1, 2)
