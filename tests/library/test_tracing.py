"""Races round FX, export and mask building."""

import contextlib
import inspect
import io
import math
import pickle
import pkgutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask  # by name, and before install()

from torch_threadsafe._check import races
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Backend, Net, compile_held_in_backend
from torch_threadsafe._editing.rewrite import _forwarders

from .support import (
    TORCH,
    as_on_stock,
    beside,
    cured_by,
    each_cured_by,
    isolated,
    together,
    waits_for_the_compile_lock,
)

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


@cured_by("fx_patches.methods", "not installed as a submodule")
def test_eager_module_beside_trace():
    races.eager_module_beside_trace()


@cured_by("fx_patches.methods", "Proxy")
def test_layer_called_while_its_owner_is_traced():
    gate = Gate()
    model = Net(gate)
    traced, result = race(lambda: torch.fx.symbolic_trace(model), gate, lambda: model.second(X))
    assert type(result) is torch.Tensor, type(result)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["first", "second"]


@cured_by("tracing.export_load", "_CURRENT_DESERIALIZER")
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


@cured_by("tracing.subgraph", "another thread is in", where=TORCH >= (2, 13))
def test_gradient_of_an_eager_cond_beside_a_trace():
    x, gate = torch.ones(3, requires_grad=True), Gate()
    y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).sum()

    def traced(x):
        entries = x.fake_mode.enter_stack
        depth = len(entries)
        gate()
        assert len(entries) == depth, "another thread is in this trace's FakeTensorMode"
        return x + 1

    graph, _ = race(lambda: make_fx(traced, tracing_mode="fake")(X), gate, y.backward, may_wait=True)
    assert torch.equal(x.grad, X.cos()) and torch.equal(graph(X), X + 1)


WAYS_IN = {
    "tracing.new_tracer": "torch.fx:Tracer.__init__",
    "tracing.trace": "torch.fx:Tracer.trace",
    "tracing.make_fx": "torch.fx.experimental.proxy_tensor:_MakefxTracer.trace",
    "tracing.subgraph": "torch._higher_order_ops.utils:materialize_as_graph",
    "tracing.subgraph_tracer": "torch._higher_order_ops.utils:_maybe_reenter_make_fx",
    "tracing.export": "torch.export._trace:_export",
    "tracing.export_for_training": "torch.export._trace:_export_for_training",
    "tracing.decompositions": "torch.export:ExportedProgram.run_decompositions",
    "tracing.export_load": "torch._export.serde.serialize:GraphModuleDeserializer.deserialize",
    "tracing.fullgraph_capture": "torch._dynamo.convert_frame:fullgraph_capture",
    "tracing.inductor": "torch._inductor.compile_fx:compile_fx",
    "tracing.inductor_inner": "torch._inductor.compile_fx:compile_fx_inner",
    "tracing.standalone_compile": "torch._inductor.standalone_compile:standalone_compile",
    "tracing.cache_artifacts": "torch.compiler._cache:CacheArtifactManager.serialize",
    "tracing.aot_autograd": "torch._functorch.aot_autograd:create_aot_state",
}


@each_cured_by(WAYS_IN, "entered during")
def test_way_in_waits_for_a_compile(step):
    """The call is stopped at the first line of torch's own body, so no lock further in can stand in."""
    function = pkgutil.resolve_name(WAYS_IN[step])
    body = inspect.unwrap(function).__code__
    required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]

    class Entered(BaseException):
        pass

    def stop_at_body(frame, event, argument):
        code = frame.f_code
        if (code.co_filename, code.co_name) == (body.co_filename, body.co_name) and code not in _forwarders:
            raise Entered

    def enter():
        with pytest.raises(Entered), contextlib.ExitStack() as stack:
            sys.settrace(stop_at_body)
            positional = [stack for p in required if p.kind is p.POSITIONAL_OR_KEYWORD]
            function(*positional, **{p.name: None for p in required if p.kind is p.KEYWORD_ONLY})

    gate = Gate()
    compiling, worker = gate.hold(compile_held_in_backend(gate)), Worker(enter)
    waited = waits_for_the_compile_lock(worker)
    gate.open()
    compiling.result(), worker.result()
    assert waited, "it entered during a compile"


@isolated()
def test_traces_exports_and_direct_compiles_that_meet_all_finish():
    from functorch.compile import aot_function, nop

    graph, program = make_fx(lambda x: (x.view(1, 3),))(X), torch.export.export(Net(), (X,))
    inductor_options = {"cpp.vec_isa_ok": False, "compile_threads": 1}  # no C++ to build
    uses = [
        lambda: make_fx(lambda x: x + 1)(X)(X),
        lambda: torch.export.export(Net(), (X,)).module()(X),
        lambda: program.run_decompositions().module()(X),
        lambda: aot_function(lambda x: x + 1, nop)(X),
        lambda: torch._inductor.compile(graph, [X], inductor_options)(X)[0],
    ]
    assert [result.numel() for result in together(lambda index: uses[index](), len(uses))] == [3] * 5


