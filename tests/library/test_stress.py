"""Compiled functions under many threads with new shapes arriving. Every value is compared with eager."""

import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from torch_threadsafe.testing import hammer

from .support import isolated

# Size 1 is specialised, a second size turns dynamic, and each dtype is a graph of its own.
inputs = st.tuples(st.integers(1, 12), st.sampled_from([torch.float32, torch.float64]))


def branching(x, weight):
    y = (x @ weight).tanh()
    return y.cos().sum() if y.sum() > 0 else y.sin().sum()


def whole(x, weight):
    return (x @ weight).softmax(-1).square().sum()


def stress(threads):
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._dynamo.config.recompile_limit = 12  # enough for each variant once, not for duplicates
    compiled = {
        branching: torch.compile(branching, backend="aot_eager"),
        whole: torch.compile(whole, backend="aot_eager", fullgraph=True),
    }

    def call(function, rows, dtype):
        generator = torch.Generator().manual_seed(rows)
        x = torch.randn(rows, 4, dtype=dtype, generator=generator)
        weight = torch.randn(4, 4, dtype=dtype, generator=generator, requires_grad=True)
        losses = compiled[function](x, weight), function(x, weight)
        got, want = ((loss, *torch.autograd.grad(loss, weight)) for loss in losses)
        torch.testing.assert_close(got, want)
        return got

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
        hammer(call, [(f, *arrival) for arrival in arrivals for f in compiled], threads=threads, rounds=1)

    run()


@isolated(seconds=400)
def test_2_threads():
    stress(2)


@isolated(seconds=400)
def test_8_threads():
    stress(8)


@isolated(seconds=400)
def test_32_threads():
    stress(32)
