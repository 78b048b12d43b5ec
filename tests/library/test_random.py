"""Random streams: seeding, forks, checkpoints and compiles beside other threads' draws."""

import asyncio
import multiprocessing.pool
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_threadsafe
from torch_threadsafe._check import races
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.races import Backend
from torch_threadsafe._patches.groundwork import draws

from .support import as_on_stock, beside, cured_by, each_cured_by, isolated, on_autograd_thread, together
from .trials import assert_eight_trials_end_as_they_do_alone

X = torch.ones(64)
KINDS = [
    lambda: torch.rand(3),
    lambda: torch.randn(20, dtype=torch.float64),
    lambda: torch.randn(1),  # leaves half of a pair in the generator
    lambda: torch.randint(5, 1000, (3,)),
    lambda: torch.randperm(9),
    lambda: torch.randn_like(X),
    lambda: torch.normal(X, 2.0),
    lambda: torch.normal(0.0, X, out=torch.empty(64)),
    lambda: torch.bernoulli(X / 2),
    lambda: torch.multinomial(X, 3),
    lambda: torch.multinomial(X, 3, replacement=True),
    lambda: torch.poisson(X),
    lambda: torch.binomial(9 * X, X / 2),
    lambda: torch.empty(3).cauchy_().exponential_().geometric_(0.5).log_normal_(),
    lambda: torch.empty(3).random_(),
    lambda: torch.distributions.Dirichlet(X).sample(),
    lambda: F.dropout(X),
    lambda: torch.native_dropout(X, 0.5, True)[0],
    lambda: F.rrelu(-X, training=True),
    lambda: F.scaled_dot_product_attention(*[X.view(1, 1, 8, 8)] * 3, dropout_p=0.5),
    lambda: torch.nn.LSTM(64, 4, 2, dropout=0.5)(X[None])[0],
    lambda: torch.nn.init.trunc_normal_(torch.empty(4)),
    lambda: torch.tensor(list(torch.utils.data.RandomSampler(range(9)))),
    lambda: torch.tensor(torch.utils.data.random_split(range(9), [4, 5])[0].indices),
    lambda: torch.vmap(F.dropout, randomness="different")(X.view(8, 8)),
    lambda: torch.tensor(torch.initial_seed()),
    torch.get_rng_state,
]


def draw():
    return torch.rand(()).item()


def numbers(seed, count):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand((), generator=generator).item() for _ in range(count)]


def idle_thread():
    gate = Gate()
    gate.hold(gate)


def intercepting():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::uniform_", "BackendSelect")


@cured_by("random_streams.cpu", "other numbers")
def test_a_seeded_thread_draws_what_it_draws_alone():
    def seeded(seed, between):
        torch.manual_seed(seed)
        return [(between(), kind())[1] for kind in KINDS]

    alone, barrier = [seeded(seed, int) for seed in range(3)], threading.Barrier(3)
    for ours, theirs in zip(
        together(lambda s: seeded(s, lambda: barrier.wait(TIMEOUT)), 3), alone, strict=True
    ):
        assert all(map(torch.equal, ours, theirs)), "it drew other numbers"


@cured_by("random_streams.cpu", "other weights")
def test_eight_seeded_trials_in_a_pool():
    assert_eight_trials_end_as_they_do_alone("cpu")


@cured_by("random_streams.cpu", "other numbers")
def test_compiled_draws_come_from_the_callers_stream():
    compiled, gate = torch.compile(lambda x: F.dropout(x) + torch.rand(64)), Gate()

    def seeded(seed):
        torch.manual_seed(seed)
        gate()
        return compiled(X)

    alone = seeded(1), seeded(2)
    assert all(map(torch.equal, race(lambda: seeded(1), gate, lambda: seeded(2)), alone)), (
        "it drew other numbers"
    )


@cured_by("random_streams.cpu", "other numbers")
def test_a_thread_that_seeds_leaves_the_main_threads_stream_alone():
    torch.manual_seed(0)
    gate = Gate()
    worker = gate.hold(lambda: (torch.manual_seed(1), gate(), draw())[2])
    drawn = [draw()]
    gate.open()
    assert [worker.result()] == numbers(1, 1) and [*drawn, draw()] == numbers(0, 2), "it drew other numbers"


@cured_by("handover.threads", "other numbers")
def test_a_seeded_threads_helpers_draw_from_its_stream():
    gate = Gate()

    def seeded():
        torch.manual_seed(1)
        gate()
        with ThreadPoolExecutor(1) as pool:
            return [draw(), Worker(draw).result(), pool.submit(draw).result(), on_autograd_thread(draw)]

    other = Gate()
    drawn, _ = race(seeded, gate, lambda: (torch.manual_seed(2), other()), other)
    assert drawn == numbers(1, 4), "it drew other numbers"


