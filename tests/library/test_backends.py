"""Settings that live in C++: attention backends, cuDNN and oneDNN, anomaly mode."""

import contextlib
import sys

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from torch_threadsafe import ThreadSafetyWarning
from torch_threadsafe._check import eager_races
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Net

from .support import as_on_stock, beside, cured_by, inside, isolated, overlap, together

MATH, FLASH = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION
Q = torch.randn(1, 2, 16, 8, generator=torch.Generator().manual_seed(0))


def attend(*backends):
    with sdpa_kernel(list(backends)) if backends else contextlib.nullcontext():
        return scaled_dot_product_attention(Q, Q, Q)


@cured_by("sdpa_kernel.backends", "No (available|viable)")
def test_each_thread_gets_its_own_attention_kernel():
    def repeat(index):
        backends = [(), (MATH,), (FLASH,)][index]
        for mode in [contextlib.nullcontext, torch.inference_mode] * 100:
            with mode():
                assert torch.equal(attend(*backends), math if index == 1 else flash)

    def compiled():
        with sdpa_kernel(MATH):
            return torch.compile(lambda q: scaled_dot_product_attention(q, q, q), backend="aot_eager")(Q)

    math, flash = attend(MATH), attend(FLASH)
    assert not torch.equal(math, flash)  # so a result tells which kernel ran
    eager_races.attention_beside_sdpa_kernel()
    assert torch.equal(beside(lambda: sdpa_kernel(MATH), attend), flash)
    assert torch.equal(beside(lambda: sdpa_kernel(FLASH), compiled), math)
    assert beside(lambda: sdpa_kernel(MATH), torch.backends.cuda.flash_sdp_enabled)
    sys.setswitchinterval(1e-5)
    together(repeat, 3)
    beside(lambda: sdpa_kernel(FLASH), lambda: torch.backends.cuda.enable_flash_sdp(False))
    assert torch.equal(attend(), math), "a plain call was undone by another thread's block"


def with_math(q):
    with sdpa_kernel(MATH):
        return scaled_dot_product_attention(q, q, q)


def attention_beside_a_compiled_choice(backend, where):
    """`where` is the stage at which the graph is held inside its block: "trace", "backend" or "run"."""

    def wait(x):
        if stage[-1] == where:
            gate()
        return x.clone()

    def compile_graph(graph, inputs):
        stage.append("backend")
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
        stage.append("run")
        return compiled

    def model(q):
        with sdpa_kernel(MATH):
            return scaled_dot_product_attention(pause(q), q, q)

    pause = torch.library.custom_op(f"tests::{where}", wait, mutates_args=(), schema="(Tensor x) -> Tensor")
    pause.register_fake(wait)
    math, flash, gate, stage = attend(MATH), attend(FLASH), Gate(), ["trace"]
    own, others = race(lambda: torch.compile(model, backend=compile_graph, fullgraph=True)(Q), gate, attend)
    assert torch.equal(others, flash), "it got the graph's kernel"
    assert torch.equal(own, math) and torch.equal(attend(), flash)


@cured_by("sdpa_kernel.while_traced", "the graph's kernel")
def test_a_choice_that_dynamo_traces_is_its_own():
    attention_beside_a_compiled_choice("eager", "trace")


@cured_by("sdpa_kernel.in_graphs", "the graph's kernel")
def test_a_choice_that_a_backend_traces_is_its_own():
    attention_beside_a_compiled_choice("aot_eager", "backend")


@cured_by("sdpa_kernel.in_graphs", "the graph's kernel")
def test_a_choice_in_a_running_graph_is_its_own():
    attention_beside_a_compiled_choice("eager", "run")


@as_on_stock
def test_a_graph_leaves_the_choice_that_it_was_traced_under():
    def broken(q):
        with sdpa_kernel(MATH):
            torch._dynamo.graph_break()
            return scaled_dot_product_attention(q, q, q)

    math, enabled = Worker(lambda: attend(MATH)).result(), torch.backends.cuda.flash_sdp_enabled
    compiled = torch.compile(with_math, backend="eager", fullgraph=True)
    assert torch.equal(torch.compile(broken, backend="eager")(Q), math) and enabled()
    with sdpa_kernel(MATH):
        assert torch.equal(compiled(Q), math)
    assert enabled()
    assert torch.equal(compiled(Q), math) and not enabled()


def survives_an_overlap(block, read):
    """The first block to end leaves the setting to the second, which restores the original."""

    def second():
        with block():
            wanted = read()
            gates[1]()
            return wanted, read()

    before, gates = read(), (Gate(), Gate())
    _, (wanted, later) = race(inside(block, gates[0]), gates[0], second, gates[1])
    assert before != wanted == later, "lost in the block"
    assert read() == before


