"""Random programs give eager's results under compile_in_background, whenever its compiles end."""

import copy
import os
import random
import threading

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from torch_threadsafe import compile_in_background, stats, wait_for_compiles

from .support import Scenario

PROGRAMS = int(os.environ.get("TORCH_THREADSAFE_TEST_BACKGROUND_PROGRAMS", 6))
STEPS = 40
SHIFT = 0


class Net(torch.nn.Module):
    def __init__(self, recomputes, pauses):
        super().__init__()
        self.recomputes, self.pauses = recomputes, pauses
        self.linear, self.activation, self.factor = torch.nn.Linear(4, 4), torch.nn.Tanh(), 2

    def forward(self, written, read, ones):
        written.mul_(self.factor)
        y = self.activation(self.linear(read)) * written + SHIFT
        y = pause(y) if self.pauses else y
        dropped = checkpoint(dropout, ones, use_reentrant=False) if self.recomputes else dropout(ones)
        return y.sin() if self.training else y.cos(), dropped


tracing, trace_on = threading.Event(), threading.Event()


@torch.library.custom_op("background_programs::pause", mutates_args=())
def pause(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pause.register_fake
def _(x):
    """Holds the worker's trace after it has read all that a program changes, and before it makes guards."""
    if threading.current_thread() is not threading.main_thread():
        tracing.set()
        trace_on.wait(2)
    return x.clone()


def dropout(x):
    return torch.nn.functional.dropout(x, 0.5)


VIEWS = {
    "apart": lambda x: (x[0] * 1, x[1] * 1),
    "overlapping": lambda x: (lambda both: (both[:-1], both[1:]))(torch.cat([x[0], x[1, :1]])),
    "strided": lambda x: (x[0] * 1, torch.cat([x[1], x[1]], -1)[:, :4]),
}
WAYS = {
    "plain": lambda function, *args: function(*args),
    "no_grad": torch.no_grad()(lambda function, *args: function(*args)),
    "checkpoint": lambda function, *args: checkpoint(function, *args, use_reentrant=False),
    "reentrant": lambda function, *args: checkpoint(function, *args, use_reentrant=True),
}


class Backend:
    """Holds compiles, inside or outside the compile lock. Like Inductor, it has dropout masks of its own."""

    def __init__(self, inside):
        self.go, self._inside, self.runs = threading.Event(), inside, 0

    def __call__(self, graph, inputs):
        def compiler(graph, inputs):
            self.go.wait(2 * self._inside)  # A program that needs the compile gets it in the end.

            def run(args):
                self.runs += 1
                return graph(*args)

            run._boxed_call = True
            return run

        def own_dropout(x, p, train):
            mask = torch.rand_like(x) > p
            return x * mask / (1 - p), mask

        self.go.wait(2 * (not self._inside))
        decompositions = {torch.ops.aten.native_dropout.default: own_dropout}
        return aot_autograd(fw_compiler=compiler, decompositions=decompositions)(graph, inputs)


class Program:
    """Does each step to a plain model and to one that is compiled in the background."""

    def __init__(self, seed, infers):
        torch.manual_seed(seed)
        self.random, self.backend = random.Random(seed), Backend(inside=seed % 2)
        net = Net(recomputes=seed % 5 == 4 and not infers, pauses=infers)
        self.nets, self.hooks, self.unfinished = (net, copy.deepcopy(net)), [], []
        self.models = net, compile_in_background(self.nets[1], backend=self.backend)
        # Few kinds of each, so that calls recur and get warm.
        self.ways = [[*WAYS][seed % len(WAYS)], self.random.choice([*WAYS])]
        self.views, self.sizes = self.random.sample([*VIEWS], 2), self.random.choice([[3], [3, 3, 5]])
        changes = [
            self.hooked_call,
            self.change_hook,
            self.change_mode,
            self.change_attribute,
            self.change_global,
        ]
        self.changes = [changes[seed % len(changes)], self.random.choice(changes)]
        if infers:  # Nothing waits for a backward pass, so changes can come in any part of a compile.
            self.ways, self.changes[1] = ["no_grad"], self.change_global
            self.backward = self.change_in_mid_trace

    def run(self):
        for _ in range(STEPS):
            steps = [self.call, self.backward, self.finish_compiles, *self.changes]
            self.random.choices(steps, [10, 5, 5, 1.5, 0.5])[0]()
        self.finish_compiles()
        self.finish_backward_passes()

    def call(self):
        way, view = self.random.choice(self.ways), VIEWS[self.random.choice(self.views)]
        data, both = torch.randn(2, self.random.choice(self.sizes), 4), []
        for net, model in zip(self.nets, self.models, strict=True):
            x, ones = data.clone().requires_grad_(), torch.ones(32, requires_grad=True)
            both.append((net, x, ones, *WAYS[way](lambda x, ones, m=model: m(*view(x), ones), x, ones)))
        torch.testing.assert_close(both[1][3], both[0][3])
        if way != "no_grad":
            self.unfinished.append(both)

    def backward(self):
        if not self.unfinished:
            return
        gradients, passes = [], self.random.choice([1, 1, 2])
        for net, x, ones, y, dropped in self.unfinished.pop(self.random.randrange(len(self.unfinished))):
            net.zero_grad()
            for left in reversed(range(passes)):
                (y.sum() + dropped.sum()).backward(retain_graph=left > 0)
            assert torch.equal(ones.grad, passes * dropped), "the gradient is that of another dropout mask"
            gradients.append([x.grad, *(p.grad for p in net.parameters())])
        torch.testing.assert_close(*gradients)

    def change_in_mid_trace(self):
        self.finish_compiles()
        self.random.choice(self.changes)()
        self.call()
        self.backend.go.set()
        for _ in range(10_000):
            if tracing.is_set() or wait_for_compiles(0.01):
                break
        self.random.choice(self.changes)()

    def finish_compiles(self):
        self.backend.go.set()
        trace_on.set()
        assert wait_for_compiles(100)
        for event in (self.backend.go, trace_on, tracing):
            event.clear()

    def finish_backward_passes(self):
        """A recomputation must find the model as its forward pass did, in eager code too."""
        while self.unfinished:
            self.backward()

    def hooked_call(self):
        self.change_hook()
        self.call()
        self.change_hook()

    def change_hook(self):
        self.finish_backward_passes()
        hooks, self.hooks = self.hooks, []
        for hook in hooks:
            hook.remove()
        if not hooks:
            self.hooks = [
                net.activation.register_forward_hook(lambda *seen: seen[2] * 3) for net in self.nets
            ]

    def change_mode(self):
        self.finish_backward_passes()
        for model in self.models:
            model.train(not model.training)

    def change_attribute(self):
        self.finish_backward_passes()
        for net in self.nets:
            net.factor = 5 - net.factor

    def change_global(self):
        global SHIFT
        self.finish_backward_passes()
        SHIFT = 1 - SHIFT


def run_program(seed, infers):
    torch._dynamo.config.recompile_limit = 64  # How many variants are traced depends on timing.
    program = Program(seed, infers)
    program.run()
    assert stats()["failed_compiles"] == 0 and stats()["eager_calls"] > 0
    program.ways, program.views, program.sizes = program.ways[:1], program.views[:1], program.sizes[:1]
    for step in [program.call, program.finish_backward_passes, program.finish_compiles] * 4:
        step()
    assert program.backend.runs > 0, "it never got warm"


@pytest.mark.parametrize("seed", range(PROGRAMS))
@pytest.mark.parametrize("infers", [False, True], ids=["training", "inference"])
def test_a_random_program_agrees_with_eager(seed, infers):
    Scenario(run_program, (seed, infers)).must_pass()
