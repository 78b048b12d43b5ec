"""The logic of the CUDA graph patches, with the driver's part stood in for. test_gpu.py has the rest."""

import gc
import weakref

import pytest
import torch

import torch_threadsafe
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._patches.cuda_capture import RandomOperators
from torch_threadsafe._primitives import capture

from .support import cured_by, isolated, on_autograd_thread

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


@cured_by("cudagraph_trees", "another thread's graph")
def test_each_thread_records_its_own_graph_and_gives_it_back():
    gc.disable()
    function = graphed(Graph)
    mine = function([X])
    assert function([X]) is mine
    assert on_autograd_thread(lambda: function([X])) is mine
    theirs = Worker(lambda: weakref.ref(function([X]))).result()
    assert theirs() is not mine, "it replayed another thread's graph"
    assert theirs() is None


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


@isolated()
def test_every_thread_has_a_tree_which_autograds_threads_share():
    from torch._inductor.cudagraph_trees import get_container

    own, in_backward = Worker(
        lambda: (get_container(0), on_autograd_thread(lambda: get_container(0)))
    ).result()
    assert own is in_backward is not get_container(0)


@isolated()
def test_call_that_cannot_get_its_turn_runs_without_a_graph_and_says_so():
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    capture.PATIENCE_SECONDS, gate = 0.01, Gate()
    function = graphed(lambda: CUDAGraphTreeManager(0))
    gate.hold(lambda: (capture.recording.acquire(), gate()))
    with pytest.warns(torch_threadsafe.ThreadSafetyWarning, match="without one"):
        assert function([X]) == "no graph"
    assert torch_threadsafe.stats()["cudagraph_fallbacks"] == 1


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@cured_by("cuda_capture", "during the capture")
def test_synchronise_waits_for_a_capture():
    gate, events = Gate(), []
    skipped = torch_threadsafe.status()["cuda_capture"].state == "skipped"
    torch_threadsafe.uninstall()
    torch._C._cuda_synchronize = lambda: events.append("synchronise")
    torch.cuda.synchronize = lambda: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.current_stream = lambda: torch.cuda

    class Recorder:
        def capture_begin(self):
            events.append("begin")

        def capture_end(self):
            events.append("end")

        replay = capture_end

    torch.cuda.graphs.CUDAGraph, graph = Recorder, Recorder()
    torch_threadsafe.install(skip=["cuda_capture"] * skipped)

    def record():
        graph.capture_begin()
        gate()
        graph.capture_end()

    race(record, gate, lambda: torch._C._cuda_synchronize(), may_wait=True)
    assert events == ["begin", "end", "synchronise"], "it synchronised during the capture"


@isolated()
def test_random_operators_pause_at_the_gate_and_are_otherwise_unchanged():
    def draw():
        torch.manual_seed(0)
        compiled = torch.compile(lambda x: torch.nn.functional.dropout(x), backend="aot_eager")
        own = torch.Generator().manual_seed(1)
        return [torch.randn(3), torch.randint(9, (3,), generator=own), torch.randperm(3), compiled(X)]

    want, operators = draw(), RandomOperators("CPU")
    operators.pass_through_gate()
    torch.compiler.reset()
    assert all(map(torch.equal, draw(), want))
    capture.gate.close()
    assert torch.rand(1) < 1  # the capturing thread may
    drawing = Worker(lambda: torch.nn.functional.dropout(X))
    assert not drawing.settle(or_stalls=True)
    assert Worker(lambda: X.sum()).result() == 3
    capture.gate.open()
    assert drawing.result().shape == X.shape


@isolated()
def test_gate_closes_only_when_those_inside_have_left():
    gate, order = Gate(), []

    def nested_call():
        with capture.gate:
            gate()
            with capture.gate:
                order.append("inside")

    race(nested_call, gate, lambda: (capture.gate.close(), order.append("closed")), may_wait=True)
    assert order == ["inside", "closed"]
