"""TorchScript, ONNX export, and compiles in unusual surroundings."""

import collections
import inspect
import io
import threading
from concurrent.futures import thread as executors

import torch
from torch.jit._script import script  # torch 2.16 has no public name for it

from torch_threadsafe._check.harness import Gate, race
from torch_threadsafe._check.races import Backend, Net

from .support import as_on_stock, cured_by

X = torch.ones(3)


@cured_by("torchscript.script", "overlapped")
def test_scripting_takes_turns():
    class Slow(torch.nn.Linear):
        def __prepare_scriptable__(self):
            gate()
            order.append("first")
            return self

    def second():
        scripted = script(layer)
        order.append("second")
        return scripted

    gate, order, layer = Gate(), [], torch.nn.Linear(3, 3)
    _, scripted = race(lambda: script(Slow(3, 3)), gate, second, may_wait=True)
    assert order == ["first", "second"], "the compilations overlapped"
    assert torch.equal(scripted(X), layer(X))


@as_on_stock
def test_scripted_class_finds_its_callers_names():
    def double(x: int) -> int:
        return 2 * x

    @script
    class Doubled:
        def __init__(self, x: int):
            self.value = double(x)

    assert Doubled(2).value == 4


@cured_by("torchscript.trace", "lost its submodules")
def test_traces_take_turns():
    def trace(gate):
        return torch.jit._trace.trace(Net(gate), X, check_trace=False)

    gates = Gate(), Gate()
    for traced in race(lambda: trace(gates[0]), gates[0], lambda: trace(gates[1]), gates[1], may_wait=True):
        assert traced.code.count(").forward(") == 2, "the trace lost its submodules"


@cured_by("torchscript.onnx", "another thread's export")
def test_onnx_exports_take_turns():
    """Each export is given up inside the model, before it would need the onnx package."""

    def export(pause):
        def look():
            pause()
            raise InterruptedError(torch.onnx.is_in_onnx_export())

        try:
            torch.onnx.export(Net(look), (X,), io.BytesIO(), dynamo=False)
        except InterruptedError as error:
            return error.args[0]

    gate = Gate()
    assert not race(lambda: export(gate), gate, torch.onnx.is_in_onnx_export)[1], "in another thread's export"
    gate = Gate()
    assert race(lambda: export(gate), gate, lambda: export(int), may_wait=True) == (True, True)


@cured_by("changing_dicts", "during iteration")
def test_compile_reads_a_dict_that_grows():
    def scale(table, x):
        table["used"] = True
        return x * table["scale"]

    def slowly(value):
        if type(value) is str and value == "scale":
            gate()
        return is_literal(value)

    constants = torch._dynamo.variables.ConstantVariable
    is_literal, constants.is_literal = constants.is_literal, staticmethod(slowly)
    for kind in (dict, collections.OrderedDict):
        gate, table, compiled = Gate(), kind(scale=3, other=0), torch.compile(scale, backend="eager")
        result, _ = race(lambda: compiled(table, X), gate, lambda: table.update(request=1))  # noqa: B023
        assert result.tolist() == [3] * 3 and table["used"] and table["scale"] == 3


@cured_by("isolated_regions", "compiled again")
def test_overlapping_isolated_calls_stay_warm():
    def step(x, pause):
        x = x + 1
        pause()
        return x * 2

    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    backend, gates, options = Backend(), (Gate(), Gate()), {"isolate_recompiles": True} if can_isolate else {}
    pauses = [torch.compiler.disable(lambda gate=gate: gate()) for gate in gates]
    one, two = (torch.compile(step, backend=backend, **options) for _ in gates)
    calls = lambda: one(X, pauses[0]), lambda: two(X, pauses[1])
    assert [call().sum() for call in calls] == [12, 12]
    warm = backend.compiles
    race(calls[0], gates[0], calls[1], gates[1])
    assert backend.compiles == warm, "a warm graph was compiled again"


@cured_by("late_compiles", "after interpreter shutdown")
def test_kernels_are_built_after_the_main_thread_has_ended():
    from torch._inductor.async_compile import AsyncCompile

    torch._inductor.config.compile_threads = 2
    threading._SHUTTING_DOWN = True  # the two things that Python does at the end of the main thread
    executors._python_exit()
    lock = threading.Lock()
    with lock:  # as Inductor holds the lock on the kernel's file
        future = AsyncCompile.submit(lambda: lock.acquire(blocking=False))
    assert future.result() and future.result()
    assert not AsyncCompile.use_process_pool()
