"""The logic of the CUDA graph patches, with the driver's part stood in for. test_gpu*.py have the rest."""

import contextlib
import functools
import gc
import importlib
import os
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import torch_threadsafe
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._core import context
from torch_threadsafe._patches.cuda_graphs import capture, turns
from torch_threadsafe._patches.cuda_graphs import streams as cudagraph_streams
from torch_threadsafe._patches.groundwork import draws

from .support import TORCH, cured_by, isolated, on_autograd_thread

X = torch.ones(3)


def graphed(record):
    """A function as Inductor wraps it. `record()` makes what stands in for a thread's graph."""
    from torch._inductor import cudagraph_trees as trees

    def cudagraphify(model, inputs, *args, **kwargs):
        graph = record()
        return (lambda inputs: graph), graph

    trees.cudagraphify = cudagraphify
    return trees.cudagraphify_impl(lambda inputs: "no graph", [X], (), device_index=0, is_backward=False)


class Graph:
    pass


@cured_by("cudagraph_trees.own_graphs", "another thread's graph")
def test_each_thread_records_its_own_graph_and_gives_it_back():
    gc.disable()
    function = graphed(Graph)
    mine = function([X])
    assert function([X]) is mine
    assert on_autograd_thread(lambda: function([X])) is mine
    theirs = Worker(lambda: weakref.ref(function([X]))).result()
    assert theirs() is not mine, "it replayed another thread's graph"
    assert theirs() is None


@cured_by("cudagraph_trees.own_plain_graphs", "another thread's graph", installed=False)
def test_each_thread_records_its_own_graph_without_trees():
    from torch._inductor import compile_fx

    def cudagraphify_impl(model, inputs, static_input_idxs=()):
        graph = Graph()
        return lambda inputs: graph

    compile_fx.cudagraphify_impl = cudagraphify_impl
    torch_threadsafe.install()
    importlib.import_module("torch._inductor.cudagraph_trees")
    function = compile_fx.cudagraphify_impl(None, [X])
    assert function([X]) is function([X])
    assert Worker(lambda: function([X])).result() is not function([X]), "it replayed another thread's graph"


@pytest.mark.skipif(TORCH >= (2, 16), reason="this torch finds the tree at run time")
@cured_by("cudagraph_trees.backward_without_graph", "the compiling thread's", installed=False)
def test_backward_without_a_graph_tells_its_callers_tree():
    from torch._inductor import cudagraph_trees as trees
    from torch._inductor.output_code import maybe_handle_backward_generation

    def get_manager(device_index, create_if_none_exists=True):
        owner = threading.get_ident()
        return SimpleNamespace(set_to_running_backward=lambda: told.append(owner))

    told, trees.get_manager = [], get_manager
    torch_threadsafe.install()
    graph = SimpleNamespace(current_callable=len, fx_kwargs={"is_backward": True})
    maybe_handle_backward_generation(graph, SimpleNamespace(value=0))
    caller = Worker(lambda: graph.current_callable([]))
    caller.result()
    assert told == [caller.ident], "it told the compiling thread's tree"


@pytest.mark.skipif(TORCH > (2, 11), reason="this torch holds a reference to what it stashes")
@cured_by("cudagraph_trees.importing_thread", "lost a reference|died", fresh=True)
def test_thread_that_imported_the_trees_can_end():
    assert_importer_loses_no_reference(Worker(import_trees))


@pytest.mark.skipif(TORCH > (2, 11), reason="this torch holds a reference to what it stashes")
@cured_by("cudagraph_trees.importing_thread", "lost a reference|died", fresh=True, installed=False)
def test_thread_that_imported_the_trees_before_install_can_end():
    gate = Gate()
    importer = gate.hold(lambda: (import_trees(), gate())[0])
    torch_threadsafe.install()
    gate.open()
    assert_importer_loses_no_reference(importer)


def import_trees():
    from torch._inductor.cudagraph_trees import local

    return [getattr(local, "tree_manager_containers", {})] * 3


def assert_importer_loses_no_reference(importer):
    held, deadline = importer.result(), time.monotonic() + 60
    while os.path.exists(f"/proc/self/task/{importer.native_id}") and time.monotonic() < deadline:
        time.sleep(0.01)
    control = [{}] * 3
    assert sys.getrefcount(held[0]) == sys.getrefcount(control[0]), "it lost a reference"


