"""The logic of cuDNN's dropout states, on a model of ATen's RNN.cpp. test_gpu_random.py has the real one."""

import functools
import sys
import threading
import time
from types import SimpleNamespace

import torch

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT, Worker
from torch_threadsafe._core import context
from torch_threadsafe._patches.groundwork import draws
from torch_threadsafe._patches.random import rnn_dropout
from torch_threadsafe._patches.state import operators

from .support import cured_by, isolated
from .trials import assert_rnn_trials_end_as_they_do_alone, rnn_in_turn


class Watched:
    """As a CUDA generator: it notes that it has been set, and shares its state with others that do not."""

    def __init__(self):
        self.state, self.was_set = torch.Generator(), False

    def __getattr__(self, name):
        self.was_set |= name in ("set_state", "manual_seed")
        return getattr(self.state, name)

    def graphsafe_get_state(self):
        return self.state


def model_of_an_rnn():
    """Makes torch's CUDA functions act on the CPU's generator. Returns a step."""
    default, mutex, own = Watched(), threading.Lock(), []
    default.state, torch.cuda.default_generators = torch.default_generator, [default]
    torch.cuda.is_initialized = torch.cuda.random.is_initialized = lambda: True
    torch.cuda._lazy_init = torch.cuda.random._lazy_init = torch.cuda.is_current_stream_capturing = bool
    torch.cuda.current_device = torch.cuda.random.current_device = int
    torch.cuda.random._lazy_call = torch.cuda._lazy_call = lambda call, **kind: call()
    torch.ops.aten._cudnn_init_dropout_state = init = lambda p, train, seed, **where: torch.tensor(
        seed % 9973
    )
    random_ = functools.partial(torch.Tensor.random_, generator=default.state)

    def kernel(name, run, *args):
        if not draws._library:
            return run(*args)
        draw, wrapper = functools.partial(draws.draw_on_cuda, 0, run), draws.Cuda.wrappers.get(name)
        return wrapper(draws.Cuda.generator(0), draw, *args) if wrapper else draw(*args)

    def lstm(keys):
        with mutex:
            if default.was_set or not own:
                own[:], default.was_set = [init(0.5, True, int(torch.tensor(0).random_()))], False
            return kernel("aten::_cudnn_rnn", lambda *args: int(args[-1].add_(1)), 0.5, True, False, [], *own)

    def step():
        on_cuda = SimpleNamespace(has=lambda key: True)
        mask = rnn_dropout._layer(lstm, on_cuda) if draws._library else lstm(on_cuda)
        return mask, int(torch.tensor(0).random_())

    torch.Tensor.random_ = lambda tensor: kernel("aten::random_", random_, tensor)
    draws.intercept = lambda: draws._library.append("`kernel` stands for them")
    torch.random.get_rng_state = torch.get_rng_state = torch.set_rng_state = lambda *state: None
    return step


@cured_by("random_streams.cuda", "other dropout", installed=False)
def test_seeded_threads_get_the_rnn_dropout_that_they_get_alone():
    step = model_of_an_rnn()
    torch_threadsafe.install()
    assert_rnn_trials_end_as_they_do_alone(step)


@isolated(installed=False)
def test_threads_that_take_turns_get_stock_torchs_rnn_dropout():
    step = model_of_an_rnn()
    stock = rnn_in_turn(step)
    torch_threadsafe.install()
    assert rnn_in_turn(step) == stock
    assert draws._library


@isolated()
def test_an_rnn_is_unchanged_beside_a_block_of_flags():
    model, x = torch.nn.LSTM(4, 4, num_layers=2, dropout=0.5), torch.ones(3, 2, 4)

    def run():
        torch.manual_seed(0)
        with torch.backends.mkldnn.flags(enabled=False):
            return model(x)[0]

    want = run()
    rnn_dropout._intercept()
    assert Worker(run).result().equal(want)


@isolated(fresh=True)
def test_an_intercepted_rnn_runs_without_the_gil():
    """Or it would wait for torch's mutex with the GIL, which the holder needs in order to draw."""

    def call(run, *args):
        go.set()
        deadline, results = time.monotonic() + TIMEOUT, []
        while not others and time.monotonic() < deadline and len(results) < 1000:
            results.append(run(*args))  # Freeing a tensor would give the GIL up too.
        assert others, "no other thread could run"
        return run(*args)

    go, others = threading.Event(), []
    Worker(lambda: (go.wait(TIMEOUT), others.append("ran")))
    model, x = torch.nn.GRU(64, 64), torch.ones(64, 2, 64)
    with context.lock:
        operators.intercept(torch.ops.aten.gru.input, call)
    sys.setswitchinterval(1000)  # so only an operator gives the GIL up
    with torch.no_grad():
        model(x)
