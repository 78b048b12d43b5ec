"""What a block covers: its own code and the work that it hands over, until it ends."""

import asyncio
import contextlib
import gc
import queue
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch

from torch_threadsafe import carry_scope
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race
from torch_threadsafe._check.races import Backend
from torch_threadsafe._core import context

from .support import (
    as_on_stock,
    cured_by,
    each_cured_by,
    isolated,
    older_thread,
    on_autograd_thread,
    together,
)

OUTSIDE = ("default", 8, False, {})
INSIDE = ("force_eager", 3, True, {"a": 1})


@contextlib.contextmanager
def blocks():
    """One of each kind: a stance, an option, a class and a generator that assign a module's global."""
    with (
        torch.compiler.set_stance("force_eager"),
        torch._dynamo.config.patch(recompile_limit=3),
        torch._dynamo.error_on_graph_break(True),
        torch.fx.traceback.annotate({"a": 1}),
    ):
        yield


def look(_=None):
    return (
        torch._dynamo.eval_frame._stance.stance,
        torch._dynamo.config.recompile_limit,
        torch._dynamo.utils._get_error_on_graph_break(),
        torch.fx.traceback.get_current_meta().get("custom", {}),
    )


def through_executor():
    pool = ThreadPoolExecutor(1)
    pool.submit(int).result(TIMEOUT)  # its thread is older than the block

    async def on_loop():
        return await asyncio.get_running_loop().run_in_executor(pool, look), await asyncio.to_thread(look)

    return lambda: [pool.submit(look).result(TIMEOUT), *pool.map(look, [0]), *asyncio.run(on_loop())]


def through_thread_pool():
    pool = ThreadPool(1)
    return lambda: [
        pool.apply(look),
        *pool.map(look, [0]),
        *pool.imap(look, [0]),
        *pool.imap_unordered(look, [0]),
    ]


def through_queue():
    jobs, answers = queue.PriorityQueue(), queue.Queue()
    Worker(lambda: [answers.put(look(job)) for job in iter(jobs.get, None)])
    return lambda: [(jobs.put(job), answers.get(timeout=TIMEOUT))[1] for job in (1, 1)]


def through_threads():
    def on_timer():
        results = queue.SimpleQueue()
        threading.Timer(0, lambda: results.put(look())).start()
        return results.get(timeout=TIMEOUT)

    return lambda: [Worker(look).result(), Worker(lambda: Worker(look).result()).result(), on_timer()]


HANDOVERS = {
    "handover.executors": through_executor,
    "handover.thread_pools": through_thread_pool,
    "handover.queues": through_queue,
    "handover.autograd": lambda: lambda: [on_autograd_thread(look)],
}


@each_cured_by(HANDOVERS, "did not reach")
def test_block_covers_the_work_that_it_hands_over(step):
    hand_out = HANDOVERS[step]()
    with blocks():
        assert all(seen == INSIDE for seen in hand_out()), "the blocks did not reach it"
    assert all(seen == OUTSIDE for seen in hand_out())


@cured_by("handover.threads", "did not reach")
def test_block_covers_the_threads_that_it_starts_until_it_ends():
    gate = Gate()
    with blocks():
        assert all(seen == INSIDE for seen in through_threads()()), "the blocks did not reach it"
        lasting = gate.hold(lambda: (gate(), look())[1])
    gate.open()
    assert lasting.result() == OUTSIDE
    assert "run" not in vars(lasting)


@cured_by("handover.executors", "its first caller's")
def test_pool_that_was_started_inside_a_block_serves_others_without_it():
    def first_caller():
        with blocks():
            assert pool.submit(look).result(TIMEOUT) == INSIDE
            gate()

    gate, pool = Gate(), ThreadPoolExecutor(1)
    _, seen = race(first_caller, gate, lambda: pool.submit(look).result(TIMEOUT))
    assert seen == OUTSIDE, "the pool kept its first caller's blocks"


@isolated()
def test_block_that_a_pools_initializer_enters_covers_its_tasks():
    with (
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor(1, initializer=stack.enter_context, initargs=[blocks()]) as pool,
    ):
        assert [pool.submit(look).result(TIMEOUT) for _ in range(2)] == [INSIDE] * 2


