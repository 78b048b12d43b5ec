"""The Triton loss kernel: on a GPU, and without one in Triton's interpreter."""

import pytest
import torch

from dflash_train.drafter import fp8, objective
from tests.trainer.runs import finished

pytest.importorskip("triton")


def assert_matches_plain(device, dtype):
    from dflash_train.drafter import loss_kernel

    generator = torch.Generator().manual_seed(0)
    for vocabulary in (50, 20_001):  # Less than a block, and blocks with a remainder.
        hidden, head = (torch.randn(n, 16, generator=generator).to(device, dtype) for n in (5, vocabulary))
        hidden[1] = 0  # Every token ties.
        labels = torch.tensor([0, 7, vocabulary - 1, int((head @ hidden[3]).argmax()), 3], device=device)
        arguments = hidden, head, labels, torch.tensor([1, 0.5, 0.25, 1, 0], device=device)
        torch.testing.assert_close(loss_kernel.score_chunk(*arguments), objective.score_chunk(*arguments))
        logits = hidden @ head.T
        for count in (1, 5, 16, 40):
            _, candidates, _ = loss_kernel.score_chunk(*arguments, count)
            assert torch.equal(logits.gather(1, candidates), logits.topk(count).values)
            assert all(len(set(row)) == count for row in candidates.tolist())
        hidden[0] = torch.nan  # Such a step is skipped, but its candidates are looked up first.
        losses, candidates, _ = loss_kernel.score_chunk(*arguments, 5)
        assert losses[0].isnan() and 0 <= candidates.min() <= candidates.max() < vocabulary


def test_in_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    code = f"from {__name__} import *; assert_matches_plain('cpu', torch.float32)"
    status, output = finished("-c", code)
    assert status == 0, output


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu(dtype):
    assert_matches_plain("cuda", dtype)


@pytest.mark.gpu
def test_with_an_fp8_head():
    from dflash_train.drafter import loss_kernel

    generator = torch.Generator().manual_seed(0)
    hidden, head = (torch.randn(n, 32, generator=generator).cuda().bfloat16() for n in (5, 20_000))
    arguments = hidden, fp8.Head.of(head), torch.arange(5).cuda(), torch.full((5,), fp8.GAIN).cuda()
    for ours, plain in zip(
        loss_kernel.score_chunk(*arguments), objective.score_chunk(*arguments), strict=True
    ):
        assert ours.dtype == plain.dtype
        assert (ours.float() - plain.float()).norm() < 0.01 * plain.float().norm()
