"""Races round Dynamo's cache and its lock."""

import ctypes
import faulthandler
import gc
import importlib
import pickle
import sys
import tempfile
import threading
import types
import weakref
from pathlib import Path

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._traceback import CapturedTraceback

import torch_threadsafe
from torch_threadsafe._check import races
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Backend, compile_held_in_backend, with_graph_break

from .support import FREE_THREADED, TORCH, as_on_stock, cured_by, isolated, waits_for_the_compile_lock

X = torch.ones(3)


@cured_by("compile_lock.own_backward_passes groundwork.share_lock", "would wait for autograd")
def test_holder_runs_its_own_backward_passes():
    def backward():
        x = torch.ones((), requires_grad=True)
        x.register_hook(lambda _: seen.append(torch._C._is_multithreading_enabled()))
        x.backward()

    seen = []
    torch.compile(lambda x: x + 1, backend=Backend(backward))(X)
    with torch._dynamo.convert_frame.compile_lock:
        backward()
    backward()
    assert seen == [False, False, True], "the holder would wait for autograd's device thread"


@cured_by("imports.lend_to_importers", "hung")
def test_module_that_compiles_at_import_beside_compile_that_imports_it():
    gate, folder = Gate(), tempfile.TemporaryDirectory()
    sys.modules["hooks"] = types.SimpleNamespace(gate=gate)
    Path(folder.name, "warms_up.py").write_text(
        "import hooks, torch\nhooks.gate()\n"
        "SCALE = torch.compile(lambda x: x * 3, backend='eager')(torch.ones(()))"
    )
    sys.path.insert(0, folder.name)

    def scaled(x):
        import warms_up

        return x * warms_up.SCALE

    importer = gate.hold(lambda: importlib.import_module("warms_up"))
    compiler = Worker(lambda: torch.compile(scaled, backend="eager")(X))
    compiler.settle(or_stalls=True)
    gate.open()
    importer.result(5)
    assert torch.equal(compiler.result(), X * 3)


@cured_by("compile_once cache_miss.intercept", r"compiled \d+ times")
def test_cold_start():
    races.cold_start()
    stats = torch_threadsafe.stats()
    assert (stats["compiles"], stats["duplicates_avoided"], stats["lock_waits"]) == (2, 11, 11)
    assert stats["seconds_waited"] > 0


@cured_by("compile_once", "3 compiles, 2 effects")
def test_code_after_a_graph_break_is_compiled_once_and_effects_happen_once():
    gate, effects = Gate(), []
    backend = Backend(lambda: backend.compiles == 2 and gate())

    @torch.compiler.disable
    def effect():
        effects.append(1)

    def function(x):
        x = x + 1
        effect()
        return x * 2

    compiled = torch.compile(function, backend=backend)
    results = race(lambda: compiled(X), gate, lambda: compiled(X), may_wait=True)
    assert [r.tolist() for r in results] == [[4, 4, 4]] * 2
    assert (backend.compiles, len(effects)) == (2, 2), f"{backend.compiles} compiles, {len(effects)} effects"


@isolated()
def test_waiter_does_not_take_another_backends_graph_or_another_shapes():
    def function(x):
        return x * x.shape[0]

    gate, other = Gate(), Backend()
    own = Backend(gate)
    compiled = torch.compile(function, backend=own, dynamic=False)
    first = gate.hold(lambda: compiled(X))
    waiters = (
        Worker(lambda: compiled(torch.ones(4))),
        Worker(lambda: torch.compile(function, backend=other)(X)),
    )
    waiters[1].settle(or_stalls=True)
    gate.open()
    assert [worker.result()[0] for worker in (first, *waiters)] == [3, 4, 3]
    assert (own.compiles, other.compiles) == (2, 1)


@cured_by("placeholders.hide_from_regions placeholders.hide_from_linked_lists", "compiled|eagerly|Error")
def test_duplicates_that_were_avoided_do_not_count_against_the_recompile_limit():
    torch._dynamo.config.accumulated_recompile_limit = 3
    races.cold_start()


@cured_by("lazy_backward", "compiled 2 times")
def test_first_backward():
    races.first_backward()


def boxed(backend):
    return lambda graph, inputs: make_boxed_func(backend(graph, inputs))


