"""Random streams: seeding, forks, checkpoints and compiles beside other threads' draws."""

import asyncio
import gc
import multiprocessing.pool
import os
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_threadsafe
from torch_threadsafe._check import races
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.races import Backend
from torch_threadsafe._core.stream import MOST_JUMPS

from .support import as_on_stock, cured_by, isolated, older_thread, on_autograd_thread, together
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


@as_on_stock
def test_jobs_for_one_thread_go_on_from_each_other_whenever_they_are_sent():
    for seed, is_late in enumerate([False, True]):
        may_seed, has_seeded = threading.Event(), threading.Event()

        def seeded(seed=seed, may_seed=may_seed, has_seeded=has_seeded):
            assert may_seed.wait(TIMEOUT)
            torch.manual_seed(seed)
            has_seeded.set()
            return draw()

        with ThreadPoolExecutor(1) as pool:
            futures = [pool.submit(seeded)]
            if is_late:
                may_seed.set()
                assert has_seeded.wait(TIMEOUT)
            futures += [pool.submit(draw), pool.submit(draw)]
            may_seed.set()
        assert [*(future.result() for future in futures), draw()] == numbers(seed, 4)


@isolated()
def test_a_job_keeps_its_senders_stream_though_anothers_job_ahead_of_it_seeds():
    sent = threading.Event()

    def client():
        torch.manual_seed(5)
        future = pool.submit(draw)
        sent.set()
        return future.result(TIMEOUT)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (sent.wait(TIMEOUT), torch.manual_seed(8)))
        assert [Worker(client).result()] == numbers(5, 1)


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


def fork_that_draws_beside(fork):
    """The fork neither takes numbers from a thread that shares its stream, nor rewinds it."""

    def forking():
        with fork():
            inside = draw()
            gate()
        return inside

    gate = Gate()
    torch.manual_seed(0)
    inside, during = race(forking, gate, draw)
    assert [inside, during, draw()] == [*numbers(0, 1), *numbers(0, 2)], "the stream was disturbed"


@cured_by("random_streams.fork_rng", "disturbed")
def test_a_fork_draws_from_a_copy():
    fork_that_draws_beside(lambda: torch.random.fork_rng(devices=[]))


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


def checkpoint_replays_its_own_draws(reentrant):
    def nested(x, interrupt):
        def block(x):
            interrupt()
            x = F.dropout(x, 0.2)
            interrupt()
            return F.dropout(F.dropout(x, 0.2), 0.2)

        return checkpoint(
            lambda x: block(checkpoint(block, x, use_reentrant=reentrant)), x, use_reentrant=reentrant
        )

    gradient_is_the_mask(nested)


@cured_by("random_streams.cpu", "another mask|drawn twice")
def test_a_checkpoint_replays_its_own_draws():
    checkpoint_replays_its_own_draws(reentrant=False)
    checkpoint_replays_its_own_draws(reentrant=True)


@isolated()
def test_a_checkpoint_replays_the_draws_of_its_jobs_too():
    def with_a_job(x, interrupt):
        def block(x):
            masks = [
                F.dropout(torch.ones(256)),
                interrupt(),
                pool.submit(F.dropout, torch.ones(256)).result(),
            ]
            interrupt()
            return F.dropout(x * masks[0] * masks[2])

        return checkpoint(block, x, use_reentrant=False)

    with ThreadPoolExecutor(1) as pool:
        gradient_is_the_mask(with_a_job)


@cured_by("random_streams.compiled_checkpoint", "disturbed")
def test_a_compiled_checkpoint_repeats_a_draw_from_a_copy():
    from torch._prims.rng_prims import run_with_rng_state

    def repeat():
        state, first = torch.get_rng_state(), draw()
        return first, run_with_rng_state(state, lambda x: (gate(), draw())[1], X)

    gate = Gate()
    torch.manual_seed(0)
    (first, repeated), during = race(repeat, gate, draw)
    assert first == repeated and [first, during, draw()] == numbers(0, 3), "the stream was disturbed"


@isolated()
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


@cured_by("random_streams.dynamo", "disturbed")
def test_a_draw_during_a_compile_takes_no_number_from_another_thread():
    gate, inside = Gate(), []
    backend = Backend(lambda: (inside.append(draw()), gate()))
    torch.manual_seed(0)
    _, during = race(lambda: torch.compile(lambda x: x + 1, backend=backend)(X), gate, draw)
    assert [*inside, during, draw()] == [*numbers(0, 1), *numbers(0, 2)], "the stream was disturbed"


@cured_by("random_streams.backends", "disturbed")
def test_random_numbers_beside_a_backend_that_preserves_the_state():
    fork_that_draws_beside(torch._dynamo.utils.preserve_rng_state)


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
def test_draws_are_intercepted_only_once_there_can_be_a_second_stream():
    torch.manual_seed(0)
    with torch.random.fork_rng(devices=[]):
        checkpoint(F.dropout, X.clone().requires_grad_(), use_reentrant=False).sum().backward()
    assert [Worker(draw).result(), draw()] == numbers(0, 2)
    assert not intercepting()
    Worker(lambda: torch.manual_seed(1)).result()
    assert intercepting()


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


