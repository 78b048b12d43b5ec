"""Random programs whose threads take turns do the same on stock torch and after install().

Two processes, one of them patched, run each instruction that the state machine sends, and report what the
program then sees. The exceptions that docs/limits.md lists are kept out in `Interpreter.__init__`, and by
the shape of the programs: their blocks nest, and a queue to an older thread uses `carry_scope`.
"""

import asyncio
import contextlib
import multiprocessing
import queue
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace
from unittest import mock

import torch
import torch._inductor.config
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT, Worker
from torch_threadsafe._check.races import Backend

from .support import TORCH, cured_by, on_autograd_thread

DEPTH = 4
STANCES = ["default", "force_eager", "eager_on_recompile"]
BACKENDS = [[SDPBackend.MATH], [SDPBackend.FLASH_ATTENTION], [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]]
BLOCKS = ["stance", "kept stance", "option", "sdpa", "sdpa order", "graph breaks", "annotation", "early stop"]
PLAIN_CALLS = ["stance", "kept stance", "option", "sdpa"]
CARRIERS = [
    "thread",
    "old pool",
    "new pool",
    "thread pool",
    "queue",
    "task",
    "to_thread",
    "backward",
    "generator",
]


class Interpreter:
    def __init__(self, pipe, installed):
        self.pipe, self.config, self.kept = pipe, torch._inductor.config, []
        if installed:
            torch_threadsafe.install()
        elif TORCH >= (2, 12):
            # These releases keep options, and one flag of sdpa_kernel, from other threads and fail to end
            # their blocks there. install() gives what torch 2.11 does, so the reference is a plain global.
            self.config = SimpleNamespace(max_fusion_size=8)
            self.config.patch = lambda **options: mock.patch.multiple(self.config, **options)
            torch.nn.attention._sdpa_kernel_uses_priority = mock.Mock()
        self.backend = Backend()
        self.compiled = torch.compile(lambda x: x + 1, backend=self.backend)
        self.compiled(torch.ones(1))
        self.order = torch._C._get_sdp_priority_order()
        # One of each for every depth, since a thread that waits for inner work cannot do it as well.
        self.pools = [[ThreadPoolExecutor(1) for _ in range(2)] for _ in range(DEPTH + 1)]
        self.thread_pools = [ThreadPool(1) for _ in range(DEPTH + 1)]
        self.queues = [queue.SimpleQueue() for _ in range(DEPTH + 1)]
        for jobs in self.queues:
            Worker(lambda jobs=jobs: consume(jobs))
        for pair in self.pools:
            for pool in pair:
                pool.submit(int).result(TIMEOUT)

    def serve(self):
        while True:
            torch.compiler.set_stance("default")
            self.config.max_fusion_size = 8
            torch.backends.cuda.enable_flash_sdp(True)
            torch._C._set_sdp_priority_order(self.order)
            self.run(0)

    def look(self):
        runs = self.backend.runs
        self.compiled(torch.ones(1))
        return {
            "ran compiled": self.backend.runs > runs,
            "stance": torch._dynamo.eval_frame._stance.stance,
            "option": self.config.max_fusion_size,
            "sdpa": (torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()),
            "sdpa order": torch._C._get_sdp_priority_order(),
            "graph breaks": torch._dynamo.utils._get_error_on_graph_break(),
            "annotation": torch.fx.traceback.get_current_meta().get("custom"),
            "early stop": torch.utils.checkpoint._enable_checkpoint_early_stop,
        }

    def step(self, depth, blocks):
        """Report, then run one instruction. Returns its name."""
        self.pipe.send(self.look())
        name, *arguments = self.pipe.recv()
        if name == "enter":
            blocks.append(stack := contextlib.ExitStack())
            stack.enter_context(self.block(*arguments))
        elif name == "leave":
            blocks.pop().close()
        elif name == "call":
            self.plain_call(*arguments)
        elif name == "hand out":
            self.hand_out(*arguments, depth + 1)
        return name

    def run(self, depth):
        blocks = []
        while self.step(depth, blocks) != "return":
            pass

    def stream(self, depth):
        blocks = []
        while (name := self.step(depth, blocks)) != "return":
            if name == "yield":
                yield True

    def block(self, kind, value):
        @contextlib.contextmanager
        def stance():
            with torch.compiler.set_stance(STANCES[value]):
                yield

        return {
            "stance": stance,
            "kept stance": lambda: torch.compiler.set_stance(STANCES[value]),
            "option": lambda: self.config.patch(max_fusion_size=10 + value),
            "sdpa": lambda: sdpa_kernel(BACKENDS[value]),
            "sdpa order": lambda: sdpa_kernel(BACKENDS[value], set_priority=True),
            "graph breaks": lambda: torch._dynamo.error_on_graph_break(bool(value)),
            "annotation": lambda: torch.fx.traceback.annotate({str(value): value}),
            "early stop": lambda: torch.utils.checkpoint.set_checkpoint_early_stop(bool(value)),
        }[kind]()

    def plain_call(self, kind, value):
        if kind == "stance":
            torch.compiler.set_stance(STANCES[value])
        elif kind == "kept stance":
            self.kept[:] = [torch.compiler.set_stance(STANCES[value])]
        elif kind == "option":
            self.config.max_fusion_size = 20 + value
        else:
            torch.backends.cuda.enable_flash_sdp(bool(value))

    def hand_out(self, carrier, depth):
        def work():
            self.run(depth)

        async def task():
            work()

        async def main():
            await (asyncio.create_task(task()) if carrier == "task" else asyncio.to_thread(work))

        pools = self.pools[depth]
        if carrier == "thread":
            Worker(work).result()
        elif carrier == "old pool":
            pools[0].submit(work).result(TIMEOUT)
        elif carrier == "new pool":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(work).result(TIMEOUT)
        elif carrier == "thread pool":
            self.thread_pools[depth].apply_async(work).get(TIMEOUT)
        elif carrier == "queue":
            self.queues[depth].put((torch_threadsafe.carry_scope(work), done := queue.SimpleQueue()))
            done.get(timeout=TIMEOUT)
        elif carrier == "backward":
            Worker(lambda: on_autograd_thread(work)).result()
        elif carrier == "generator":  # each piece on another thread
            response, turn = self.stream(depth), 0
            while pools[turn % 2].submit(next, response, False).result(TIMEOUT):
                turn += 1
        else:
            Worker(lambda: asyncio.run(main())).result()  # on a thread, since loops do not nest


