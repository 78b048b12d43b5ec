"""Random streams on a real GPU. test_random.py has the rules, which are the same for every device."""

import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race

from .support import Scenario, cured_by, isolated, together
from .trials import (
    assert_eight_trials_end_as_they_do_alone,
    assert_rnn_trials_end_as_they_do_alone,
    rnn_in_turn,
)

pytestmark = pytest.mark.gpu
on_gpu = isolated(fresh=True, seconds=240)


@cured_by("random_streams.cuda", "other weights", fresh=True)
def test_eight_seeded_trials_in_a_pool():
    assert_eight_trials_end_as_they_do_alone("cuda")


@cured_by("cuda_capture.replays", "AssertionError|RuntimeError", fresh=True)
def test_a_seeded_thread_draws_what_it_draws_alone_eagerly_compiled_and_replayed():
    x, barrier = torch.ones(4, 2, 64, 16, device="cuda"), threading.Barrier(3)

    def noisy(x):
        return F.dropout(x) + torch.rand_like(x)

    compiled, replayed = torch.compile(noisy), torch.compile(lambda x: noisy(x) + 1, mode="reduce-overhead")
    kinds = [
        lambda: noisy(x),
        lambda: torch.randperm(99, device="cuda"),
        lambda: torch.multinomial(x[0, 0], 3),
        lambda: F.scaled_dot_product_attention(x, x, x.cumsum(2), dropout_p=0.5),
        lambda: compiled(x),
        *[lambda: replayed(x)] * 4,
        torch.cuda.get_rng_state,
    ]

    def seeded(seed, between):
        for kind in kinds:  # compiles, and records this thread's graph
            kind()
        between()
        torch.manual_seed(seed)
        return [(between(), kind().cpu())[1] for kind in kinds]

    alone = [seeded(seed, int) for seed in range(3)]
    for ours, theirs in zip(
        together(lambda s: seeded(s, lambda: barrier.wait(TIMEOUT)), 3), alone, strict=True
    ):
        assert list(map(torch.equal, ours, theirs)) == [True] * len(kinds)


@on_gpu
def test_a_seed_given_before_cuda_starts_is_handed_back():
    torch.manual_seed(1)
    Worker(lambda: torch.manual_seed(2)).result()
    assert not torch.cuda.is_initialized()
    drawn = Worker(lambda: torch.rand(4, device="cuda")).result()
    assert torch.equal(drawn, torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(2)))


@on_gpu
def test_the_main_threads_queued_seed_is_not_given_to_the_thread_that_starts_cuda():
    def after(seed):
        return torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(seed))

    gate = Gate()
    worker = gate.hold(lambda: (torch.manual_seed(2), gate(), torch.rand(4, device="cuda"))[2])
    torch.manual_seed(1)
    gate.open()
    assert torch.equal(worker.result(), after(2)) and torch.equal(torch.rand(4, device="cuda"), after(1))


@on_gpu
def test_a_checkpoint_replays_its_own_draws_on_autograds_thread():
    for reentrant in (False, True):
        gate, x = Gate(), torch.ones(4096, device="cuda", requires_grad=True)

        def step(gate=gate, x=x, reentrant=reentrant):
            y = checkpoint(lambda x: F.dropout((F.dropout(x), gate())[0]), x, use_reentrant=reentrant)
            y.sum().backward()
            return y.detach()

        y, _ = race(step, gate, lambda: torch.rand(9, device="cuda"))
        assert torch.equal(x.grad, y)


def lstm():
    model = torch.nn.LSTM(16, 16, num_layers=3, dropout=0.3)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, generator=torch.Generator().manual_seed(0))
    model, x = model.cuda(), torch.ones(4, 2, 16, device="cuda")

    def step():
        output = model(x)[0]
        gradient = torch.autograd.grad(output.sum(), model.weight_ih_l0)[0]
        return float(output.detach().sum()), float(gradient.sum()), float(torch.rand((), device="cuda"))

    return step


@cured_by("random_streams.cuda", "other dropout", fresh=True)
def test_seeded_threads_get_the_rnn_dropout_that_they_get_alone():
    assert_rnn_trials_end_as_they_do_alone(lstm())


def save_rnn_steps(path):
    Path(path).write_text(repr(rnn_in_turn(lstm())))


def test_threads_that_take_turns_get_stock_torchs_rnn_dropout(tmp_path):
    for name in ("stock", "installed"):
        Scenario(save_rnn_steps, (str(tmp_path / name),), name == "installed", fresh=True).must_pass()
    assert (tmp_path / "installed").read_text() == (tmp_path / "stock").read_text()
