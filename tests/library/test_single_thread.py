"""A program with one thread must not notice install()."""

import random

import pytest
import torch
from torch._dynamo.utils import counters

import torch_threadsafe
from torch_threadsafe._check.races import Backend

from .support import as_on_stock, isolated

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


@as_on_stock
def test_dynamo_traces_through_what_is_patched():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.checkpoint import checkpoint

    def function(x):
        from torch.compiler import is_compiling

        with sdpa_kernel(SDPBackend.MATH), torch.fx.traceback.annotate({"a": 1}):
            x = checkpoint(torch.sin, x, use_reentrant=False) + torch.ones(3)
        return x + is_compiling()

    compiled = torch.compile(function, backend=(backend := Backend()), fullgraph=True)
    assert all(torch.equal(compiled(X), X.sin() + 1 + 1) for _ in range(2))
    assert backend.compiles == 1


@as_on_stock
def test_dynamo_does_not_compile_our_wrappers():
    @torch.compiler.disable(recursive=False)
    def eager_part(x):
        torch.set_default_dtype(torch.float32)
        with torch._dynamo.config.patch(verbose=False):
            return x if torch.compiler.is_exporting() else -x

    assert torch.compile(lambda x: eager_part(x), backend="eager")(X)[0] == -1
    seen = [code() for code in torch._dynamo.convert_frame.input_codes.seen]
    assert not [code for code in seen if code and "/torch_threadsafe/" in code.co_filename]