@as_on_stock(needs="handover.executors", symptom="")
def test_trace_follows_a_forward_into_a_pool():
    class Forking(Net):
        def forward(self, x):
            return pool.submit(self.first, x).result(60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(60)
        graph = torch.fx.symbolic_trace(Forking()).graph
    assert [node.target for node in graph.nodes if node.op == "call_module"] == ["first"]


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


@cured_by("swapped_functions.builtins", "were replaced")
def test_builtins_beside_export():
    gate, a, b = Gate(), torch.tensor(1), torch.tensor(2)
    _, seen = race(
        lambda: torch.export.export(Net(gate), (X,)), gate, lambda: (repr(math.pow(2, 3)), max(a, b) is b)
    )
    assert seen == ("8.0", True), "the builtins were replaced"


@cured_by("swapped_functions.random_state_while_analysing", "DID NOT RAISE")
def test_cuda_set_rng_state_beside_compile():
    gate = Gate()

    @torch.compiler.allow_in_graph
    def stop(x):
        if "Functional" in type(x).__name__:
            gate()
        return x + 1

    compiled = torch.compile(lambda x: stop(x), backend="aot_eager")
    race(lambda: compiled(X), gate, lambda: pytest.raises(TypeError, torch.cuda.set_rng_state))


@cured_by("swapped_functions.generated_code", "skipped")
def test_graph_module_built_beside_compile():
    gate, backend, graph = Gate(), Backend(), torch.fx.Graph()
    graph.output(graph.call_function(torch.sin, (graph.placeholder("x"),)))
    _, module = race(compile_held_in_backend(gate), gate, lambda: torch.fx.GraphModule({}, graph))
    torch.compile(module.forward, backend=backend)(X)
    assert backend.runs == 1, "Dynamo skipped it"


@cured_by("swapped_functions.random_state_while_capturing", "stand-in")
def test_cuda_set_rng_state_beside_a_capture_of_functional_random_numbers():
    from torch._functorch._aot_autograd.graph_capture_wrappers import create_functionalized_rng_ops_wrapper
    from torch._prims_common import CUDARngStateHelper
    from torch._subclasses import FakeTensorMode

    def capture():
        CUDARngStateHelper.get_torch_state_as_tuple = lambda mode: (torch.tensor(0), torch.tensor(0))
        with FakeTensorMode():
            wrapped, args, _ = create_functionalized_rng_ops_wrapper(held, [], [], trace_joint=False)
            pytest.raises(StopIteration, wrapped, *args)

    def held():
        gate()
        raise StopIteration

    gate = Gate()
    _, error = race(capture, gate, lambda: pytest.raises(TypeError, torch.cuda.set_rng_state))
    assert "new_state" in str(error.value), "another thread got the stand-in"


def script_method_call():
    return inspect.getattr_static(torch.ScriptMethod, "__call__").__get__(None, torch.ScriptMethod)


def gradient(how):
    """Whether computing a gradient goes through one of the wrappers that torch.compiler puts in."""
    x, called = torch.ones(1, requires_grad=True), []
    sys.settrace(lambda frame, *_: called.append(frame.f_code.co_qualname))
    with contextlib.suppress(AssertionError):  # they object to being called outside a trace
        how(x.sin(), x)
    sys.settrace(None)
    return any(name.startswith("_patch_") for name in called)


REPLACEMENTS = {
    "swapped_functions.script_methods": (
        "torch._higher_order_ops.torchbind:enable_torchbind_tracing",
        script_method_call,
    ),
    "swapped_functions.grad": ("torch.compiler:_patch_autograd_grad", lambda: gradient(torch.autograd.grad)),
    "swapped_functions.backward": (
        "torch.compiler:_patch_engine_backward",
        lambda: gradient(lambda y, x: y.backward()),
    ),
}


@each_cured_by(REPLACEMENTS, "another thread got")
def test_function_that_a_trace_replaces(step):
    name, look = REPLACEMENTS[step]
    context, before = pkgutil.resolve_name(name), look()
    with context():
        assert look() != before
    assert beside(context, look) == before, "another thread got the replacement"


@cured_by("export_module", "FakeTensor")
def test_serving_a_module_while_it_is_exported():
    def compile_then_pause():
        if torch.compiler.is_exporting():  # this runs compiled code
            torch.cond(torch.ones(()) > 0, torch.sin, torch.cos, (torch.ones(1),))
        gate()

    gate = Gate()
    model = Net(compile_then_pause)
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
