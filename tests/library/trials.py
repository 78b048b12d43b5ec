"""Seeded work that the tests of random streams run, on the CPU and on the GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.checkpoint import checkpoint

from torch_threadsafe._check.harness import TIMEOUT, Worker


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


def assert_rnn_trials_end_as_they_do_alone(step):
    """`step` calls an RNN with dropout on CUDA. The main thread's trial is under way as the others begin."""

    def run(seed, between=lambda: None):
        torch.cuda.manual_seed(seed)
        return [(step(), between())[0] for _ in range(4)]

    alone, barrier = [run(seed) for seed in range(4)], threading.Barrier(4)
    torch.cuda.manual_seed(3)
    main = [step()]
    workers = [Worker(lambda seed=seed: run(seed, lambda: barrier.wait(TIMEOUT))) for seed in range(3)]
    main += [(barrier.wait(TIMEOUT), step())[1] for _ in range(3)]
    barrier.wait(TIMEOUT)
    assert [*(worker.result() for worker in workers), main] == alone, "a trial got other dropout than alone"


def rnn_in_turn(step):
    """What `step` gives round each way of setting the generator, before and after there is a thread."""

    def steps():
        results, state = [step(), step()], torch.cuda.get_rng_state()
        results.append(step())
        torch.cuda.set_rng_state(state)
        results.append(step())
        with torch.random.fork_rng(devices=[0]):
            results.append(step())
        results.append(step())
        torch.cuda.manual_seed(len(results))
        return [*results, step(), step()]

    torch.cuda.manual_seed(0)
    return [steps(), Worker(steps).result(), steps()]
