"""Warning filters beside the `catch_warnings()` blocks of compiles and exports."""

import sys
import warnings
from unittest import mock

import pytest
import torch
from functorch.compile import aot_function, nop

from torch_threadsafe._check.harness import Gate, Worker, race

from .support import as_on_stock, cured_by

pytestmark = pytest.mark.skipif(
    getattr(sys.flags, "context_aware_warnings", False), reason="this Python keeps blocks apart itself"
)


def trace(function):
    """Call `function` inside torch's block, which is round the tracing of a backward pass."""

    def model(x):
        y = x * 2
        y.register_hook(lambda gradient: (function(), gradient)[1])
        return y

    return aot_function(model, nop)(torch.ones(3, requires_grad=True))


def ignore(text, **options):
    warnings.filterwarnings("ignore", text, **options)


def ignored():
    return [pattern.pattern for _, pattern, *_ in warnings.filters if hasattr(pattern, "pattern")]


@cured_by("warning_filters.blocks", "was lost")
def test_a_filter_that_is_added_during_a_compile_stays():
    def add():
        ignore("first")
        ignore("last", append=True)
        with warnings.catch_warnings():
            ignore("for a while")

    trace(int)
    gate, before = Gate(), ignored()
    race(lambda: trace(gate), gate, add)
    assert ignored() == ["first", *before, "last"], "it was lost"


@cured_by("warning_filters.blocks", "stayed")
def test_a_block_that_does_not_nest_with_a_compiles_leaves_nothing_behind():
    def block(gate):
        with warnings.catch_warnings(record=True):
            ignore("for a while")
            gate()

    trace(int)
    before = ignored(), warnings._showwarnmsg_impl
    for first, second in ((block, trace), (trace, block)):
        gates = Gate(), Gate()
        race(lambda: first(gates[0]), gates[0], lambda: second(gates[1]), gates[1])  # noqa: B023
        assert (ignored(), warnings._showwarnmsg_impl) == before, "a block's filter stayed"


@as_on_stock
def test_a_compiles_own_filters_end_with_it():
    def add():
        ignore("its own")
        Worker(lambda: ignore("its worker's")).result()
        with warnings.catch_warnings(record=True) as log:
            warnings.warn("its own", stacklevel=1)
            warnings.warn("recorded", stacklevel=1)
        assert [str(each.message) for each in log] == ["recorded"]

    Worker(lambda: trace(int)).result()
    before = warnings.filters, ignored()
    trace(add)
    assert warnings.filters is before[0] and ignored() == before[1]


@cured_by("warning_filters.exported_module", "was lost")
def test_a_filter_that_is_added_while_an_exported_module_is_built_stays():
    gate, get_attr = Gate(), torch.fx.Graph.get_attr
    program = torch.export.export(torch.nn.Linear(3, 3), (torch.ones(3),))
    with mock.patch.object(torch.fx.Graph, "get_attr", lambda *args: (gate(), get_attr(*args))[1]):
        race(program.module, gate, lambda: ignore("added"))
    assert "added" in ignored(), "it was lost"