def consume(jobs):
    while True:
        job, done = jobs.get(timeout=10 * TIMEOUT)
        done.put(job())


def interpret(pipe, installed):
    try:
        Interpreter(pipe, installed).serve()
    except BaseException:
        pipe.send(traceback.format_exc())


class Programs(RuleBasedStateMachine):
    """The two processes serve one program after another. After a failure, new ones are started."""

    children, pipes = [], []

    def __init__(self):
        super().__init__()
        self.levels = [SimpleNamespace(carrier="main", blocks=0)]
        if not self.children:
            context = multiprocessing.get_context("fork")
            for installed in (False, True):
                ours, theirs = context.Pipe()
                self.pipes.append(ours)
                self.children.append(context.Process(target=interpret, args=(theirs, installed), daemon=True))
                self.children[-1].start()
            self.compare()

    @classmethod
    def stop(cls):
        while cls.children:
            cls.children.pop().kill()
        cls.pipes.clear()

    def compare(self):
        stock, installed = (pipe.recv() if pipe.poll(TIMEOUT) else "it hung" for pipe in self.pipes)
        if installed != stock or not isinstance(stock, dict):
            self.stop()
            raise AssertionError(f"they differ: {installed} after install(), {stock} on stock")

    def send(self, *instruction):
        for pipe in self.pipes:
            pipe.send(instruction)
        self.compare()

    @rule(kind=st.sampled_from(BLOCKS), value=st.integers(0, 2))
    def enter(self, kind, value):
        self.levels[-1].blocks += 1
        self.send("enter", kind, value)

    @precondition(lambda self: self.levels[-1].blocks)
    @rule()
    def leave(self):
        self.levels[-1].blocks -= 1
        self.send("leave")

    @rule(kind=st.sampled_from(PLAIN_CALLS), value=st.integers(0, 2))
    def plain_call(self, kind, value):
        self.send("call", kind, value)

    @precondition(lambda self: len(self.levels) <= DEPTH)
    @rule(carrier=st.sampled_from(CARRIERS))
    def hand_out(self, carrier):
        self.levels.append(SimpleNamespace(carrier=carrier, blocks=0))
        self.send("hand out", carrier)

    @precondition(lambda self: self.levels[-1].carrier == "generator")
    @rule()
    def move_to_another_thread(self):
        self.send("yield")

    @precondition(lambda self: len(self.levels) > 1)
    @rule()
    def finish(self):
        while self.levels[-1].blocks:
            self.leave()
        self.levels.pop()
        self.send("return")

    def teardown(self):
        while self.levels and self.children:
            self.finish()


@cured_by("handover.executors", "they differ|unreliable", installed=False, seconds=300)
def test_programs_that_take_turns_agree():
    options = {"derandomize": True, "deadline": None, "database": None, "phases": [Phase.generate]}
    limits = {"max_examples": 150, "stateful_step_count": 40, "suppress_health_check": list(HealthCheck)}
    try:
        run_state_machine_as_test(
            Programs, settings=settings(**options, **limits, report_multiple_bugs=False)
        )
    finally:
        Programs.stop()
