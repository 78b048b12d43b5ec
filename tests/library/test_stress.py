"""Compiled functions under many threads with new shapes arriving. Every value is compared with eager."""

import sys

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from .support import isolated, together

# Size 1 is specialised, a second size turns dynamic, and each dtype is a graph of its own.
inputs = st.tuples(st.integers(1, 12), st.sampled_from([torch.float32, torch.float64]))


def branching(x, weight):
    y = (x @ weight).tanh()
    return y.cos().sum() if y.sum() > 0 else y.sin().sum()


def whole(x, weight):
    return (x @ weight).softmax(-1).square().sum()


def hammer(threads):
    sys.setswitchinterval(1e-4)
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._dynamo.config.recompile_limit = 12  # enough for each variant once, not for duplicates

    @settings(
        max_examples=3,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(inputs, min_size=6, max_size=10))
    def run(arrivals):
        torch.compiler.reset()
        pairs = [
            (torch.compile(branching, backend="aot_eager"), branching),
            (torch.compile(whole, backend="aot_eager", fullgraph=True), whole),
        ]

        def client(index):
            generator = torch.Generator().manual_seed(index)
            for step in range(2 * len(arrivals)):
                rows, dtype = arrivals[(step + index) % len(arrivals)]
                x = torch.randn(rows, 4, dtype=dtype, generator=generator)
                weight = torch.randn(4, 4, dtype=dtype, generator=generator, requires_grad=True)
                results = [function(x, weight) for function in pairs[(step // 2 + index) % 2]]
                got, want = ((loss, *torch.autograd.grad(loss, weight)) for loss in results)
                torch.testing.assert_close(got, want)

        together(client, threads)

    run()


@isolated(seconds=400)
def test_2_threads():
    hammer(2)


@isolated(seconds=400)
def test_8_threads():
    hammer(8)


@isolated(seconds=400)
def test_32_threads():
    hammer(32)