@cured_by("handover.queues", "other numbers")
def test_a_seed_reaches_a_server_thread_whether_or_not_that_has_seeded():
    def serve(prepare):
        prepare()
        answers.put(None)
        while jobs.get(timeout=TIMEOUT):
            answers.put(draw())

    for prepare in (int, lambda: (torch.manual_seed(0), draw())):
        jobs, answers = queue.Queue(), queue.Queue()
        Worker(lambda prepare=prepare: serve(prepare))
        answers.get(timeout=TIMEOUT)
        for seed in (7, 7, 8):
            torch.manual_seed(seed)
            jobs.put(True)
            assert [answers.get(timeout=TIMEOUT), draw()] == numbers(seed, 2), "it drew other numbers"


@cured_by("random_streams.cpu", "other numbers")
def test_a_seeded_loader_stays_apart_from_its_seeded_trainer():
    def load():
        torch.manual_seed(1)
        for _ in range(4):
            batches.put(draw())
            assert taken.acquire(timeout=TIMEOUT)

    batches, taken = queue.Queue(), threading.Semaphore(0)
    torch.manual_seed(2)
    Worker(load)
    steps = [(batches.get(timeout=TIMEOUT), draw(), taken.release())[:2] for _ in range(4)]
    assert steps == list(zip(numbers(1, 4), numbers(2, 4), strict=True)), "it drew other numbers"


@cured_by("random_streams.cpu", "other numbers")
def test_a_seeded_job_that_ends_unawaited_leaves_its_submitter_alone_and_its_own_threads_going():
    def launch():
        torch.manual_seed(1)
        samplers.append(gate.hold(lambda: (gate(), draw())[1]))
        launched.set()

    gate, launched, samplers = Gate(), threading.Event(), []
    torch.manual_seed(0)
    ThreadPoolExecutor(1).submit(launch)
    assert launched.wait(TIMEOUT)
    drawn = [draw()]
    gate.open()
    assert [*drawn, samplers[0].result(), draw()] == [*numbers(0, 1), *numbers(1, 1), numbers(0, 2)[1]], (
        "it drew other numbers"
    )


@isolated()
def test_the_result_of_an_older_job_that_forked_does_not_undo_a_seed():
    def job():
        gate()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(5)
        torch.set_rng_state(torch.get_rng_state())

    gate = Gate()
    older = gate.hold(job)
    torch.manual_seed(1)
    gate.open()
    older.result()
    assert [draw()] == numbers(1, 1)


@as_on_stock
def test_threads_that_leave_no_trace_go_on_sharing_their_stream():
    def leave_no_trace():
        state = torch.get_rng_state()
        torch.rand(100)
        torch.set_rng_state(state.clone())

    torch.manual_seed(0)
    threads = older_thread(), older_thread()
    for thread in threads:
        thread(leave_no_trace)
    assert [*(thread(draw) for thread in threads), draw()] == numbers(0, 3)


@cured_by("random_streams.cpu", "other numbers")
def test_tasks_that_share_a_stream_each_repeat_their_own_draws():
    def augment(index):
        state, images = torch.get_rng_state(), []
        for _ in range(3):
            barrier.wait(TIMEOUT)
            images.append(draw())
        barrier.wait(TIMEOUT)
        torch.set_rng_state(state.clone() if index % 2 else state)
        repeated.append([(barrier.wait(TIMEOUT), draw())[1] for _ in images] == images)
        return [*images, draw()]

    barrier, repeated = threading.Barrier(4), []
    torch.manual_seed(0)
    with ThreadPoolExecutor(4) as pool:
        drawn = [number for each in pool.map(augment, range(20)) for number in each]
    assert all(repeated), "it drew other numbers"
    assert sorted(drawn) == sorted(numbers(0, 80))


@isolated()
def test_threads_that_set_the_state_of_another_each_draw_from_it():
    def resume(_):
        torch.set_rng_state(state)
        return [(barrier.wait(TIMEOUT), draw())[1] for _ in range(3)]

    torch.manual_seed(0)
    state, barrier = torch.get_rng_state(), threading.Barrier(3)
    assert together(resume, 3) == [numbers(0, 3)] * 3


@cured_by("random_streams.cpu", "other numbers")
def test_seeding_the_default_generator_itself_counts_for_whoever_draws_next():
    other = older_thread()
    for seed in (5, 1):
        drawn = other(lambda: (torch.manual_seed(1), draw())[1])
        torch.default_generator.manual_seed(seed)
        assert [draw(), draw()] == numbers(seed, 2)
        assert [drawn, other(draw)] == numbers(1, 2), "it drew other numbers"


@cured_by("random_streams.fork_rng", "other numbers")
def test_dropping_a_generator_inside_a_fork_rewinds_only_the_thread_that_entered_it():
    def noise():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            yield

    torch.manual_seed(0)
    next(held := noise())
    drawn = older_thread()(lambda: (torch.manual_seed(1), draw(), held.close(), draw())[1::2])
    assert [*drawn, draw()] == [*numbers(1, 2), *numbers(0, 1)], "it drew other numbers"


@as_on_stock
def test_forks_of_one_thread_that_do_not_nest():
    first, second = torch.random.fork_rng(devices=[]), torch.random.fork_rng(devices=[])
    idle_thread()
    torch.manual_seed(0)
    first.__enter__(), draw(), second.__enter__(), draw()
    first.__exit__(None, None, None)
    drawn = [draw()]
    second.__exit__(None, None, None)
    assert [*drawn, draw()] == numbers(0, 2)


@isolated()
def test_a_state_that_is_kept_for_good_beside_a_drawing_thread_costs_bounded_memory():
    def objects_after(rounds):
        for _ in range(rounds):
            draw(), other(draw)
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    other, kept = older_thread(), torch.get_rng_state()
    assert objects_after(MOST_JUMPS + 100) + 10 > objects_after(1000) and kept is not None
