"""The compile lock's loans, and every lock under interrupts, signal handlers and forks."""

import asyncio
import collections
import contextlib
import faulthandler
import itertools
import os
import queue
import resource
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker
from torch_threadsafe._check.races import Backend, Net
from torch_threadsafe._core import context
from torch_threadsafe._core.compile_lock import compile_lock
from torch_threadsafe._core.turns import Turns

from .support import as_on_stock, cured_by, each_cured_by, isolated, older_thread, waits_for_the_compile_lock

X = torch.ones(3)
SHORT = 5  # for a wait that is expected to hang without its cure


def trace(function=lambda x: x * 2):
    return torch.fx.symbolic_trace(function)


def by_future(pool):
    return pool.submit(trace).result(SHORT)


def by_event_loop(pool):
    loop = asyncio.new_event_loop()
    return loop.run_until_complete(asyncio.wait_for(loop.run_in_executor(pool, trace), SHORT))


WAITS = {"compile_lock.lend_in_waits": by_future, "compile_lock.lend_in_event_loops": by_event_loop}


@each_cured_by(WAITS, "TimeoutError")
def test_backend_that_waits_for_work_which_traces(step):
    def backend():
        traced.append(WAITS[step](pool))

    traced, pool = [], ThreadPoolExecutor(1)
    pool.submit(int).result(TIMEOUT)
    assert torch.compile(lambda x: x + 1, backend=Backend(backend))(X)[0] == 2
    assert traced[0](3) == 6


@as_on_stock
def test_work_that_has_borrowed_the_lock_lends_it_on_and_so_does_a_queue():
    def nested(x):
        traced.append(Worker(trace).result())
        return x + 1

    def backend():
        jobs.put(nested)
        traced.append(answers.get(timeout=TIMEOUT))

    jobs, answers, traced = queue.Queue(), queue.Queue(), []
    Worker(lambda: answers.put(trace(jobs.get(timeout=TIMEOUT))))
    assert torch.compile(lambda x: x + 1, backend=Backend(backend))(X)[0] == 2
    assert [function(3) for function in traced] == [6, 4]


@cured_by("compile_lock.replace", "a stranger got it")
def test_lender_takes_the_lock_back_before_it_goes_on_and_strangers_never_get_it():
    def borrow(name, pause=int):
        with torch._dynamo.convert_frame.compile_lock:
            pause()
            order.append(name)

    def lend():
        with compile_lock:
            Worker(lambda: (began.wait(TIMEOUT), borrow("borrower", gate)))
            parked()
            order.append("lender")

    gate, parked, began, order = Gate(), Gate(), threading.Event(), []
    lender = parked.hold(lend)
    stranger = Worker(lambda: borrow("stranger"))
    assert waits_for_the_compile_lock(stranger), "a stranger got it"
    began.set()
    assert gate.reached.wait(TIMEOUT)
    parked.open()
    assert not lender.settle(or_stalls=True)
    gate.open()
    lender.result(), stranger.result()
    assert order == ["borrower", "lender", "stranger"]


@isolated()
def test_borrower_whose_lender_has_stopped_waiting_runs_its_graph_after_the_lenders_trace():
    def inner(x):
        began.set()
        while compile_lock._loans[-1].admits():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return x * 2

    def outer(x):
        workers.append(Worker(lambda: trace(inner)(X)))
        assert began.wait(TIMEOUT)
        time.sleep(0.3)  # in which the worker would fail
        return x + 1

    began, workers, deadline = threading.Event(), [], time.monotonic() + TIMEOUT
    assert trace(outer)(X)[0] == 2 and workers[0].result()[0] == 2


@isolated()
def test_holder_that_waits_for_a_turn_lends_the_lock_to_whoever_has_it():
    def in_turn():
        gate()
        return trace()

    def holding():
        with compile_lock:
            turns.run("second", int)

    gate, turns = Gate(), Turns()
    first = gate.hold(lambda: turns.run("first", in_turn))
    second = Worker(holding)
    second.settle(or_stalls=True)
    gate.open()
    assert first.result()(3) == 6
    second.result()


