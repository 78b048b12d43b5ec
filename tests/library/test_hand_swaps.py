"""Blocks that libraries write by hand: save one of torch's globals, assign it, restore it."""

import abc
import asyncio
import contextlib
import functools
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn

from torch_threadsafe._check import eager_races
from torch_threadsafe._check.eager_races import default_dtype, empty_weights
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.races import Backend

from .support import as_on_stock, beside, cured_by, isolated, overlap, together

HALF, SINGLE, DOUBLE = torch.bfloat16, torch.float32, torch.float64


def built():
    return nn.Linear(2, 2).weight.dtype


def older_thread():
    """A function that runs its argument on a thread that no later block covers."""
    jobs, results = queue.SimpleQueue(), queue.SimpleQueue()
    Worker(lambda: [results.put(job()) for job in iter(jobs.get, None)])
    return lambda job: (jobs.put(job), results.get(timeout=TIMEOUT))[1]


class SavesWhenMade:
    def __init__(self, dtype):
        self.previous, self.dtype = torch.get_default_dtype(), dtype

    def __enter__(self):
        torch.set_default_dtype(self.dtype)

    def __exit__(self, *exception):
        torch.set_default_dtype(self.previous)


def with_manager(manager, dtype, pause):
    with manager(dtype):
        pause()
        return built()


def with_finally(dtype, pause):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        pause()
        return built()
    finally:
        torch.set_default_dtype(previous)


def with_helper(dtype, pause):
    def change():
        previous = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        return previous

    previous = change()
    pause()
    result = built()
    torch.set_default_dtype(previous)
    return result


@cured_by("hand_swaps.default_dtype", "the layer is torch.bfloat16")
def test_each_way_of_writing_a_dtype_block():
    eager_races.layer_beside_half_precision()
    managers = [functools.partial(with_manager, manager) for manager in (default_dtype, SavesWhenMade)]
    for block in (*managers, with_finally, with_helper):
        gates = Gate(), Gate(), Gate()
        first, second, third = (
            functools.partial(block, dtype, gate)
            for dtype, gate in zip((HALF, DOUBLE, HALF), gates, strict=True)
        )
        assert race(first, gates[0], second, gates[1]) == (HALF, DOUBLE)
        assert race(third, gates[2], built) == (HALF, SINGLE)
        assert (built(), torch.get_default_dtype()) == (SINGLE, SINGLE)


@as_on_stock
def test_plain_assignments_reach_every_thread():
    elsewhere = older_thread()

    def logs_the_old_value():
        old = torch.get_default_dtype()
        torch.set_default_dtype(HALF)
        assert old is not torch.get_default_dtype()

    @contextlib.contextmanager
    def never_restores():
        torch.set_default_dtype(torch.float16)
        yield

    def only_restores():
        previous = torch.get_default_dtype()
        logs_the_old_value()
        torch.set_default_dtype(previous)

    def saves_for_its_caller():
        previous = torch.get_default_dtype()
        torch.set_default_dtype(DOUBLE)
        return previous

    @contextlib.contextmanager
    def restores_early():
        previous = torch.get_default_dtype()
        torch.set_default_dtype(HALF)
        dtype = built()
        torch.set_default_dtype(previous)
        yield dtype

    with restores_early() as dtype:
        assert (dtype, built()) == (HALF, SINGLE)
    assert elsewhere(built) is SINGLE
    logs_the_old_value()
    assert elsewhere(built) is HALF
    with never_restores():
        pass
    assert elsewhere(built) is torch.float16
    only_restores()
    assert elsewhere(built) is torch.float16
    Worker(saves_for_its_caller).result()
    assert (built(), elsewhere(built), torch._C._len_torch_function_stack()) == (DOUBLE, DOUBLE, 0)
    with pytest.raises(TypeError, match="only floating-point"), default_dtype(torch.int64):
        pass

    register, names = nn.Module.register_parameter, []
    nn.Module.register_parameter = lambda self, name, p: (names.append(name), register(self, name, p))
    nn.init.kaiming_uniform_ = lambda tensor, a: nn.init.ones_(tensor)
    assert elsewhere(lambda: nn.Linear(1, 1).weight.item()) == 1
    assert names == ["weight", "bias"]