@as_on_stock
def test_threads_and_tasks_that_take_turns_draw_what_they_do_on_stock():
    def seeded(seed):
        torch.manual_seed(seed)
        return draw()

    with ThreadPoolExecutor(2) as pool, multiprocessing.pool.ThreadPool(2) as older_pool:
        ways = [
            lambda job: job(),
            lambda job: Worker(job).result(),
            lambda job: Worker(lambda: Worker(job).result()).result(),
            lambda job: pool.submit(job).result(TIMEOUT),
            lambda job: older_pool.apply_async(job).get(TIMEOUT),
            lambda job: asyncio.run(asyncio.to_thread(job)),
        ]
        for seed, first in enumerate(ways):
            drawn = [first(lambda seed=seed: seeded(seed)), *(way(draw) for way in ways)]
            assert drawn == numbers(seed, 1 + len(ways))
            assert torch.initial_seed() == torch.default_generator.initial_seed() == seed
    with ThreadPoolExecutor(1, initializer=torch.manual_seed, initargs=[7]) as pool:
        drawn = [future.result(TIMEOUT) for future in [pool.submit(draw), pool.submit(draw)]]
    assert [*drawn, draw()] == numbers(7, 3)
    with ThreadPoolExecutor(1) as pool:
        futures = [pool.submit(seeded, 8), pool.submit(draw)]
    assert [*(future.result() for future in futures), draw()] == numbers(8, 3)


@isolated()
def test_a_job_that_is_carried_to_an_older_thread_brings_its_stream_and_hands_it_back():
    jobs, gate = [], Gate()
    older = gate.hold(lambda: (gate(), jobs[0]()))

    def submitter():
        torch.manual_seed(1)
        jobs.append(torch_threadsafe.carry_scope(lambda: (draw(), torch.manual_seed(2))[0]))
        gate.open()
        return older.result()[1], draw()

    assert Worker(submitter).result() == (*numbers(1, 1), *numbers(2, 1))


@cured_by("random_streams.fork_rng", "drawn twice")
def test_a_fork_rewinds_nobody_else():
    during = beside(lambda: torch.random.fork_rng(devices=[]), draw)
    assert during != draw(), "a number was drawn twice"


@as_on_stock
def test_a_fork_beside_an_idle_thread_covers_its_own_work_and_ends_anywhere():
    def forking():
        with torch.random.fork_rng(devices=[]):
            assert [draw()] == numbers(0, 1)
            torch.manual_seed(1)
            yield [draw(), Worker(draw).result()]

    idle_thread()
    torch.manual_seed(0)
    generator = forking()
    assert next(generator) == numbers(1, 2)
    Worker(generator.close).result()
    assert [draw()] == numbers(0, 1)


def gradient_is_the_mask(run_checkpointed):
    """Another thread draws from the same stream before, between and after the draws of both passes."""
    interlopers, asked, done = [], threading.Semaphore(0), threading.Semaphore(0)

    def interlope():
        while asked.acquire(timeout=TIMEOUT):
            interlopers.append(draw())
            done.release()

    def interrupt():
        asked.release()
        assert done.acquire(timeout=TIMEOUT)

    Worker(interlope)
    x = torch.ones(256, requires_grad=True)
    y = run_checkpointed(x, interrupt)
    y.sum().backward()
    interrupt()
    assert torch.equal(x.grad, y.detach()), "the gradient is of another mask"
    assert len(set(interlopers)) == len(interlopers) > 2, "a number was drawn twice"


@each_cured_by(["random_streams.checkpoint", "random_streams.reentrant_checkpoint"], "another mask")
def test_a_checkpoint_replays_its_own_draws(step):
    def nested(x, interrupt):
        def block(x):
            interrupt()
            x = F.dropout(x, 0.2)
            interrupt()
            return F.dropout(F.dropout(x, 0.2), 0.2)

        reentrant = "reentrant" in step
        return checkpoint(
            lambda x: block(checkpoint(block, x, use_reentrant=reentrant)), x, use_reentrant=reentrant
        )

    gradient_is_the_mask(nested)