def uses_every_lock():
    """Seeds, draws, forks, takes turns, changes a setting and takes the compile lock."""
    torch.set_rng_state(torch.Generator().manual_seed(1).get_state())
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(torch.get_rng_state())
        torch.rand(2)
    with sdpa_kernel(SDPBackend.MATH if threading.current_thread().daemon else SDPBackend.FLASH_ATTENTION):
        F.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8)] * 3)
    torch.set_default_dtype(torch.float64), torch.set_default_dtype(torch.float32)
    with torch_threadsafe.scoped(default_dtype=torch.float64):
        torch.arange(3).erf()
    torch.func.functional_call(MODEL, dict(MODEL.named_parameters()), X)
    with compile_lock, compile_lock:
        (items := queue.Queue()).put(1), items.get()
    torch_threadsafe.stats()


MODEL = Net()


def at_every_point(handle):
    """Call `handle` in turn wherever Python could deliver a signal inside the library."""
    stranger, library = older_thread(), os.path.dirname(torch_threadsafe.__file__)
    kept = collections.deque(maxlen=3)
    uses_every_lock()
    for point in itertools.count(1):
        passed = itertools.count(1)

        def profile(frame, event, argument, passed=passed, point=point):
            # The interpreter does not look for signals between a `with` statement and its C methods.
            # Python 3.14 does after `__enter__`, where it leaves any lock held: see docs/limits.md.
            in_with = event == "c_return" and argument.__name__ in ("__enter__", "__exit__")
            ours = frame.f_code.co_filename.startswith(library)
            if event in ("call", "c_return") and ours and not in_with and next(passed) == point:
                handle()

        def run(profile=profile):
            sys.setprofile(profile)
            try:
                uses_every_lock()
            except (KeyboardInterrupt, RuntimeError) as error:
                kept.append(error)  # as an interactive session does, with its frames
            finally:
                sys.setprofile(None)

        victim = threading.Thread(target=run)
        victim.start()
        victim.join(TIMEOUT)
        assert not victim.is_alive(), f"it hung at point {point}"
        stranger(uses_every_lock)
        for block in list(context.open_blocks):  # As on stock, an interrupt can skip the end of a block.
            block.end()
        assert torch._C.get_default_dtype() is torch.get_default_dtype()
        if next(passed) <= point:
            assert point > 500
            return


@isolated()
def test_interrupt_at_any_point_leaves_no_lock_held():
    def interrupt():
        raise KeyboardInterrupt

    sys.unraisablehook = id
    at_every_point(interrupt)


@isolated()
def test_signal_handler_at_any_point_may_use_torch():
    def handler():
        torch.manual_seed(2), torch.rand(1), torch_threadsafe.stats()
        with compile_lock, sdpa_kernel(SDPBackend.MATH):
            F.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 8)] * 3)

    at_every_point(handler)


@isolated()
def test_child_that_is_forked_beside_busy_threads_can_use_every_lock():
    def busy(work):
        while not done.is_set():
            work()

    done, noise = threading.Event(), torch.empty(1_000_000)
    uses_every_lock()
    workers = [Worker(lambda work=work: busy(work)) for work in (uses_every_lock, noise.normal_)]
    sys.setswitchinterval(1e-5)
    for _ in range(40):
        if not (child := os.fork()):
            try:
                faulthandler.register(signal.SIGALRM, chain=True)
                signal.alarm(2 * SHORT)  # shows where it hangs, and ends it
                uses_every_lock(), Worker(uses_every_lock).result()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    done.set()
    for worker in workers:
        worker.result()


@as_on_stock
def test_ctrl_c_in_a_warm_fullgraph_call_does_not_abort_the_process():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    fast, interrupts = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True), 0
    fast(X)
    for attempt in range(600):
        with contextlib.suppress(KeyboardInterrupt):
            interrupts += 1
            signal.setitimer(signal.ITIMER_REAL, (100 + attempt % 199) * 1e-6)
            for _ in range(2000):
                fast(X)
            interrupts -= 1
    assert interrupts > 300  # torch swallows some
