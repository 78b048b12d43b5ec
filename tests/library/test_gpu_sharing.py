"""Replicas and offloaded models on a real GPU."""

import pytest
import torch

import torch_threadsafe

from .support import needs, together
from .test_gpu import count_replays, mlp, on_gpu

pytestmark = pytest.mark.gpu


def serve(call, batches, expected):
    def requests(n):
        for _ in range(20):
            torch.testing.assert_close(call(batches[n]), expected[n])

    together(torch.no_grad()(requests), len(batches))


@on_gpu
def test_replicas_hold_the_weights_once_and_replay_graphs():
    def call(x):
        with pool.borrow() as own:
            return own(x).clone()

    model, replays = mlp().requires_grad_(False), count_replays()
    batches = torch.randn(4, 8, 256, device="cuda").unbind()
    expected, before = [model(x) for x in batches], torch.cuda.memory_allocated()
    pool = torch_threadsafe.Replicas(torch.compile(model, mode="reduce-overhead"), size=4)
    assert torch.cuda.memory_allocated() == before
    serve(call, batches, expected)
    assert len(replays) >= 4 * 15
    assert torch_threadsafe.stats()["compiles"] == 1


@needs("accelerate")
@on_gpu
def test_a_model_that_is_brought_to_the_gpu_layer_by_layer():
    from accelerate import cpu_offload

    model, batches = mlp().requires_grad_(False), torch.randn(4, 8, 256, device="cuda").unbind()
    expected = [model(x) for x in batches]
    serve(cpu_offload(model.cpu(), torch.device("cuda:0")), batches, expected)
    assert all(weight.is_meta for weight in model.parameters())
