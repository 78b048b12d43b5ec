"""FP8 products. A CPU computes them too, slowly, with the same rounding."""

import pytest
import torch

from dflash_train.drafter import fp8, objective
from dflash_train.errors import UserError
from tests.trainer.runs import finished, losses, on_call, tiny, train

FP8 = ["--set", "runtime.fp8=true"]


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e6])
def test_a_product_and_its_gradients_are_near_the_exact_ones_at_any_scale(size):
    generator = torch.Generator().manual_seed(0)
    states, weight, gradient = (
        (size * torch.randn(shape, generator=generator)).double().requires_grad_()
        for shape in ((32, 48), (16, 48), (32, 16))
    )
    ours, exact = (
        [product, *torch.autograd.grad(product, (states, weight), gradient.to(product.dtype))]
        for product in (fp8.linear(states.float(), weight.float()), states @ weight.T)
    )
    for found, expected in zip(ours, exact, strict=True):
        assert 0.01 < (found.double() - expected).norm() / expected.norm() < 0.08


def test_the_head_gives_nearly_the_exact_loss_and_gradient_for_long_rows_and_light_slots():
    generator = torch.Generator().manual_seed(0)
    states, head, common = (torch.randn(rows, 64, generator=generator) for rows in (33, 512, 1))
    head = head / 4 + 10 * common
    labels, weights = torch.arange(33), torch.logspace(0, -9, 33)
    (losses, _, gradients), (exact_losses, _, exact) = (
        objective.score_states(states, scoring, labels, weights, chunk=20, with_gradient=True)
        for scoring in (fp8.Head.of(head), head)
    )
    assert 0 < (losses - exact_losses).abs().max() < 0.3
    assert ((gradients - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.15


def test_the_head_is_rounded_once_for_the_threads_of_a_device(monkeypatch, tmp_path):
    heads = []
    on_call(monkeypatch, fp8.Head, "of", None, heads.append)
    assert train(tmp_path, *FP8, "--drafter-devices", "cpu:0,cpu:0,cpu:1", steps=1) == 0
    assert len(heads) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32])
def test_a_gpu_rounds_as_a_cpu_does(source, dtype):
    matrix = torch.randn(304, 144, generator=torch.Generator().manual_seed(0)).to(source).T
    (values, transposed, scale), (expected, _, its_scale) = (
        [part.cpu().float() for part in fp8.rounded(matrix.to(device), dtype)] for device in ("cuda", "cpu")
    )
    assert torch.equal(values.T, transposed)
    assert float(scale) == pytest.approx(float(its_scale))
    assert (values != expected).float().mean() < 0.01  # A tie may go either way.
    matrix[77, 200] = torch.nan
    assert fp8.rounded(matrix.cuda(), dtype)[2].isnan()


def test_zeros_stay_zeros():
    assert not fp8.linear(torch.zeros(16, 16), torch.ones(16, 16)).any()


def test_the_operands_are_laid_out_as_cublas_needs():
    """torch holds meta tensors to CUDA's rules."""
    states, weight = (torch.empty(rows, 48, device="meta", requires_grad=True) for rows in (32, 64))
    fp8.linear(states, weight).sum().backward()
    assert (states.grad.shape, weight.grad.shape) == (states.shape, weight.shape)
    with pytest.raises(RuntimeError, match="divisible by 16"):
        fp8.linear(states[:30], weight).sum().backward()


def test_a_device_that_gets_them_wrong_is_refused(monkeypatch):
    monkeypatch.setattr(
        torch, "_scaled_mm", lambda a, b, *_, out_dtype, **__: a.to(out_dtype) @ b.to(out_dtype)
    )
    with pytest.raises(UserError, match="wrong results on cpu"):
        fp8.check_works(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_run_learns_as_an_exact_one_does(device, tmp_path):
    assert train(tmp_path / "exact", steps=8) == 0
    flags = [*FP8, "--drafter-devices", ",".join([device] * 3)]
    status, output = finished("-m", "dflash_train", *tiny(tmp_path / "fp8", *flags, steps=8))
    assert status == 0, output
    exact = losses(tmp_path / "exact")
    assert losses(tmp_path / "fp8") == pytest.approx(exact, abs=0.02)
    assert losses(tmp_path / "fp8") != pytest.approx(exact, abs=1e-4)
