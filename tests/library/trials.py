"""Seeded work that the tests of random streams run, on the CPU and on the GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint

from torch_threadsafe._check.harness import TIMEOUT


def trial(seed, device, in_step=lambda: None):
    """The weights of a model that is built from `seed` and trained with dropout under both checkpoints."""
    torch.manual_seed(seed)
    in_step()
    layers = torch.nn.Linear(8, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 8), torch.nn.Dropout(0.1)
    model = torch.nn.Sequential(*layers).to(device)
    for step in range(6):
        x = torch.randn(12, 8, device=device)[torch.randperm(12)].requires_grad_()
        loss = checkpoint(model, x, use_reentrant=step % 2 == 1).square().mean()
        in_step()
        loss.backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
    return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])


def assert_eight_trials_end_as_they_do_alone(device):
    """The pool goes first, so on a GPU the trials seed before CUDA has started."""
    barrier = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        pooled = list(pool.map(lambda seed: trial(seed, device, lambda: barrier.wait(TIMEOUT)), range(8)))
    for seed, weights in enumerate(pooled):
        assert torch.equal(weights, trial(seed, device)), "a trial ended with other weights than alone"
