"""Blocks for the C++ flags that choose a kernel. The tests look at which kernel ran, not only at getters."""

import contextlib
import functools
import multiprocessing
import sys

import pytest
import torch
from torch import nn
from torch.backends import cudnn, mkldnn

from torch_threadsafe import scoped
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.races import Backend
from torch_threadsafe._patches.state import divided_flags

from .support import (
    as_on_stock,
    beside,
    cured_by,
    inside,
    isolated,
    older_thread,
    together,
    waits_for_the_compile_lock,
)

IMAGES, WEIGHT = torch.ones(4, 8, 32, 32), torch.ones(8, 8, 5, 5)
MATRIX = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
needs_onednn = pytest.mark.skipif(not mkldnn.is_available(), reason="needs oneDNN")
without_onednn = functools.partial(mkldnn.flags, enabled=False, allow_tf32=None)


def uses_onednn(function, *args):
    with torch.autograd.profiler.profile() as profile:
        function(*args)
    return any("mkldnn" in event.name for event in profile.function_events)


def convolves_with_onednn():
    return uses_onednn(torch.conv2d, IMAGES, WEIGHT)


def inferring(function):
    with torch.inference_mode():
        return function()


@needs_onednn
@cured_by("backend_flags.flags", "got the block's kernel")
def test_a_block_chooses_the_kernels_of_its_own_work():
    def kernels():
        recurrent = functools.partial(uses_onednn, lstm, torch.ones(2, 1, 4))
        return [convolves_with_onednn(), recurrent(), inferring(recurrent), mkldnn.enabled]

    def in_block():
        with without_onednn():
            gate()
            return kernels() + Worker(kernels).result()

    lstm, gate = nn.LSTM(4, 4), Gate()
    own, others = race(in_block, gate, kernels)
    assert all(others), "got the block's kernel"
    assert not any(own) and all(kernels())


