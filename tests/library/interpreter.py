"""Runs a generated program whose threads take turns, and returns all that the program saw.

A program is a list of instructions, each a tuple. See `programs.py` for how they are made. Whatever hands
work over waits for its end, so the result is fully determined on stock torch.
"""

import asyncio
import contextlib
import hashlib
import itertools
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch._inductor.config
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_threadsafe
from torch_threadsafe._check.eager_races import default_dtype
from torch_threadsafe._check.harness import TIMEOUT, Worker
from torch_threadsafe._check.races import Backend

from .support import TORCH, on_autograd_thread

DEPTH = 3
DTYPES = [torch.float32, torch.float64, torch.bfloat16]
STANCES = ["default", "force_eager", "eager_on_recompile"]
BACKENDS = [[SDPBackend.MATH], [SDPBackend.FLASH_ATTENTION], [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]]
PRECISIONS = ["highest", "high", "medium"]
FILLS = [lambda tensor, a, n=n: nn.init.constant_(tensor, n) for n in range(2)] + [nn.init.kaiming_uniform_]


class Server:
    """A thread that lives as long as the program, and gets its jobs through a queue."""

    def __init__(self):
        self._jobs, self._answers = queue.Queue(), queue.Queue()
        self._thread = Worker(self._serve)

    def _serve(self):
        while job := self._jobs.get(timeout=TIMEOUT):
            try:
                self._answers.put((job(), None))
            except Exception as error:
                self._answers.put((None, error))

    def call(self, job):
        self._jobs.put(job)
        value, error = self._answers.get(timeout=TIMEOUT)
        if error:
            raise error
        return value

    def shutdown(self):
        self._jobs.put(None)
        self._thread.result()


