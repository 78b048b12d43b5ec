"""The main races. Each function raises if it meets its race, and its docstring is its title."""

import inspect
import random
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import checkpoint

from .harness import Gate, Worker, race


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise AssertionError(otherwise)


def _nothing() -> None:
    pass


class Backend:
    """A compiler backend that counts, and can hold a thread while it compiles or runs a graph."""

    def __init__(
        self, compiling: Callable[[], object] = _nothing, running: Callable[[], object] = _nothing
    ) -> None:
        self.compiles = self.runs = 0
        self._compiling, self._running = compiling, running

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self.compiles += 1
        self._compiling()

        def run(*args: Any) -> Any:
            self.runs += 1
            self._running()
            return graph.forward(*args)

        return run


class Net(torch.nn.Module):
    """Two layers, with a place to hold a thread between them."""

    def __init__(self, between: Callable[[], object] = _nothing) -> None:
        super().__init__()
        self.first, self.second, self.between = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3), between

    def forward(self, x: torch.Tensor) -> Any:
        x = self.first(x)
        self.between()
        return self.second(x)


class HostKernel:
    """Takes the place of a `@triton.jit` kernel, so that the real autotuner runs without a GPU."""

    def __init__(self, fn: Callable[..., None]) -> None:
        self.fn, self.arg_names = fn, list(inspect.signature(fn).parameters)

    def run(self, *args: Any, **options: Any) -> None:
        self.fn(*args, options["BLOCK"])

    warmup = run

    def tuned(self, **options: Any) -> Any:
        import triton

        def time_once(launch: Callable[[], None], quantiles: Any) -> list[float]:
            launch()
            return [1.0] * len(quantiles)

        configs = [triton.Config({"BLOCK": size}) for size in (8, 16)]
        return triton.autotune(configs, key=["n"], do_bench=time_once, **options)(self)


def compile_held_in_backend(gate: Gate) -> Callable[[], Any]:
    return lambda: torch.compile(lambda x: x.cos(), backend=Backend(gate))(torch.ones(3))


def compile_held_in_trace(gate: Gate) -> Callable[[], Any]:
    """A compile that stops while AOTAutograd records its graph with FX."""

    def stop(x: torch.Tensor) -> torch.Tensor:
        if get_proxy_mode() is not None:
            gate()
        return x.cos()

    torch.compiler.allow_in_graph(stop)
    return lambda: torch.compile(lambda x: stop(x) + 1, backend="aot_eager")(torch.ones(3))


def with_graph_break(x: torch.Tensor) -> torch.Tensor:
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


def warm_call_beside_compile() -> None:
    """A warm compiled call during a compile."""
    gate, backend, x = Gate(), Backend(), torch.ones(3)
    warm = torch.compile(Net(), backend=backend)
    warm(x)
    race(compile_held_in_trace(gate), gate, lambda: warm(x))
    expect((backend.compiles, backend.runs) == (1, 2), "the call did not run its compiled graph")


def eager_module_beside_trace() -> None:
    """An eager module during an FX trace."""
    gate, x = Gate(), torch.ones(3)
    traced, other = Net(gate), Net()
    _, result = race(lambda: torch.fx.symbolic_trace(traced), gate, lambda: other(x))
    expect(torch.equal(result, other(x)), "the module gave another result")


def overlapping_traces() -> None:
    """Two FX traces at once."""
    gates = Gate(), Gate()
    call, first, second = torch.nn.Module.__call__, Net(gates[0]), Net(gates[1])
    trace = torch.fx.symbolic_trace
    for module in race(lambda: trace(first), gates[0], lambda: trace(second), gates[1], may_wait=True):
        calls = [node.target for node in module.graph.nodes if node.op == "call_module"]
        expect(calls == ["first", "second"], f"a graph calls {calls}")
    expect(torch.nn.Module.__call__ is call, "nn.Module.__call__ stayed patched")


def cold_start() -> None:
    """Twelve first callers of one function."""
    gate, x = Gate(), torch.ones(3)
    backend = Backend(gate)
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    callers = [gate.hold(lambda: compiled(x)), *(Worker(lambda: compiled(x)) for _ in range(11))]
    callers[-1].settle(or_stalls=True)
    gate.open()
    expect(all(torch.equal(caller.result(), x.sin()) for caller in callers), "a caller got a wrong value")
    expect(backend.compiles == 1, f"it was compiled {backend.compiles} times")
    compiled(x.double())
    expect((backend.compiles, backend.runs) == (2, 13), "calls ran eagerly")