@isolated(installed=False)
def test_backward_of_a_forward_from_before_install_compiles_under_the_lock_and_runs_outside_it():
    held = []

    def note():
        held.append(torch._dynamo.convert_frame.compile_lock._is_owned())

    backend = aot_autograd(fw_compiler=boxed(Backend()), bw_compiler=boxed(Backend(note, note)))
    loss = torch.compile(lambda x: x.sin().sum(), backend=backend)(torch.ones(3, requires_grad=True))
    torch_threadsafe.install()
    loss.backward()
    assert held == [True, False]


@cured_by("warm_lookups", "had to wait")
def test_hit_does_not_hide_an_entry_from_a_lookup_in_progress():
    gates, backend, busy = (Gate(), Gate()), Backend(), Gate()
    compiled = torch.compile(lambda x: x + 1 if x.shape[0] > 10 else x - 1, backend=backend, dynamic=True)
    compiled(X)
    compiled(torch.ones(20))  # its entry comes first, and X fails its guard

    def paused_in_guard(gate):
        def pause(frame, event, argument):
            if event == "call" and frame.f_code.co_name == "guard":
                gate()

        torch._dynamo.eval_frame.skip_code(pause.__code__)
        sys.setprofile(pause)
        return compiled(X)

    busy.hold(compile_held_in_backend(busy))  # so that a miss has to wait
    first = gates[0].hold(lambda: paused_in_guard(gates[0]))
    second = Worker(lambda: paused_in_guard(gates[1]))
    second.settle(gates[1], or_stalls=True)  # an entry's guards admit one thread at a time
    gates[0].open()
    first.join(3)  # a hit on the other entry, while the second thread is still at this one
    gates[1].open()
    second.join(3)
    assert not first.is_alive() and not second.is_alive(), "a warm call had to wait"
    assert torch.equal(first.result(), X - 1) and torch.equal(second.result(), X - 1)


@cured_by("fullgraph", "ran eagerly")
def test_graph_break_beside_fullgraph():
    races.graph_break_beside_fullgraph()


@isolated()
def test_overlapping_fullgraph_calls():
    gates = Gate(), Gate()
    warm = torch.compile(lambda x: x.sin(), backend=Backend(running=gates[0]), fullgraph=True)
    cold = torch.compile(lambda x: x.cos(), backend=Backend(gates[1]), fullgraph=True)
    warm(X)
    assert torch.equal(race(lambda: warm(X), gates[0], lambda: cold(X), gates[1])[1], X.cos())


@pytest.mark.skipif(TORCH < (2, 13), reason="this torch has no such check")
@as_on_stock
def test_fullgraph_still_reports_that_nothing_was_compiled():
    compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(disable=True), pytest.raises(RuntimeError, match="no compiled frames"):
        compiled(X)
    with pytest.raises(RuntimeError, match="no compiled frames"):  # now from the frame's stored verdict
        compiled(X)


@as_on_stock
def test_fullgraph_still_keeps_dynamo_off_what_compiled_code_calls():
    class Doubling:
        def __del__(self):
            doubled.append(self.x * 2)

    def replace(box, x):
        box.item = x + 1  # the compiled bytecode does this, and so runs __del__

    doubled, backend, box = [], Backend(), type("Box", (), {})()
    compiled = torch.compile(replace, backend=backend, fullgraph=True)
    box.item = None
    compiled(box, X)
    box.item = Doubling()
    box.item.x = X
    compiled(box, X)
    assert (backend.compiles, len(doubled)) == (1, 1), (backend.compiles, doubled)


@cured_by("reset.backends", "changed size")
def test_torch_compile_called_during_a_reset():
    gate, backend = Gate(), Backend()
    backend.reset = gate
    torch.compile(lambda x: x + 1, backend=backend)
    _, compiled = race(torch.compiler.reset, gate, lambda: torch.compile(lambda x: x + 2, backend=Backend()))
    assert compiled(X)[0] == 3


@cured_by("reset.free_when_idle", "died|Error")
def test_reset_while_a_thread_waits_to_recompile():
    ctypes.CDLL(None).mallopt(-6, 165)  # glibc overwrites freed memory, so that reading it shows
    gate, backend = Gate(), Backend()
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    compiled(X)

    def reset():
        with torch._dynamo.convert_frame.compile_lock:
            gate()
            torch.compiler.reset()

    race(reset, gate, lambda: [compiled(X.double()), compiled(X.half())], may_wait=True)
    compiled(X)
    assert backend.compiles == 4  # the first graph really was forgotten