@isolated()
def test_imitated_dtype_gives_what_the_real_default_does():
    def make(dtype):
        torch.manual_seed(0)
        with default_dtype(dtype):
            counts, mask = torch.arange(5), torch.tensor([True, False])
            with torch.device("meta"), default_dtype(torch.float16):
                nested = torch.empty(2).dtype
            return str(nested), [
                *nn.TransformerEncoderLayer(4, 2, 8).state_dict().values(),
                *(counts / 3, counts.sqrt(), counts.float(), counts.half(), torch.where(mask, 0.1, 2)),
                *(
                    torch.zeros(2, dtype=bool),
                    torch.ones(2, dtype=int),
                    torch.full((2,), 3),
                    torch.Tensor([0.5]),
                ),
                *(torch.tensor([0.1]), torch.hann_window(4), torch.tensor(counts.numpy() / 2), torch.rand(3)),
                torch.sparse_coo_tensor(counts[None], [0.1] * 5).to_dense(),
                torch.tensor(0.1j) if dtype is DOUBLE else mask,
            ]

    for dtype in (HALF, DOUBLE):
        (nested, real), (imitated_nested, imitated) = make(dtype), Worker(lambda d=dtype: make(d)).result()
        assert nested == imitated_nested
        torch.testing.assert_close(imitated, real, atol=0, rtol=0)


@as_on_stock
def test_compiled_code_in_a_dtype_block():
    def function(x):
        return x * torch.ones(2), torch.arange(2) / 3, torch.zeros(1, dtype=torch.get_default_dtype())

    older_thread()
    backend = Backend()
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for dtype in (DOUBLE, SINGLE, HALF, DOUBLE):
        with default_dtype(dtype):
            x = torch.ones(2)
            torch.testing.assert_close(compiled(x), function(x), atol=0, rtol=0)
            assert {result.dtype for result in compiled(x)} == {dtype}
    assert backend.compiles == 3


@isolated()
def test_block_follows_its_work_and_no_other():
    def stream():
        with default_dtype(HALF), empty_weights():
            yield built()
            yield nn.Linear(2, 2).weight.is_meta

    async def tasks():
        async def half():
            with default_dtype(HALF):
                await asyncio.sleep(0)
                return built()

        async def plain():
            return built()

        return await asyncio.gather(half(), plain())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result(TIMEOUT)
        with default_dtype(HALF), empty_weights():
            weight = pool.submit(nn.Linear, 2, 2).result(TIMEOUT).weight
        assert (weight.dtype, weight.is_meta, pool.submit(built).result(TIMEOUT)) == (HALF, True, SINGLE)
        assert asyncio.run(tasks()) == [HALF, SINGLE]
        response = stream()
        assert pool.submit(next, response).result(TIMEOUT) is HALF
        assert list(response) == [True]
        for weight in (nn.Linear(2, 2).weight, pool.submit(nn.Linear, 2, 2).result(TIMEOUT).weight):
            assert (weight.dtype, weight.is_meta) == (SINGLE, False)


@cured_by("hand_swaps.registration", "meta weights")
def test_empty_weights_blocks():
    def build(index):
        for _ in range(200):
            with empty_weights() if index else contextlib.nullcontext():
                assert nn.Linear(1, 1).weight.is_meta == bool(index)

    original = vars(nn.Module)["register_parameter"]
    eager_races.layer_beside_empty_weights()
    overlap(empty_weights)
    sys.setswitchinterval(1e-5)
    together(build, 3)
    assert nn.Module.register_parameter is vars(nn.Module)["register_parameter"] is original


@cured_by("hand_swaps.init_functions", "not initialised")
def test_blocks_that_replace_init_functions():
    original = nn.init.kaiming_uniform_

    @contextlib.contextmanager
    def doubled():
        previous = nn.init.kaiming_uniform_
        nn.init.kaiming_uniform_ = lambda tensor, a: previous(tensor, a).data.fill_(2)
        yield
        nn.init.kaiming_uniform_ = previous

    def own():
        with doubled():
            return nn.Linear(1, 1).weight.item()

    for block in (
        doubled,
        lambda: mock.patch("torch.nn.init.kaiming_uniform_", lambda t, a: t.data.fill_(2)),
    ):
        assert abs(beside(block, lambda: nn.Linear(1, 1).weight.item())) <= 1, "not initialised"
        assert beside(block, own) == 2
        overlap(block)
        assert nn.init.kaiming_uniform_ is original


@as_on_stock
def test_other_classes_and_compiled_code_notice_nothing():
    class Base(nn.Module, abc.ABC):
        def forward(self, x):
            nn.Module.register_buffer(self, "last", x + 1)
            self.register_buffer("next", nn.init.ones_(x * 2))
            return self.last + self.next

    class Other:
        pass

    assert not any(hasattr(cls, "register_parameter") for cls in (int, Other, type, threading.Thread))
    Other.register_parameter, Base.register_parameter = classmethod(lambda cls: cls), lambda *_: "own"
    assert (Other.register_parameter(), Other().register_parameter()) == (Other, Other)
    assert Base().register_parameter() == "own"
    del Base.register_parameter
    assert Base.register_parameter is nn.Module.register_parameter
    with pytest.raises(AttributeError):
        del Base.register_parameter
    with pytest.raises(TypeError, match="immutable type"):
        int.register_parameter = None
    assert torch.compile(Base(), backend="eager", fullgraph=True)(torch.ones(1)) == 3
