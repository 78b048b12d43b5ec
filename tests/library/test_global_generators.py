"""NumPy's and Python's global generators, which `seed_everything` seeds along with torch's."""

import copy
import multiprocessing
import pickle
import random
import sys

import numpy as np
import torch

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race

from .support import TORCH, as_on_stock, cured_by, isolated, together

# As libraries hold them, from before any thread has seeded.
HELD_NUMPY, HELD_RANDN, HELD_SHUFFLE = np.random.mtrand._rand, np.random.randn, random.shuffle


def from_python():
    HELD_SHUFFLE(items := list(range(9)))
    return random.random(), random.gauss(0, 1), random.getrandbits(40), items, random.getstate()


def from_numpy():
    return np.random.rand(), HELD_RANDN(), HELD_NUMPY.permutation(9).tolist(), np.random.get_state()[2:]


def trials_repeat(seed, draw):
    def trial(number, pause=int):
        seed(number)
        return [(draw(), pause())[0] for _ in range(50)]

    alone, gates = [trial(number) for number in range(4)], (Gate(), Gate())
    raced = race(lambda: trial(0, gates[0]), gates[0], lambda: trial(1, gates[1]), gates[1])
    assert list(raced) == alone[:2], "it drew other numbers"
    sys.setswitchinterval(1e-5)
    assert together(trial, 4) == alone


@cured_by("random_streams.python_streams", "other numbers")
def test_trials_that_seed_pythons_generator():
    trials_repeat(random.seed, from_python)


@cured_by("random_streams.numpy_streams", "other numbers")
def test_trials_that_seed_numpys_generator():
    trials_repeat(lambda number: np.random.seed(number), from_numpy)


def seed_on_a_thread(seed=1):
    Worker(lambda: (random.seed(seed), np.random.seed(seed))).result()


@as_on_stock
def test_numpys_generator_can_still_be_copied_shared_and_replaced():
    np.random.seed(0)
    own = np.random.Generator(np.random.get_bit_generator())
    seed_on_a_thread()
    reference = np.random.RandomState(1)
    copies = copy.deepcopy(HELD_NUMPY), pickle.loads(pickle.dumps(HELD_NUMPY))
    assert {each.rand() for each in (*copies, np.random)} == {reference.rand()}
    assert own.random() == reference.rand()
    np.random.set_bit_generator(np.random.PCG64(2))
    assert np.random.rand() == np.random.RandomState(np.random.PCG64(2)).rand()
    seed_on_a_thread(3)
    assert np.random.rand() == np.random.RandomState(np.random.PCG64(3)).rand()


@isolated()
def test_uninstall_leaves_the_callers_streams():
    seed_on_a_thread()
    np.random.randn()
    torch_threadsafe.uninstall()
    assert np.random.randn() == np.random.RandomState(1).randn(2)[1]
    assert random.random() == random.Random(1).random()
    assert type(np.random.get_bit_generator()) is np.random.MT19937 and "random" not in vars(random._inst)


@isolated()
def test_a_forked_child_has_the_forking_threads_numpy_stream_and_new_python_numbers():
    def fork():
        random.seed(1), np.random.seed(1), gate()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply_async(one_of_each).get(TIMEOUT)

    gate = Gate()
    (python, numpy), _ = race(fork, gate, lambda: seed_on_a_thread(2))
    assert numpy == np.random.RandomState(1).rand()
    assert python not in (random.Random(1).random(), random.Random(2).random())


def one_of_each():
    return random.random(), np.random.rand()


@cured_by("random_streams.python_streams_in_graphs", "Unsupported", where=TORCH >= (2, 14))
def test_compiled_code_still_draws_from_them():
    def compiled(function, whole=TORCH >= (2, 14)):  # Earlier ones break the graph at `random.random`.
        return torch.compile(function, backend="eager", fullgraph=whole)

    x, reference = torch.zeros((), dtype=torch.float64), random.Random(1)
    compiled(lambda x: x + random.random())(x)
    seed_on_a_thread()
    draw = compiled(lambda x: x + random.random() + random.uniform(0, 1))
    for _ in range(2):
        torch.testing.assert_close(draw(x), x + reference.random() + reference.random())
    both = compiled(lambda x: x + torch.from_numpy(np.random.rand(1)) + random.uniform(0, 1), whole=True)
    assert 0 <= both(x) < 2