@needs_onednn
@cured_by("export_backends", "got the export's kernel")
def test_layers_keep_their_kernels_while_an_export_traces_a_custom_operator():
    @torch.library.custom_op("tests::paused", mutates_args=())
    def paused(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    class Model(nn.Module):
        def forward(self, x):
            return paused(x)

    gate = Gate()
    paused.register_fake(lambda x: (gate(), torch.empty_like(x))[1])
    _, kept = race(lambda: torch.export.export(Model(), (MATRIX,)), gate, convolves_with_onednn)
    assert kept, "got the export's kernel"


@isolated()
def test_an_assignment_stays_with_the_side_that_made_it():
    elsewhere = older_thread()
    with cudnn.flags(enabled=True):
        cudnn.deterministic = True
        assert elsewhere(lambda: cudnn.deterministic) is False
        elsewhere(lambda: setattr(cudnn, "benchmark", True))
        assert (cudnn.deterministic, cudnn.benchmark) == (True, False)
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


def product():
    """On a CPU with bfloat16 instructions, the precision "medium" shows in the result."""
    return torch.get_float32_matmul_precision(), (MATRIX @ MATRIX).sum().item()


def products_alone():
    found = []
    for precision in ("medium", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        found.append(product())
    return found


@isolated()
def test_each_thread_multiplies_at_its_own_precision():
    def repeat(index):
        for _ in range(50):
            with scoped(matmul_precision=alone[index][0]) if index < 2 else contextlib.nullcontext():
                assert product() == alone[index]

    alone = products_alone()
    assert beside(lambda: scoped(matmul_precision="medium"), product) == alone[2]
    sys.setswitchinterval(1e-5)
    together(repeat, 3)
    assert product() == alone[2]


@isolated()
def test_a_precision_reaches_compiled_code_and_never_breaks_a_compile():
    def in_block():
        with scoped(matmul_precision="medium"):
            gates[0]()
            return product()[1], compiled(MATRIX).sum().item()

    alone, gates = products_alone(), (Gate(), Gate())
    compiled = torch.compile(lambda x: x @ x, backend=Backend(gates[1]), fullgraph=True)
    held = gates[0].hold(in_block)
    compiling = gates[1].hold(lambda: compiled(MATRIX).sum().item())
    gates[0].open()
    assert waits_for_the_compile_lock(held)
    gates[1].open()
    assert (held.result(), compiling.result()) == ((alone[0][1],) * 2, alone[2][1])


@isolated()
def test_a_precision_that_was_inherited_stays_so():
    Worker(lambda: None).result()
    with torch.backends.flags("tf32"), scoped(matmul_precision="highest"):
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert (torch.backends.cuda.matmul.fp32_precision, product()[0]) == ("none", "highest")


@isolated()
def test_scoped_sets_only_the_flags_that_it_is_given():
    def read():
        return cudnn.enabled, cudnn.benchmark, cudnn.allow_tf32, mkldnn.enabled

    elsewhere, before = older_thread(), read()
    with scoped(cudnn={"benchmark": True, "allow_tf32": False}, mkldnn={"enabled": False}):
        assert (read(), elsewhere(read)) == ((True, True, False, False), before)
    for wrong, error in [({"cudnn": {"fast": True}}, TypeError), ({"matmul_precision": "low"}, ValueError)]:
        with pytest.raises(error, match=r"fast|low"), scoped(**wrong):
            pass
    with pytest.raises(RuntimeError, match="bool"), scoped(cudnn={"enabled": False, "benchmark": "yes"}):
        pass
    assert read() == before


@isolated()
def test_a_forked_child_is_outside_the_blocks_of_threads_that_it_lacks():
    def fork():
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(not torch._C._get_mkldnn_enabled())
        )
        child.start()
        child.join(TIMEOUT)
        return child.exitcode

    assert beside(without_onednn, fork) == 0


@isolated()
def test_a_swap_that_is_interrupted_is_finished():
    def interrupted(level, values):
        divided_flags._Level.write = write
        write(level, values)
        raise KeyboardInterrupt

    gate, write = Gate(), divided_flags._Level.write
    worker = gate.hold(inside(without_onednn, gate))
    divided_flags._Level.write = interrupted
    with pytest.raises(KeyboardInterrupt):
        torch.conv2d(IMAGES, WEIGHT)
    assert mkldnn.enabled and not torch._C._get_mkldnn_enabled()
    gate.open()
    worker.result()
    assert torch._C._get_mkldnn_enabled()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.norm, self.lstm = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.LSTM(3, 3)

    def forward(self, x):
        x = nn.functional.gelu(self.lstm(self.norm(self.convolve(x)))[0])
        return x @ x.mT


@as_on_stock
def test_intercepted_operators_give_and_record_what_they_did():
    def results():
        x = torch.linspace(0, 1, 12).view(2, 2, 3).requires_grad_()
        values = [model(x), *torch.autograd.grad(model(x).sum(), x), inferring(lambda: model(x))]
        values += [torch.vmap(torch.mm)(x, x.mT), torch.addmm(x[0, 0, 0], x[0], x[1].T, beta=2, alpha=0.5)]
        values.append(torch.mm(x[0].detach().to_sparse(), x[1].T))
        graph = torch.export.export(model, (x,)).run_decompositions().graph
        return [each.tolist() for each in values], [node.target for node in graph.nodes]

    model = Layers().eval()
    before = results()
    beside(without_onednn, lambda: None)
    assert results() == before


@pytest.mark.gpu
@isolated(fresh=True)
def test_tf32_stays_in_its_block():
    def results():
        return (matrix @ matrix).sum().item(), torch.conv2d(images, weight).sum().item()

    def in_block():
        with scoped(matmul_precision="high", cudnn={"allow_tf32": False}):
            gate()
            return results()

    matrix, gate = MATRIX.cuda(), Gate()
    images, weight = torch.randn(8, 64, 32, 32, device="cuda"), torch.randn(64, 64, 3, 3, device="cuda")
    alone = results(), in_block()
    assert alone[0][0] != alone[1][0] and alone[0][1] != alone[1][1]
    assert race(in_block, gate, results) == alone[::-1]


@isolated()
def test_a_flag_that_is_restored_by_hand_beside_an_assignment_in_a_block_does_not_stick():
    def by_hand(read, write, value, between):
        before = read()
        write(value)
        between()
        write(before)
        return read()

    flags = [
        (
            lambda: cudnn.flags(benchmark=False),
            lambda: cudnn.benchmark,
            lambda on: setattr(cudnn, "benchmark", on),
            True,
        ),
        (
            lambda: scoped(matmul_precision="highest"),
            torch.get_float32_matmul_precision,
            torch.set_float32_matmul_precision,
            "high",
        ),
    ]
    for block, read, write, value in flags:
        gate, before = Gate(), read()

        def in_block(block=block, read=read, write=write, value=value, before=before):
            with block():
                assert by_hand(read, write, value, int) == before
                write(value)
                assert read() == value

        race(functools.partial(by_hand, read, write, value, gate), gate, in_block)
        assert read() == before, "it stuck"