@cured_by("cudagraph_trees.warm_up_again", "recorded cold", installed=False)
def test_a_thread_records_only_what_has_run_on_it():
    from torch._inductor import cudagraph_trees as trees

    def record_function(self, new_inputs, function_id):
        steps.append("record")

    steps, trees.CUDAGraphTreeManager.record_function = [], record_function
    torch_threadsafe.install()
    torch.random.fork_rng = lambda devices: contextlib.nullcontext()
    tree = object.__new__(trees.CUDAGraphTreeManager)
    tree.ids_to_funcs = {
        name: SimpleNamespace(mutated_input_idxs=mutated, model=lambda inputs: steps.append("rehearse"))
        for name, mutated in (("pure", []), ("mutating", [0]))
    }
    tree.id_to_mode, tree.device_index = dict.fromkeys(tree.ids_to_funcs, trees.CompilationMode.INFERENCE), 0
    tree.run_eager, tree._threadsafe_warmed_elsewhere = (
        lambda *_: steps.append("warm up"),
        {"pure", "mutating"},
    )
    for function in ("pure", "pure", "mutating", "mutating"):
        tree.record_function([X], function)
    assert steps == ["rehearse", "record", "record", "warm up", "record"], "it was recorded cold"


@isolated()
def test_graphs_go_with_their_function():
    gc.disable()
    function = graphed(Graph)
    graph = weakref.ref(function([X]))
    assert graph() is not None
    del function
    assert graph() is None


@isolated()
def test_autograds_thread_is_no_second_thread():
    assert on_autograd_thread(context.here) is context.here()
    assert not context.is_threaded()
    assert Worker(lambda: on_autograd_thread(context.here)).result() is not context.here()
    assert context.is_threaded()


