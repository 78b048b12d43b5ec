"""A program with one thread must not notice install()."""

import contextlib
import copy
import operator
import pickle
import random
import sys
import warnings

import pytest
import torch
from torch._dynamo.utils import counters

import torch_threadsafe
from torch_threadsafe._check.races import Backend
from torch_threadsafe._core import context
from torch_threadsafe._report import import_patched_modules

from .support import STEPS, as_on_stock, isolated

X = torch.ones(3)


def train(backend):
    """Everything that a seeded run with dropout, graph breaks and changing shapes shows of itself."""
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    random.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
    optimiser, graphs, ran = torch.optim.SGD(model.parameters(), lr=0.1), [], []

    def recording(graph, inputs):
        index, compiled = len(graphs), torch._dynamo.lookup_backend(backend)(graph, inputs)
        graphs.append(graph.code)
        torch.rand(1), random.random()  # a compiler's own draws
        return lambda *args: (ran.append(index), compiled(*args))[1]

    @torch.compile(backend=recording)
    def loss_of(x):
        hidden = model(x)
        torch._dynamo.graph_break()
        return hidden.square().mean()

    losses = []
    for rows in (4, 4, 6, 4, 1, 6, 4):
        optimiser.zero_grad()
        loss = loss_of(torch.randn(rows, 8) * random.random())
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    weights = [parameter.tolist() for parameter in model.parameters()]
    return (
        losses,
        weights,
        graphs,
        ran,
        torch.get_rng_state().tolist(),
        random.getstate(),
        dict(counters["frames"]),
    )


@isolated(installed=False)
def test_seeded_training_is_bit_identical():
    stock = train("aot_eager")
    torch_threadsafe.install()
    assert train("aot_eager") == stock


@isolated(installed=False, seconds=400)
def test_inductor_gives_the_same_bits_from_the_cache_that_stock_filled():
    from torch._inductor.utils import fresh_cache

    def run():
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        x = torch.ones(64, requires_grad=True)
        torch.compile(lambda x: torch.nn.functional.dropout(x.sin()).sum())(x).backward()
        return x.grad.tolist(), torch.rand(1).item()

    torch._inductor.config.compile_threads = 1
    torch._inductor.config.cpp.vec_isa_ok = False  # probing for it takes longer than the test
    with fresh_cache():
        stock = run()
        torch_threadsafe.install()
        assert run() == stock
        assert (counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]) == (
            2,
            0,
        )


@as_on_stock
def test_recompile_limit_and_its_error():
    compiled = torch.compile(lambda x: x + 1, backend=(backend := Backend()), dynamic=False)
    for size in range(2, 14):
        compiled(torch.ones(size))
    assert (backend.compiles, backend.runs) == (8, 8)
    other = torch.compile(lambda x: x + 2, backend="eager")
    other(X)
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        pytest.raises(Exception, match="dtype mismatch"),
    ):
        other(X.double())


