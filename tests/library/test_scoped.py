"""`scoped(default_dtype=...)`: its own thread gets what the real default gives, and no other thread does."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_threadsafe
from torch_threadsafe._check.eager_races import default_dtype
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.races import Backend, compile_held_in_backend

from .support import beside, isolated, older_thread, overlap, watching_the_real_default

HALF, SINGLE, DOUBLE = torch.bfloat16, torch.float32, torch.float64


def scoped(dtype):
    return torch_threadsafe.scoped(default_dtype=dtype)


def look():
    dtypes = {nn.Linear(2, 2).weight.dtype, torch.get_default_dtype(), torch.Tensor(1).dtype}
    assert len(dtypes) == 1, dtypes
    return dtypes.pop()


@isolated()
def test_block_covers_its_own_work_and_no_other():
    def stream():
        with scoped(HALF):
            yield look()
            yield look()

    assert beside(lambda: scoped(HALF), look) is SINGLE
    overlap(lambda: scoped(HALF), lambda: scoped(DOUBLE))
    with ThreadPoolExecutor(1) as pool:
        with scoped(HALF):
            assert [look(), pool.submit(look).result(TIMEOUT), Worker(look).result()] == [HALF] * 3
            with scoped(DOUBLE):
                assert look() is DOUBLE
            torch.set_default_dtype(torch.float16)
            assert look() is pool.submit(look).result(TIMEOUT) is torch.float16
        response = stream()
        assert [pool.submit(next, response).result(TIMEOUT), *response] == [HALF, HALF]
        assert look() is pool.submit(look).result(TIMEOUT) is SINGLE
        assert (
            torch._C._len_torch_function_stack()
            == pool.submit(torch._C._len_torch_function_stack).result()
            == 0
        )
    assert scoped(DOUBLE)(look)() is DOUBLE


@isolated()
def test_block_in_a_program_with_one_thread_sets_the_real_default_and_ends_in_any_order():
    async def task(dtype, steps):
        with scoped(dtype):
            assert torch._C.get_default_dtype() is dtype and not torch._C._len_torch_function_stack()
            for _ in range(steps):
                await asyncio.sleep(0)
            return look()

    async def main():
        return await asyncio.gather(task(HALF, 1), task(DOUBLE, 3))

    assert asyncio.run(main())[1] is DOUBLE and look() is SINGLE
    with scoped(HALF):
        assert beside(lambda: scoped(DOUBLE), look) is HALF
    assert look() is SINGLE


@isolated(installed=False)
def test_bad_dtype_or_a_skipped_patch_is_an_error():
    for wrong in (torch.int64, "bfloat16", float):
        with pytest.raises(TypeError, match=r"takes one of torch\.float16, .*, not"), scoped(wrong):
            pass
    torch_threadsafe.install(skip="hand_swaps.default_dtype")
    with pytest.raises(torch_threadsafe.UnsupportedError, match="hand_swaps"), scoped(HALF):
        pass


@torch.library.custom_op("scoped_tests::tenth_of", mutates_args=())
def tenth_of(x: torch.Tensor) -> torch.Tensor:
    return x * torch.full((), 0.1).expand(x.shape)


def what_a_model_is_built_with():
    whole, width = torch.arange(1, 999, 7), numpy.prod([2, 3])
    return [
        *nn.TransformerEncoderLayer(4, 2, 8).state_dict().values(),
        *nn.BatchNorm1d(width).state_dict().values(),
        *(torch.randn(20), torch.full((2,), 0.1), torch.full((2,), 3), torch.tensor([[0.1, 1001]])),
        *(torch.arange(0.0, 2, 0.1), torch.linspace(0, 1, 7), torch.normal(0, 1, (3,)), torch.hann_window(5)),
        *(torch.Tensor(2).zero_(), torch.Tensor([0.1]), torch.FloatTensor([1]), torch.tensor([])),
        *(whole.expand(2, -1), whole / 3, whole * 0.1, 0.1 * whole, 3 / whole, 1.001**whole, whole**0.5),
        *(0.3 - whole, whole / whole[-1], whole.sqrt(), whole.float(), torch.ones(2, 2, dtype=bool).tril()),
        *(torch.tensor(numpy.ones(2, "float32")), torch.ones(2, dtype=torch.get_default_dtype())),
    ]


def rarer_calls():
    counts, hooked = torch.arange(5), []
    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda _: hooked.append(torch.zeros(())))
    checkpoint(lambda x: (x * torch.full((2,), 0.1)).sin(), x, use_reentrant=False).sum().backward()
    with torch.device("meta"):
        on_meta = str(torch.empty(2))
    with torch.no_grad():
        fast_path = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()(torch.randn(2, 5, 8))
    return [
        *(
            x.grad,
            *hooked,
            torch.tensor(len(on_meta)),
            fast_path,
            tenth_of(torch.ones(2, dtype=torch.float16)),
        ),
        *(
            torch.float_power(counts + 1000, 2),
            torch.where(counts > 2, 0.1, 2),
            counts.erf(),
            (counts > 1) * 0.1,
        ),
        *(torch.tensor([torch.ones((), dtype=torch.float16), 0.1]), torch.full((2,), torch.tensor(0.1))),
        torch.sparse_coo_tensor(counts[None], [0.1] * 5, check_invariants=True).to_dense(),
    ]


def under(block, dtype, compute):
    torch.manual_seed(0)
    with block(dtype):
        return compute()


@isolated()
def test_block_gives_what_the_real_default_does():
    older_thread()
    for dtype in (HALF, DOUBLE):
        for compute in (what_a_model_is_built_with, rarer_calls):
            got, want = (under(block, dtype, compute) for block in (scoped, default_dtype))
            torch.testing.assert_close(got, want, atol=0, rtol=0)


@isolated()
def test_building_a_model_never_shows_its_dtype_to_others_and_waits_for_no_compile():
    gate = Gate()
    with watching_the_real_default() as shown:
        race(compile_held_in_backend(gate), gate, lambda: under(scoped, HALF, what_a_model_is_built_with))
        assert not shown
        under(scoped, HALF, lambda: torch.arange(3).erf())
        assert shown


@isolated()
def test_call_under_the_real_default_is_hidden_from_the_getter_and_loses_no_assignment():
    gate = Gate()

    @torch.library.custom_op("scoped_tests::paused", mutates_args=())
    def paused(x: torch.Tensor) -> torch.Tensor:
        gate()
        return x / 2

    def assign():
        seen = torch.get_default_dtype()
        torch.set_default_dtype(DOUBLE)
        return seen

    got, seen = race(
        lambda: under(scoped, HALF, lambda: paused(torch.arange(2))), gate, assign, may_wait=True
    )
    assert (got.dtype, seen, look()) == (HALF, SINGLE, DOUBLE)


@isolated()
def test_compiled_code_in_a_block():
    def common(x):
        return x * torch.ones(2), torch.arange(2) / 3, torch.zeros(1, dtype=torch.get_default_dtype())

    def rare(x):
        return x + 1, torch.arange(2).erf()

    older_thread()
    backend = Backend()
    compiled = {
        common: torch.compile(common, backend=backend, fullgraph=True),
        rare: torch.compile(rare, backend="aot_eager"),
    }
    for dtype in (DOUBLE, None, HALF, DOUBLE):
        with scoped(dtype) if dtype else contextlib.nullcontext():
            x = torch.ones(2)
            for function, fast in compiled.items():
                torch.testing.assert_close(fast(x), function(x), atol=0, rtol=0)
                assert {result.dtype for result in fast(x)} == {dtype or SINGLE}
    assert backend.compiles == 3 and look() is SINGLE


@isolated()
def test_thread_that_outlives_the_block_gets_the_processs_dtype_again():
    ended = threading.Event()
    older_thread()
    with scoped(HALF):
        lasting = Worker(lambda: (ended.wait(TIMEOUT), look())[1])
    ended.set()
    assert lasting.result() is SINGLE