class Holder(nn.Module):
    """Runs the rest of a program as its forward pass."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(-1.0, dtype=torch.float32))

    def forward(self, rest):
        rest()


@contextlib.contextmanager
def restoring_by_hand(seed):
    state = torch.get_rng_state()
    if seed:
        torch.manual_seed(seed)
    yield
    torch.set_rng_state(state)


@contextlib.contextmanager
def init_by_hand(fill):
    previous, nn.init.kaiming_uniform_ = nn.init.kaiming_uniform_, fill
    yield
    nn.init.kaiming_uniform_ = previous


@contextlib.contextmanager
def flags_by_hand(value):
    previous = get_flags()
    set_flags(bool(value), PRECISIONS[value])
    yield
    set_flags(*previous)


@contextlib.contextmanager
def precision_by_hand(precision):
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    yield
    torch.set_float32_matmul_precision(previous)


def get_flags():
    return torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()


def set_flags(benchmark, precision):
    torch.backends.cudnn.benchmark = benchmark
    torch.set_float32_matmul_precision(precision)


def graph_with_sdpa(example):
    def attend(q):
        with sdpa_kernel(SDPBackend.MATH):
            return nn.functional.scaled_dot_product_attention(q, q, q)

    graphs = []
    torch.compile(attend, backend=lambda graph, inputs: graphs.append(graph) or graph)(example)
    return graphs[0]


class Interpreter:
    def __init__(self, installed):
        self.config, self.scoped = torch._inductor.config, lambda dtype: default_dtype(dtype)
        self.precision = precision_by_hand
        if installed:
            torch_threadsafe.install()
            self.scoped = lambda dtype: torch_threadsafe.scoped(default_dtype=dtype)
            self.precision = lambda precision: torch_threadsafe.scoped(matmul_precision=precision)
        elif TORCH >= (2, 12):
            # These releases keep options, and one flag of sdpa_kernel, from other threads and fail to end
            # their blocks there. install() gives what torch 2.11 does, so the reference is a plain global.
            self.config = SimpleNamespace(max_fusion_size=8)
            self.config.patch = lambda **options: mock.patch.multiple(self.config, **options)
            torch.nn.attention._sdpa_kernel_uses_priority = mock.Mock()
        torch._dynamo.config.recompile_limit = 128
        torch.fx.traceback._get_current_annotation = lambda: None  # torch 2.16 has a graph for each
        self.backend, self.x = Backend(), torch.ones(1)
        self.matrix = torch.linspace(0, 1, 32 * 32).view(32, 32)
        self.compiled = torch.compile(lambda x: x + 1, backend=self.backend)
        for dtype in DTYPES:
            Worker(lambda dtype=dtype: self.warm_up_in(dtype)).result()
        self.graph = graph_with_sdpa(self.matrix.view(2, 2, 16, 16))
        self.order, self.model = torch._C._get_sdp_priority_order(), Holder()
        Worker(lambda: threading.Event().wait(10 * TIMEOUT))  # an idle thread

    def warm_up_in(self, dtype):
        """A graph is for one real default and one mode. With all of them warm, only the stance decides."""
        torch._dynamo.config.recompile_limit = 128  # Stock torch keeps it per thread.
        for real, grad, precision in itertools.product(DTYPES, (True, False), PRECISIONS[:2]):
            torch.set_float32_matmul_precision(precision)
            with default_dtype(real), torch.set_grad_enabled(grad):
                self.compiled(self.x)
                with self.scoped(dtype):
                    self.compiled(self.x)

    def observe(self, program):
        self.seen, self.states, self.kept = [], {}, None
        torch.compiler.set_stance("default")
        torch.set_default_dtype(torch.float32)
        torch.backends.cuda.enable_flash_sdp(True)
        torch._C._set_sdp_priority_order(self.order)
        self.config.max_fusion_size, nn.init.kaiming_uniform_ = 8, FILLS[-1]
        torch.manual_seed(99), random.seed(99), np.random.seed(99)
        set_flags(False, "highest")
        # Some for each depth, since a thread that waits for inner work cannot do it as well.
        self.pools = [[ThreadPoolExecutor(1) for _ in range(2)] for _ in range(DEPTH)]
        self.servers = [[Server() for _ in range(2)] for _ in range(DEPTH)]
        self.thread_pools = {}
        self.run(program, 0)
        for each in (each for pair in self.pools + self.servers for each in pair):
            each.shutdown()
        for pool in self.thread_pools.values():
            pool.close()
        self.look()
        return self.seen

    def look(self):
        runs = self.backend.runs
        self.compiled(self.x)
        self.seen.append(
            {
                "ran compiled": self.backend.runs > runs,
                "stance": torch._dynamo.eval_frame._stance.stance,
                "option": self.config.max_fusion_size,
                "sdpa": (torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()),
                "sdpa order": torch._C._get_sdp_priority_order(),
                "graph breaks": torch._dynamo.utils._get_error_on_graph_break(),
                "annotation": dict(torch.fx.traceback.get_current_meta().get("custom", {})),
                "early stop": torch.utils.checkpoint._enable_checkpoint_early_stop,
                "dtype": (str(torch.get_default_dtype()), str(torch.empty(0).dtype)),
                "init": FILLS.index(nn.init.kaiming_uniform_),
                "weight": self.model.weight.item(),
                "flags": get_flags(),
                "backends": (torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
                "product": (self.matrix @ self.matrix).sum().item(),
                "seed": torch.initial_seed(),
            }
        )

    def run(self, program, depth):
        for _ in self.steps(program, depth):
            pass

    def steps(self, program, depth):
        """Yields where a generator may move to another thread."""
        for name, kind, value, body in program:
            if name == "block":
                with self.block(kind, value):
                    yield from self.steps(body, depth)
            elif name == "call":
                self.seen.append((kind, self.call(kind, value, lambda body=body: self.run(body, depth))))
            elif name == "hand over":
                self.hand_over(kind, value % 2, body, depth)
            else:
                self.look()
            yield True

    def block(self, kind, value):
        return {
            "stance": lambda: torch.compiler.set_stance(STANCES[value]),
            "option": lambda: self.config.patch(max_fusion_size=10 + value),
            "sdpa": lambda: sdpa_kernel(BACKENDS[value]),
            "sdpa order": lambda: sdpa_kernel(BACKENDS[value], set_priority=True),
            "graph breaks": lambda: torch._dynamo.error_on_graph_break(bool(value)),
            "annotation": lambda: torch.fx.traceback.annotate({str(value): value}),
            "early stop": lambda: torch.utils.checkpoint.set_checkpoint_early_stop(bool(value)),
            "dtype by hand": lambda: default_dtype(DTYPES[value]),
            "scoped": lambda: self.scoped(DTYPES[value]),
            "init by hand": lambda: init_by_hand(FILLS[value]),
            "mocked init": lambda: mock.patch("torch.nn.init.kaiming_uniform_", FILLS[value]),
            "flags by hand": lambda: flags_by_hand(value),
            "cudnn": lambda: torch.backends.cudnn.flags(benchmark=bool(value)),
            "mkldnn": lambda: torch.backends.mkldnn.flags(enabled=bool(value), allow_tf32=None),
            "precision": lambda: self.precision(PRECISIONS[value]),
            "state by hand": lambda: restoring_by_hand(value),
            "fork": lambda: torch.random.fork_rng(devices=[]),
        }[kind]()

    def call(self, kind, value, body):
        """What it returns is compared."""
        match kind:
            case "stance":
                torch.compiler.set_stance(STANCES[value])
            case "kept stance":
                self.kept = torch.compiler.set_stance(STANCES[value])
            case "option":
                self.config.max_fusion_size = 20 + value
            case "sdpa":
                torch.backends.cuda.enable_flash_sdp(bool(value))
            case "graph with sdpa":
                return self.graph(self.matrix.view(2, 2, 16, 16))[0].sum().item()
            case "dtype":
                torch.set_default_dtype(DTYPES[value])
            case "init":
                nn.init.kaiming_uniform_ = FILLS[value]
            case "seed":
                torch.manual_seed(value)
            case "seed the others":
                random.seed(value), np.random.seed(value)
            case "draw from the others":
                return [random.random, lambda: random.gauss(0, 1), np.random.randn][value]()
            case "flags":
                set_flags(bool(value), PRECISIONS[value])
            case "seed directly":
                torch.default_generator.manual_seed(value)
            case "save":
                self.states[value] = state = torch.get_rng_state()
                return hashlib.sha1(state.numpy()).hexdigest()
            case "restore" if value in self.states:
                torch.set_rng_state(self.states[value])
            case "restore a copy" if value in self.states:
                torch.set_rng_state(self.states[value].clone())
            case "draw":
                return [torch.rand(1), torch.randn(3), torch.randperm(4)][value].tolist()
            case "build":
                return nn.Linear(2, 1 + value).weight.tolist()
            case "checkpoint":
                x = torch.ones(8, requires_grad=True)
                checkpoint(nn.functional.dropout, x, use_reentrant=bool(value)).sum().backward()
                return x.grad.tolist()
            case "functional_call":
                torch.func.functional_call(self.model, {"weight": torch.tensor(float(value))}, (body,))
        return None

    def hand_over(self, carrier, which, body, depth):
        def work():
            self.run(body, depth + 1)

        async def task():
            work()

        async def main():
            await (asyncio.create_task(task()) if carrier == "task" else asyncio.to_thread(work))

        match carrier:
            case "thread":
                Worker(work).result()
            case "old pool":
                self.pools[depth][which].submit(work).result(TIMEOUT)
            case "new pool":
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(work)
            case "thread pool":
                if depth not in self.thread_pools:
                    self.thread_pools[depth] = ThreadPool(1)
                self.thread_pools[depth].apply_async(work).get(TIMEOUT)
            case "queue":
                self.servers[depth][which].call(work)
            case "backward":
                Worker(lambda: on_autograd_thread(work)).result()
            case "generator":  # each piece on another thread
                response = self.steps(body, depth + 1)
                while self.pools[depth][which := 1 - which].submit(next, response, False).result(TIMEOUT):
                    pass
            case _:
                Worker(lambda: asyncio.run(main())).result()  # on a thread, since loops do not nest
