"""Save one of torch's globals, assign it, put it back: that reaches everybody, but never sticks."""

import contextlib
import itertools
import sys
from unittest import mock

import pytest
import torch
from torch import nn

from torch_threadsafe._check import eager_races
from torch_threadsafe._check.eager_races import default_dtype
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Backend, compile_held_in_backend

from .support import as_on_stock, beside, cured_by, isolated, older_thread, overlap, together

HALF, SINGLE, DOUBLE = torch.bfloat16, torch.float32, torch.float64


def built():
    return nn.Linear(2, 2).weight.dtype


@cured_by("hand_swaps.default_dtype", "the default stayed")
def test_overlapping_dtype_blocks():
    eager_races.overlapping_default_dtypes()


@cured_by("hand_swaps.default_dtype", "it stuck")
def test_no_order_of_reading_assigning_and_putting_back_leaves_a_dtype_stuck():
    def block(dtype):
        previous = torch.get_default_dtype()
        yield
        torch.set_default_dtype(dtype)
        yield
        torch.set_default_dtype(previous)
        yield

    threads = [older_thread() for _ in range(3)]
    for dtypes in ((HALF, HALF, DOUBLE), (HALF, SINGLE, DOUBLE)):
        for order in sorted(set(itertools.permutations([0, 1, 2] * 3))):
            blocks = list(map(block, dtypes))
            for index in order:
                threads[index](blocks[index].__next__)
            assert torch.empty(0).dtype is SINGLE, f"it stuck after {order}"


@isolated()
def test_setting_that_another_thread_makes_meanwhile_outlasts_a_block():
    beside(lambda: default_dtype(HALF), lambda: torch.set_default_dtype(DOUBLE))
    assert built() is DOUBLE


@isolated()
def test_compile_inside_another_threads_block_does_not_make_its_dtype_last():
    gate = Gate()
    assert (
        beside(lambda: default_dtype(HALF), lambda: (compile_held_in_backend(Gate().open)(), built())[1])
        is HALF
    )
    assert built() is SINGLE
    race(compile_held_in_backend(gate), gate, lambda: torch.set_default_dtype(SINGLE))


@as_on_stock
def test_assignments_reach_every_thread_at_once():
    elsewhere = older_thread()
    with default_dtype(HALF):
        assert elsewhere(built) is HALF
    assert elsewhere(built) is SINGLE
    Worker(lambda: torch.set_default_dtype(DOUBLE)).result()
    assert (built(), elsewhere(built), torch._C._len_torch_function_stack()) == (DOUBLE, DOUBLE, 0)
    with pytest.raises(TypeError, match="only floating-point"), default_dtype(torch.int64):
        pass

    register, names = nn.Module.register_parameter, []
    nn.Module.register_parameter = lambda self, name, p: (names.append(name), register(self, name, p))
    nn.init.kaiming_uniform_ = lambda tensor, a: nn.init.ones_(tensor)
    assert elsewhere(lambda: nn.Linear(1, 1).weight.item()) == 1
    assert names == ["weight", "bias"] and "register_parameter" not in vars(type)


@cured_by("hand_swaps.constant_in_graphs", "Unsupported", fresh=True)
def test_compiled_code_reads_the_default_dtype():
    def function(x):
        return x * torch.ones(2), torch.zeros(1, dtype=torch.get_default_dtype()), x.to(early_getter())

    early_getter, backend = torch._C.get_default_dtype, Backend()
    older_thread()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for dtype in (DOUBLE, SINGLE, HALF, DOUBLE):
        with default_dtype(dtype):
            assert {result.dtype for result in compiled(torch.ones(2))} == {dtype}
    assert backend.compiles == 3


def filling(value):
    return mock.patch("torch.nn.init.kaiming_uniform_", lambda tensor, a: nn.init.constant_(tensor, value))


@contextlib.contextmanager
def without_init():
    previous, nn.init.kaiming_uniform_ = nn.init.kaiming_uniform_, lambda tensor, a: tensor
    yield
    nn.init.kaiming_uniform_ = previous


@cured_by("hand_swaps.init_functions", "it stuck")
def test_overlapping_replacements_of_an_init_function():
    original = nn.init.kaiming_uniform_
    for block in (without_init, lambda: filling(2)):
        overlap(block)
        assert nn.init.kaiming_uniform_ is original, "it stuck"


@as_on_stock
def test_replacements_of_an_init_function_nest():
    def weight():
        return nn.Linear(1, 1).weight.item()

    elsewhere = older_thread()
    with filling(2):
        with filling(3):
            assert weight() == elsewhere(weight) == 3
        assert weight() == 2
    assert abs(weight()) <= 1
    with mock.patch.object(nn.init, "ones_", create=True), mock.patch.object(nn.init, "other_", create=True):
        del nn.init.zeros_
    assert not hasattr(nn.init, "zeros_") and not hasattr(nn.init, "other_")


@isolated()
def test_blocks_of_many_threads_leave_the_default_as_it_was():
    def build(index):
        for _ in range(300):
            with default_dtype((HALF, DOUBLE)[index % 2]), default_dtype(torch.float16):
                torch.ones(1)

    sys.setswitchinterval(1e-5)
    together(build, 4)
    assert built() is SINGLE