@cured_by("backend_flags.flags", "stayed disabled")
def test_overlapping_backend_flags():
    eager_races.overlapping_backend_flags()
    backends = torch.backends
    survives_an_overlap(backends.cudnn.flags, lambda: backends.cudnn.enabled)
    survives_an_overlap(backends.mkldnn.flags, lambda: backends.mkldnn.enabled)
    survives_an_overlap(backends.nnpack.flags, torch._C._get_nnpack_enabled)
    survives_an_overlap(lambda: backends.flags("tf32"), lambda: backends.fp32_precision)
    overlap(backends.cudnn.flags, lambda: backends.cudnn.flags(benchmark=True))
    assert (backends.cudnn.enabled, backends.cudnn.benchmark) == (True, False)
    with pytest.warns(ThreadSafetyWarning, match="different settings"):
        overlap(backends.opt_einsum.flags, lambda: backends.opt_einsum.flags(enabled=False))


@cured_by("backend_flags.fuser", "lost in the block")
def test_overlapping_fusers():
    torch._C._jit_set_texpr_fuser_enabled(True)
    survives_an_overlap(lambda: torch.jit.fuser("none"), torch._C._jit_texpr_fuser_enabled)


@cured_by("backend_flags.sparse_checks", "lost in the block")
def test_overlapping_sparse_checks():
    checks = torch.sparse.check_sparse_tensor_invariants
    survives_an_overlap(checks, checks.is_enabled)


@cured_by("backend_flags.anomaly_mode", "lost in the block")
def test_overlapping_anomaly_blocks():
    survives_an_overlap(torch.autograd.detect_anomaly, torch.is_anomaly_enabled)
    survives_an_overlap(lambda: torch.autograd.set_detect_anomaly(True), torch.is_anomaly_enabled)
    kept = beside(torch.autograd.detect_anomaly, torch.autograd.detect_anomaly)
    with kept:
        assert torch.is_anomaly_enabled()
    assert not torch.is_anomaly_enabled()


@as_on_stock
def test_anomaly_mode_in_one_thread():
    def mode():
        return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()

    with pytest.warns(UserWarning, match="Anomaly") as caught, torch.autograd.detect_anomaly(False):
        torch.autograd.set_detect_anomaly(False, False)
        with torch.autograd.set_detect_anomaly(True):
            assert mode() == (True, True)
        assert mode() == (False, False)
    assert mode() == (False, True) and caught[0].filename == __file__


@cured_by("export_backends", "another kernel")
def test_other_threads_keep_their_kernels_during_an_export():
    def kernel():
        images, weight = torch.ones(16, 8, 32, 32), torch.ones(8, 8, 3, 3)
        backend = torch._C._select_conv_backend(images, weight, None, [1], [0], [1], False, [0], 1)
        return backend, torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled

    gate, alone = Gate(), kernel()
    assert race(lambda: torch.export.export(Net(gate), (Q[0, 0, 0, :3],)), gate, kernel)[1] == alone, (
        "got another kernel"
    )


class AsksForBackends(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolve, self.norm, self.lstm = nn.Conv3d(2, 2, 1), nn.BatchNorm3d(2), nn.LSTM(2, 2)

    def forward(self, x):
        x = self.norm(self.convolve(x))
        if not torch.compiler.is_dynamo_compiling():
            x = self.lstm(x[0, :, :1, 0, 0].T)[0]
        return x + torch.backends.mkldnn.enabled


@isolated()
def test_export_records_the_same_graph_beside_other_threads():
    def graphs():
        programs = [torch.export.export(model, (x,), strict=strict) for strict in (False, True)]
        return [
            (node.format_node(), isinstance(value := node.meta.get("val"), torch.Tensor) and value.stride())
            for program in (*programs, programs[0].run_decompositions({}))
            for node in program.graph.nodes
        ]

    model, x = AsksForBackends().eval(), torch.ones(16, 2, 4, 4, 4).to(memory_format=torch.channels_last_3d)
    assert graphs() == Worker(graphs).result()


@pytest.mark.gpu
@isolated(fresh=True)
def test_each_thread_gets_its_own_cuda_attention_kernel():
    def node(*backends):
        with sdpa_kernel(list(backends)) if backends else contextlib.nullcontext():
            return scaled_dot_product_attention(q, q, q).grad_fn.name()

    q = torch.randn(1, 2, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    choices = [(), (MATH,), (FLASH,), (SDPBackend.EFFICIENT_ATTENTION,)]
    alone = [{node(*backends)} for backends in choices]
    assert together(lambda index: {node(*choices[index]) for _ in range(200)}, 4) == alone