def first_backward() -> None:
    """Two first backward passes."""
    gate = Gate()
    backward = Backend(gate)
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        bw_compiler=lambda graph, inputs: make_boxed_func(backward(graph, inputs)),
    )
    compiled = torch.compile(lambda x: x.sin().sum(), backend=backend)
    a, b = (torch.full((3,), value, requires_grad=True) for value in (1.0, 2.0))
    race(compiled(a).backward, gate, compiled(b).backward, may_wait=True)
    expect(backward.compiles == 1, f"the backward graph was compiled {backward.compiles} times")
    expect(all(x.grad is not None and torch.equal(x.grad, x.cos()) for x in (a, b)), "wrong gradients")


def random_numbers_beside_compile() -> None:
    """Random numbers drawn during a compile."""

    def draw() -> tuple[float, float]:
        return torch.rand(()).item(), random.random()

    gate = Gate()
    _, during = race(compile_held_in_backend(gate), gate, draw)
    expect(not set(during) & set(draw()), "the same numbers were drawn twice")


def seeded_threads() -> None:
    """Two threads that each seed and draw."""
    gate = Gate()

    def draw(seed: int) -> float:
        torch.manual_seed(seed)
        gate()
        return torch.rand(()).item()

    alone = draw(1), draw(2)
    expect(race(lambda: draw(1), gate, lambda: draw(2)) == alone, "a thread drew another's numbers")


def checkpoint_beside_draws() -> None:
    """Checkpointed dropout while another thread draws."""

    def block(x: torch.Tensor) -> torch.Tensor:
        gate()
        return torch.nn.functional.dropout(x)

    gate, x = Gate(), torch.ones(256, requires_grad=True)
    y, _ = race(lambda: checkpoint(block, x, use_reentrant=False), gate, lambda: torch.rand(9))
    y.sum().backward()
    expect(x.grad is not None and torch.equal(x.grad, y), "the gradient is that of another mask")


def setting_beside_compile() -> None:
    """A default dtype set during a compile."""
    gate = Gate()
    race(compile_held_in_backend(gate), gate, lambda: torch.set_default_dtype(torch.float64), may_wait=True)
    expect(torch.get_default_dtype() is torch.float64, "the setting was reverted")


def config_in_threads() -> None:
    """Compiler options, assigned and patched."""
    config: Any = torch._dynamo.config
    gate, config.recompile_limit = Gate(), 64

    def patched() -> None:
        with config.patch(recompile_limit=1):
            gate()

    _, seen = race(patched, gate, lambda: config.recompile_limit)
    expect(seen == 64, f"recompile_limit was set to 64, but a thread saw {seen}")


def stance_block_beside_call() -> None:
    """A call during another thread's set_stance block."""
    gate, x = Gate(), torch.ones(3)
    scale = torch.compile(lambda x, mode: x * 2 if mode == "double" else x * 10, backend="eager")
    scale(x, "double")

    def unchecked() -> None:
        with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
            gate()

    _, result = race(unchecked, gate, lambda: scale(x, "tenfold"))
    expect(torch.equal(result, x * 10), "the call ran the wrong graph and returned wrong values")


def graph_break_beside_fullgraph() -> None:
    """A graph break during a fullgraph=True call."""
    gate, backend, x = Gate(), Backend(), torch.ones(3)
    whole = torch.compile(lambda x: x.sin(), backend=Backend(running=gate), fullgraph=True)
    whole(x)
    race(lambda: whole(x), gate, lambda: torch.compile(with_graph_break, backend=backend)(x))
    expect(backend.runs == 2, "the code after the graph break ran eagerly")


def triton_tuning_beside_launch() -> None:
    """A Triton launch while the kernel is tuned."""

    def fill(out: torch.Tensor, n: int, BLOCK: int) -> None:
        gate()
        out.fill_(n)

    gate, kernel, a, b = Gate(), HostKernel(fill).tuned(), torch.zeros(1), torch.zeros(1)
    kernel.run(b, 1)
    race(lambda: kernel.run(a, 2), gate, lambda: kernel.run(b, 1))
    expect((a.item(), b.item()) == (2, 1), "a launch wrote another's value")


RACES = (
    warm_call_beside_compile,
    eager_module_beside_trace,
    overlapping_traces,
    cold_start,
    first_backward,
    random_numbers_beside_compile,
    seeded_threads,
    checkpoint_beside_draws,
    setting_beside_compile,
    config_in_threads,
    stance_block_beside_call,
    graph_break_beside_fullgraph,
    triton_tuning_beside_launch,
)