@as_on_stock
def test_non_recursive_disable():
    def inner(x):
        return x * 3

    @torch.compiler.disable(recursive=False)
    def outer(x):
        return inner(x + 1)

    graphs = []
    compiled = torch.compile(lambda x: outer(x), backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert compiled(X).tolist() == [6, 6, 6]
    assert len(graphs) == 1 and "* 3" in graphs[0] and "+ 1" not in graphs[0]


@as_on_stock
def test_unsafe_stance_really_skips_guards():
    scale = torch.compile(lambda x, mode: x * 2 if mode == "double" else x * 10, backend="eager")
    scale(X, "double")
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        assert scale(X, "tenfold")[0] == 2
    assert scale(X, "tenfold")[0] == 10


@as_on_stock(needs="groundwork.accept_imported_modules", symptom="Unsupported")
def test_dynamo_traces_through_what_is_patched():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def function(x):
        from torch.compiler import is_compiling
        from torch.utils._python_dispatch import TorchDispatchMode  # noqa: F401
        from torch.utils.checkpoint import checkpoint

        with sdpa_kernel(SDPBackend.MATH), torch.fx.traceback.annotate({"a": 1}):
            x = checkpoint(torch.sin, x, use_reentrant=False) + torch.ones(3)
        return x + is_compiling()

    compiled = torch.compile(function, backend=(backend := Backend()), fullgraph=True)
    assert all(torch.equal(compiled(X), X.sin() + 1 + 1) for _ in range(2))
    assert backend.compiles == 1


@as_on_stock(needs="groundwork.skip_our_frames")
def test_dynamo_does_not_compile_our_wrappers():
    @torch.compiler.disable(recursive=False)
    def eager_part(x):
        torch.set_default_dtype(torch.float32)
        with torch._dynamo.config.patch(verbose=False):
            return x if torch.compiler.is_exporting() else -x

    assert torch.compile(lambda x: eager_part(x), backend="eager")(X)[0] == -1
    seen = [code() for code in torch._dynamo.convert_frame.input_codes.seen]
    ours = [code for code in seen if code and "/torch_threadsafe/" in code.co_filename]
    assert not ours, ours


@as_on_stock(needs="groundwork.accept_sourceless_modules", symptom="Unsupported")
def test_dynamo_takes_a_patched_module_for_a_module():
    from torch._dynamo.variables.builder import SourcelessBuilder

    assert SourcelessBuilder.create(None, torch._ops).value is torch._ops


@as_on_stock
def test_tracing_and_training_work_again_once_python_has_cached_its_look_ups():
    """Python 3.14 caches `module.name` at each call site."""
    from torch.fx.experimental.proxy_tensor import make_fx

    for _ in range(3):
        torch.compiler.reset()
        layer = torch.nn.Linear(3, 3)
        torch.compile(layer, backend="aot_eager")(X).sum().backward()
        assert torch.equal(layer.bias.grad, X)
        for traced in (
            torch.fx.symbolic_trace(layer),
            make_fx(layer)(X),
            torch.export.export(layer, (X,)).module(),
        ):
            assert torch.equal(traced(X), layer(X))


@isolated(installed=False)
def test_blocks_inside_compiled_code_give_the_same_graphs():
    from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

    def early_stop(x):
        with set_checkpoint_early_stop(False):
            return checkpoint(torch.sin, x + 1, use_reentrant=False)

    def annotated(x):
        with torch.fx.traceback.annotate({"a": 1}):
            return x + torch.fx.traceback.has_preserved_node_meta()

    def switched(x):
        with torch._dynamo.error_on_graph_break(False), torch._dynamo.patch_dynamo_config(verbose=True):
            x = x + 1
            torch._dynamo.graph_break()
            return x * 2

    def attention(x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            x = x + 1
            torch._dynamo.graph_break()
            return x * torch.backends.cuda.flash_sdp_enabled()

    def run(function):
        torch.compiler.reset()
        compiled = torch.compile(function, backend=(backend := Backend()))
        results = [compiled(X).tolist() for _ in range(3)]
        left = torch.utils.checkpoint._enable_checkpoint_early_stop, torch._dynamo.config.verbose
        return results, backend.compiles, backend.runs, left, torch.backends.cuda.flash_sdp_enabled()

    functions = early_stop, annotated, switched, attention
    stock = list(map(run, functions))
    torch_threadsafe.install()
    assert (installed := list(map(run, functions))) == stock, (installed, stock)
    assert not context.open_blocks


@as_on_stock(needs="config.deprecations", symptom="points at")
def test_warnings_name_the_callers_line():
    from torch.nn.attention.flex_attention import create_block_mask

    config = torch._dynamo.config
    deprecated = [name for name, entry in config._config.items() if getattr(entry, "deprecated", False)]
    torch.compiler.set_stance("force_eager")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        create_block_mask(lambda b, h, q, k: q >= k, 1, 1, 8, 8, "cpu", _compile=True)
        for name in deprecated[:1]:
            setattr(config, name, config._config[name].default)
            config._config[name]._deprecation_warned = False
            with config.patch({name: config._config[name].default}):
                pass
    places = [w.filename for w in caught if "_compile flag" in str(w.message) or "config." in str(w.message)]
    assert len(places) == 1 + 2 * bool(deprecated)
    assert places[0] == __file__ and not [p for p in places if "threadsafe" in p], f"one points at {places}"
    assert places[:2] == [__file__] * len(places[:2]), f"one points at {places}"


@isolated(installed=False)
def test_whatever_is_patched_can_be_copied_and_pickled_as_before():
    def abilities(value):
        able = []
        for way in (copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
            with contextlib.suppress(Exception):
                able.append(callable(way(value)))
                continue
            able.append(False)
        return able

    def everything():
        found = {}
        for step in STEPS.values():
            for module, names in step.touches.items():
                for name in names if module in sys.modules else ():
                    with contextlib.suppress(AttributeError):
                        if callable(value := operator.attrgetter(name)(sys.modules[module])):
                            found[f"{module}:{name}"] = abilities(value)
        tracer, graph, stance = torch.fx.Tracer(), torch.fx.Graph(), torch.compiler.set_stance("default")
        bound = [
            tracer.trace,
            graph.python_code,
            stance,
            stance.__enter__,
            torch.backends.cuda.matmul.__setattr__,
        ]
        return found | {index: abilities(value) for index, value in enumerate(bound)}

    import_patched_modules()
    before = everything()
    torch_threadsafe.install()
    after = everything()
    assert len(before) > 100
    lost = [name for name, able in before.items() if any(map(operator.gt, able, after[name]))]
    assert not lost, lost