@cured_by("random_streams.compiled_checkpoint", "another mask|drawn twice")
def test_a_compiled_checkpoint_replays_its_own_draws():
    from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state

    class Dropout(torch.autograd.Function):
        """What AOTAutograd makes of a checkpointed draw."""

        @staticmethod
        def forward(ctx, x, interrupt):
            ctx.draw = lambda x: (interrupt(), F.dropout(x))[1]
            state, y = run_and_save_rng_state(ctx.draw, x.detach())
            ctx.save_for_backward(state)
            return y

        @staticmethod
        def backward(ctx, gradient):
            return run_with_rng_state(*ctx.saved_tensors, ctx.draw, gradient), None

    gradient_is_the_mask(Dropout.apply)


@cured_by(
    "random_streams.dynamo random_streams.python_generator random_streams.python_restored_in_python",
    "drawn twice",
)
def test_random_numbers_beside_compile():
    races.random_numbers_beside_compile()


@cured_by("random_streams.backends", "drawn twice")
def test_random_numbers_beside_a_backend_that_preserves_the_state():
    assert beside(torch._dynamo.utils.preserve_rng_state, draw) != draw(), "a number was drawn twice"


@as_on_stock(needs="random_streams.python_in_backends", symptom="not hidden")
def test_a_backends_own_draws_stay_hidden_beside_another_thread():
    def both():
        return draw(), random.random(), random.randint(0, 10**9)

    idle_thread()
    random.seed(torch.manual_seed(0).initial_seed())
    state, want = random.getstate(), both()
    torch.manual_seed(0)
    torch.compile(lambda x: x + 1, backend=Backend())(X)
    random.setstate(state)  # must not be mistaken for Dynamo's own restore
    torch.compile(lambda x: x + 2, backend=Backend(lambda: (both(), torch.manual_seed(5), random.seed(5))))(X)
    assert both() == want, "the compiler's draws were not hidden"


@as_on_stock(needs="random_streams.python_examples", symptom="not hidden")
def test_traced_calls_of_pythons_random_draw_once_beside_another_thread():
    def add(x):
        return x + random.random() + random.uniform(1, 2)

    idle_thread()
    random.seed(0)
    want = [add(X), add(X), random.random()]
    random.seed(0)
    compiled = torch.compile(add, backend="eager")
    got = [compiled(X), compiled(X), random.random()]
    torch.testing.assert_close(got, want, msg="the compiler's draws were not hidden")


@as_on_stock
def test_compiled_code_may_seed_fork_and_save():
    def function(x):
        torch.manual_seed(3)
        state = torch.get_rng_state()
        with torch.random.fork_rng(devices=[]):
            x = x + torch.rand(64)
        x = F.dropout(x)
        torch.set_rng_state(state)
        return x + torch.rand(64)

    assert torch.equal(Worker(lambda: torch.compile(function, backend="eager")(X)).result(), function(X))


@isolated()
def test_draws_are_intercepted_only_while_that_is_of_use():
    def draw_for_a_while():
        return [draw() for _ in range(300)]

    torch.manual_seed(0)
    with torch.random.fork_rng(devices=[]):
        checkpoint(F.dropout, X.clone().requires_grad_(), use_reentrant=False).sum().backward()
    Worker(draw).result()
    assert not intercepting()

    gate = Gate()
    seeded = gate.hold(lambda: (torch.manual_seed(1), gate()))
    draw_for_a_while()
    assert intercepting()
    gate.open()
    seeded.result()

    stop = []
    busy = Worker(lambda: [time.sleep(0.01) for _ in iter(stop.__len__, 1)])
    draw_for_a_while()
    assert intercepting(), "a thread that is not known to wait might be calling the operator"
    stop.append(True)
    busy.result()
    idle_thread()
    torch.manual_seed(2)
    assert draw_for_a_while() == numbers(2, 300)
    assert not intercepting() and not draws.kernels.holders


@as_on_stock
def test_a_forked_process_goes_on_from_the_forking_threads_stream():
    def fork():
        torch.manual_seed(1)
        if (child := os.fork()) == 0:
            first = draw()
            torch.manual_seed(2)
            os._exit(int([first, draw()] != numbers(1, 1) + numbers(2, 1)))
        return os.waitpid(child, 0)[1]

    assert Worker(fork).result() == 0


@as_on_stock
def test_a_bad_seed_or_state_raises_and_changes_nothing():
    def fail():
        for call in (
            lambda: torch.manual_seed(2**70),
            lambda: torch.set_rng_state(torch.zeros(3, dtype=torch.uint8)),
        ):
            try:
                call()
            except (RuntimeError, ValueError):
                continue
            raise AssertionError("it did not raise")
        return draw()

    torch.manual_seed(0)
    assert [Worker(fail).result(), draw()] == numbers(0, 2)