@isolated()
def test_generator_takes_its_block_from_job_to_job_and_leaves_it_on_no_worker():
    def stream():
        with blocks():
            yield look()
            yield look()
            yield Worker(look).result()
        yield look()

    response, pools = stream(), [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
    stranger = older_thread()
    for turn, expected in enumerate([INSIDE, INSIDE, INSIDE, OUTSIDE]):
        assert pools[turn % 2].submit(next, response).result(TIMEOUT) == expected == look()
        assert stranger(lambda: [pool.submit(look).result(TIMEOUT) for pool in pools]) == [OUTSIDE] * 2


@isolated()
def test_generator_that_is_dropped_ends_its_block_and_is_freed():
    def stream(tensor):
        with blocks():
            yield

    gc.disable()
    tensor = torch.ones(1)
    response, alive = stream(tensor), weakref.ref(tensor)
    next(response)
    del tensor, response
    assert (look(), alive(), context.open_blocks) == (OUTSIDE, None, {})


@isolated()
def test_blocks_end_in_any_order():
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    first.enter_context(blocks())
    second.enter_context(torch._dynamo.config.patch(recompile_limit=4))
    second.enter_context(torch.compiler.set_stance("eager_on_recompile"))
    Worker(first.close).result()
    assert look() == ("eager_on_recompile", 4, False, {})
    second.close()
    assert look() == OUTSIDE


@isolated()
def test_block_covers_the_other_tasks_of_its_thread():
    async def holder(entered, seen):
        with blocks():
            entered.set()
            await asyncio.wait_for(seen.wait(), TIMEOUT)
            return look()

    async def bystander(entered, seen):
        await asyncio.wait_for(entered.wait(), TIMEOUT)
        seen.set()
        return look()

    async def main():
        events = asyncio.Event(), asyncio.Event()
        return await asyncio.gather(holder(*events), bystander(*events))

    assert asyncio.run(main()) == [INSIDE, INSIDE]
    assert look() == OUTSIDE


@isolated()
def test_simple_queue_to_an_older_thread_needs_carry_scope():
    jobs = queue.SimpleQueue()
    older = Worker(lambda: [jobs.get(timeout=TIMEOUT)() for _ in range(3)])
    with blocks():
        for job in (look, late := carry_scope(look), look):
            jobs.put(job)
        assert older.result() == [OUTSIDE, INSIDE, OUTSIDE]
    assert late() == OUTSIDE
    with pytest.raises(TypeError, match="takes a function, not int"):
        carry_scope(3)


@isolated()
def test_switch_that_a_worker_sets_by_hand_does_not_change_the_block_that_covers_it():
    gate = Gate()
    with torch._dynamo.error_on_graph_break(True):
        call = torch._dynamo.optimize(Backend(running=gate), error_on_graph_break=False)(lambda x: x + 1)
        assert race(lambda: call(torch.ones(1)), gate, look)[1][2] is True
    assert not context.open_blocks


@as_on_stock
def test_first_block_of_a_thread_inside_a_backward_pass():
    """torch 2.11 takes no reference to what a thread stashes for autograd, but drops one."""
    fused = torch.compile(lambda grad, x: grad * x.cos(), backend="eager", dynamic=False)

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return fused(grad, *ctx.saved_tensors)

    def train():
        x = torch.ones(3, requires_grad=True)
        return [torch.autograd.grad(Sine.apply(x).sum(), x)[0] for _ in range(5)]

    with torch._subclasses.FakeTensorMode():  # on this thread first, which stock torch 2.11 needs
        pass
    assert all(torch.equal(grad, torch.ones(3).cos()) for grad in Worker(train).result())


@isolated()
def test_autograd_finds_its_caller_among_more_threads_than_one_digit_can_number():
    barrier, turn = threading.Barrier(300), threading.Lock()

    def backward(index):
        with torch._dynamo.config.patch(recompile_limit=index):
            torch.ones((), requires_grad=True).backward()
            barrier.wait(TIMEOUT)
            with turn:
                seen = on_autograd_thread(look)[1]
            barrier.wait(TIMEOUT)
            return seen

    assert together(backward, 300) == list(range(300))


@as_on_stock
def test_failed_task_is_freed_without_the_garbage_collector():
    def fail():
        tensor = torch.ones(1)
        raise ValueError(weakref.ref(tensor))

    gc.disable()
    with ThreadPoolExecutor(1) as pool:
        alive = pool.submit(fail).exception(TIMEOUT).args[0]
    assert alive() is None


@isolated()
def test_queues_next_item_drops_the_blocks_of_the_one_before_but_another_queues_does_not():
    def serve():
        for _ in range(2):
            jobs.get(timeout=TIMEOUT)
            resources.get(timeout=TIMEOUT)
            answers.put(look())

    jobs, resources, answers = queue.Queue(), queue.Queue(), queue.SimpleQueue()
    resources.put(1), resources.put(2)
    Worker(serve)
    stranger = older_thread()
    with blocks():
        jobs.put("inside")
        stranger(lambda: jobs.put("outside"))
        assert [answers.get(timeout=TIMEOUT) for _ in range(2)] == [INSIDE, OUTSIDE]


@isolated()
def test_own_block_stays_in_force_beside_an_item_from_a_later_one():
    def consume():
        with torch._dynamo.config.patch(recompile_limit=5):
            gate()
            items.get(timeout=TIMEOUT)
            return look()[1]

    gate, items = Gate(), queue.Queue()
    consumer = gate.hold(consume)
    with blocks():
        items.put(1)
        gate.open()
        assert consumer.result() == 5


@as_on_stock
def test_queue_keeps_nothing_of_items_that_are_taken_or_removed_by_hand():
    items = queue.LifoQueue()

    def objects_after(count):
        for number in range(count):
            items.put([number]), items.put([number])
            assert items.get(timeout=TIMEOUT) == [number]
            kept.append(items.queue.pop())
        kept.clear()
        gc.collect()
        return sys.getallocatedblocks()

    kept = []
    before = objects_after(100)
    assert objects_after(5000) - before < 500


@pytest.mark.parametrize("patched", ["before", "after"])
def test_under_gevent_a_block_covers_every_greenlet_and_ends(patched):
    pytest.importorskip("gevent")
    install, patch = "import torch_threadsafe; torch_threadsafe.install()", "gevent.monkey.patch_all()"
    first, second = (patch, install) if patched == "before" else (install, patch)
    program = f"""
import gevent.monkey; {first}; {second}
import concurrent.futures, torch.nn.attention
look = lambda: torch.backends.cuda.flash_sdp_enabled()
with concurrent.futures.ThreadPoolExecutor(2) as pool:
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        seen = [gevent.spawn(look).get(timeout=60), pool.submit(look).result(60), look()]
    assert seen + [pool.submit(look).result(60), look()] == [False] * 3 + [True] * 2, seen
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=2 * TIMEOUT)