@isolated()
def test_resets_beside_a_running_call_do_not_use_up_the_recompile_limit():
    gate, backend = Gate(), Backend()
    running = gate.hold(lambda: torch.compile(with_graph_break, backend=Backend(running=gate))(X))
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    for _ in range(12):
        compiled(X)
        torch.compiler.reset()
    gate.open()
    assert running.result().tolist() == [4, 4, 4]
    assert (backend.compiles, backend.runs) == (12, 12), vars(backend)


@isolated()
def test_reset_between_a_compiles_end_and_the_filing_of_its_result():
    def linger(frame, event, argument):
        if event == "return" and frame.f_code.co_name == "_on_miss":
            gate()

    gate, backend = Gate(), Backend(lambda: sys.setprofile(linger))
    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=False)
    race(lambda: compiled(X), gate, torch.compiler.reset)
    assert Worker(lambda: compiled(torch.ones(4))).result().tolist() == [2] * 4


@cured_by("device_guard", "died", where=TORCH == (2, 11) and not torch.cuda.is_available(), fresh=True)
def test_compile_after_the_compiling_thread_has_ended():
    threading.stack_size(64 << 20)  # too large to be cached, so it is unmapped with the thread's storage
    for size in range(2, 6):
        compiled = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
        assert Worker(lambda: compiled(torch.ones(size)).sum()).result() == 2 * size  # noqa: B023
        Worker(lambda: threading.Event().wait(0.2)).result()
    assert torch.compile(lambda x: x * 3, backend="eager")(X).sum() == 9


@cured_by("fx_patches.spare_compiles", "had to wait")
def test_warm_calls_do_not_wait_for_a_compile():
    """Among them those whose guards watch what a trace patches."""

    class Layer(torch.nn.Linear):
        def __call__(self, x):
            return super().__call__(x)

    @torch.compiler.disable(recursive=False)
    def plain(x):
        return x + 1

    gate, layer = Gate(), Layer(3, 3)
    functions = [lambda x: layer(x), lambda x: fx_leaf(x), lambda x: plain(x * 2), with_graph_break]
    warm = [torch.compile(function, backend="eager") for function in functions]
    before = [function(X) for function in warm]
    gate.hold(races.compile_held_in_trace(gate))
    caller = Worker(lambda: [function(X) for function in warm])
    assert not waits_for_the_compile_lock(caller), "a warm call had to wait"
    assert all(map(torch.equal, before, caller.result()))


@torch.fx.wrap
def fx_leaf(x):
    return x + 2


@cured_by("tracebacks.keep_older", "was freed", installed=False)
def test_stack_from_before_install_never_frees_its_code():
    code = compile("CapturedTraceback.extract()", "<generated>", "eval")
    stack, code = eval(code, globals()), weakref.ref(code)
    torch_threadsafe.install()
    del stack
    CapturedTraceback.extract()  # torch lets go of dropped stacks' code here
    gc.collect()
    assert code() is not None, "it was freed under torch's mutex"


@cured_by("tracebacks.hold_code", "the process died", where=not FREE_THREADED)
def test_stack_is_captured_while_another_thread_drops_one():
    gate, watchers = Gate(), []

    def capture_and_drop():  # Without the GIL, an object is freed by the thread that made it.
        code = compile("CapturedTraceback.extract()", "<generated>", "eval")
        stacks = [eval(code, globals())]
        watchers.append(weakref.ref(code, lambda _: gate()))
        del code
        stacks.clear()
        gc.collect()  # And only a collection frees code there.

    dropping = gate.hold(capture_and_drop)
    faulthandler.dump_traceback_later(10, exit=True)  # no Python thread can report a freeze
    stack = CapturedTraceback.extract()
    gate.open()
    dropping.result()
    assert watchers[0]() is None
    assert stack.summary()[-1].name == "test_stack_is_captured_while_another_thread_drops_one"
    assert type(pickle.loads(pickle.dumps(stack))) is CapturedTraceback