def bare_tree():
    """A tree as far as the choice of its stream."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    device = torch.device("cuda", 0)
    cudagraph_streams._new_stream = lambda device: SimpleNamespace(device=device, cuda_stream=object())
    torch.cuda.graph_pool_handle = object
    tree = object.__new__(CUDAGraphTreeManager)
    tree.stream, tree.roots = SimpleNamespace(device=device, cuda_stream="in rotation"), {}
    return tree


@cured_by("cudagraph_streams.own_stream", "share a stream")
def test_trees_have_their_own_streams_and_hand_them_on_with_the_handle():
    first, second = bare_tree(), bare_tree()
    streams = [first.stream.cuda_stream, second.stream.cuda_stream]
    assert len({*streams, "in rotation"}) == 3, "they share a stream"
    first._threadsafe_lane.handles, second._threadsafe_lane.handles = {1}, {2}
    del first, second
    torch.cuda.default_stream, torch.cuda.stream = lambda device: None, contextlib.nullcontext

    def stream_of_a_thread_with(handle):
        torch.cuda.current_blas_handle = lambda: handle
        return bare_tree().stream.cuda_stream

    assert [stream_of_a_thread_with(handle) for handle in (2, 1, 2)] == [streams[1], streams[0], streams[1]]
    assert stream_of_a_thread_with(3) not in streams


@cured_by("cudagraph_streams.hold_inputs cudagraph_streams.workspaces", "AssertionError", installed=False)
def test_warm_up_in_company_holds_its_inputs_and_frees_no_workspace():
    from torch._inductor import cudagraph_trees as trees

    events, segments = [], []

    def run_eager(self, new_inputs, function_id):
        storage = StorageWeakRef(new_inputs.pop().untyped_storage())
        with getattr(trees, "tree_backend", trees).clear_cublas_manager():
            events.append("input freed" if storage.expired() else "input held")
            segments.append({"stream": function_id})

    def warm_up(stream=None):
        events.clear()
        tree.run_eager([X + 1], stream or tree.stream.cuda_stream)
        return events

    os.environ["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
    trees.CUDAGraphTreeManager.run_eager = run_eager
    torch._C._cuda_clearCublasWorkspaces = lambda: events.append("clear")
    torch.cuda.memory_snapshot = lambda pool, include_traces: segments
    torch_threadsafe.install()
    tree = bare_tree()
    tree.current_node = tree.cuda_graphs_thread_pool = None
    tree._threadsafe_lane.provide_workspaces = lambda: events.append("provide")
    assert warm_up() == ["clear", "input freed", "clear"]  # alone, as on stock torch
    capture.programs_graphs.add(own := Graph())
    assert warm_up() == ["provide", "input freed"]
    del own
    assert warm_up() == ["clear", "input freed", "clear"]
    assert Worker(warm_up).result() == ["provide", "input held"]
    with pytest.warns(torch_threadsafe.ThreadSafetyWarning, match="streams of its own"):
        assert Worker(lambda: warm_up("another")).result() == ["provide", "input held", "clear"]
    assert Worker(warm_up).result() == ["clear", "input held", "clear"]


@cured_by("cudagraph_steps", "ended by another")
def test_steps_are_counted_for_each_thread():
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    step, compiled = CUDAGraphTreeManager.get_curr_generation, torch.compile(lambda x: x + 1, backend="eager")
    torch.compiler.reset()
    for begin_step in (lambda: compiled(X), torch.compiler.cudagraph_mark_step_begin):
        before = step()
        Worker(begin_step).result()
        assert step() == before, "the step was ended by another thread"
        begin_step()
        assert on_autograd_thread(step) == step() != before


@cured_by("cudagraph_trees.own_tree", "AssertionError")
def test_every_thread_has_a_tree_which_autograds_threads_share():
    from torch._inductor.cudagraph_trees import get_container

    own, in_backward = Worker(
        lambda: (get_container(0), on_autograd_thread(lambda: get_container(0)))
    ).result()
    assert own is in_backward is not get_container(0)


@isolated()
def test_call_that_cannot_get_its_turn_runs_without_a_graph_and_says_so():
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    turns.PATIENCE_SECONDS, gate = 0.01, Gate()
    function = graphed(lambda: CUDAGraphTreeManager(0))
    gate.hold(lambda: (turns.recording.acquire(), gate()))
    with pytest.warns(torch_threadsafe.ThreadSafetyWarning, match="without one"):
        assert function([X]) == "no graph"
    assert torch_threadsafe.stats()["cudagraph_fallbacks"] == 1


@isolated(installed=False)
def test_call_that_has_changed_the_allocator_waits_for_its_turn():
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager as Tree

    Tree.apply_checkpoint_execution_state_in_allocator = lambda self: None
    Tree.record_function = lambda self, new_inputs, function_id: Graph()
    torch_threadsafe.install(only="cudagraph_trees")
    turns.PATIENCE_SECONDS, gate, tree = 0.01, Gate(), object.__new__(Tree)

    def record():
        tree.apply_checkpoint_execution_state_in_allocator()
        gate()
        return tree.record_function([X], 0)

    call = gate.hold(lambda: graphed(record)([X]))
    with turns.recording:
        gate.open()
        call.join(0.5)
    assert isinstance(call.result(), Graph)


@cured_by("reset.recordings", "AssertionError")
def test_reset_waits_for_a_recording():
    from torch._dynamo.callback import CallbackTrigger, callback_handler

    gate = Gate()

    def record():
        with turns.recording, callback_handler.install_callbacks(CallbackTrigger.CUDAGRAPH_RECORDING, "0"):
            gate()

    race(record, gate, torch.compiler.reset, may_wait=True)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@cured_by("cuda_capture", "during the capture", installed=False)
def test_synchronise_waits_for_a_capture():
    torch._C._cuda_synchronize = lambda: events.append("synchronise")
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.current_stream = lambda: torch.cuda

    class Recorder:
        def capture_begin(self, *pool_and_mode):
            events.append("begin")

        def capture_end(self):
            events.append("end")

        replay = capture_end_pre = capture_end

    torch.cuda.graphs.CUDAGraph, graph = Recorder, Recorder()
    torch_threadsafe.install()

    def record(end):
        graph.capture_begin()
        gate()
        end()

    for end in (graph.capture_end, graph.capture_end_pre):  # The second is how torch 2.16 abandons a capture.
        gate, events = Gate(), []
        race(functools.partial(record, end), gate, lambda: torch._C._cuda_synchronize(), may_wait=True)
        assert events == ["begin", "end", "synchronise"], "it synchronised during the capture"
    assert list(capture.programs_graphs) == [graph]


@isolated()
def test_random_operators_pause_at_the_gate_and_are_otherwise_unchanged():
    def draw():
        torch.manual_seed(0)
        compiled = torch.compile(lambda x: torch.nn.functional.dropout(x), backend="aot_eager")
        own = torch.Generator().manual_seed(1)
        return [torch.randn(3), torch.randint(9, (3,), generator=own), torch.randperm(3), compiled(X)]

    class Gated:
        """Stands for the CPU's generator, and passes the gate as CUDA's draws do."""

        real = torch.default_generator

        def draw(self, function, args, kwargs):
            return turns.gate.run(None, function, *args, **kwargs)

    want, draws.Cpu.generator = draw(), Gated()
    draws.intercept()
    torch.compiler.reset()
    assert all(map(torch.equal, draw(), want))
    capturing = turns.gate.enter(object())
    assert torch.rand(1) < 1  # the capturing thread may
    drawing = Worker(lambda: torch.nn.functional.dropout(X))
    assert not drawing.settle(or_stalls=True)
    assert Worker(lambda: X.sum()).result() == 3
    capturing.leave()
    assert drawing.result().shape == X.shape


@isolated()
def test_gate_closes_only_when_those_inside_have_left():
    gate, order = Gate(), []

    def inside():
        gate()
        turns.gate.run(None, order.append, "inside")

    def capture():
        turns.gate.run(object(), order.append, "closed")

    race(lambda: turns.gate.run(None, inside), gate, capture, may_wait=True)
    assert order == ["inside", "closed"]


@isolated()
def test_a_draw_waits_for_no_other_devices():
    gate = Gate()
    torch.cuda.default_generators = [torch.Generator(), torch.Generator()]
    drawing = gate.hold(lambda: draws.draw_on_cuda(0, gate))
    assert Worker(lambda: draws.draw_on_cuda(1, lambda: "drawn")).result() == "drawn"
    waiting = Worker(lambda: draws.draw_on_cuda(0, lambda: "drawn"))
    assert not waiting.settle(or_stalls=True)
    gate.open()
    assert (drawing.result(), waiting.result()) == (None, "drawn")
