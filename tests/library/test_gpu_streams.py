"""What a recording must leave alone on a real GPU: other threads' streams, tensors and cuBLAS workspaces."""

import threading

import pytest
import torch

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race

from .support import TORCH, cured_by, together
from .test_gpu import count_replays, mlp, on_gpu

pytestmark = pytest.mark.gpu


def graphed(body):
    """`body(inputs)` under a tree of graphs. Its first call warms up, its second records."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl

    options = {"device_index": 0, "is_backward": False, "is_inference": True, "stack_traces": [None]}
    function = cudagraphify_impl(lambda inputs: [body(inputs)], [], (), **options)

    def call(make_input):
        torch.compiler.cudagraph_mark_step_begin()
        return function([make_input()])[0].clone()

    return call


def ones():
    return torch.ones(256, 256, device="cuda")


def allocated():
    blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
    return {block["address"] for block in blocks if block["state"] == "active_allocated"}


@cured_by("cudagraph_streams", "workspace was freed", where=TORCH < (2, 15), fresh=True)
def test_recording_leaves_other_threads_workspaces_alone():
    gate, weight = Gate(), ones()
    linear = graphed(lambda inputs: torch.nn.functional.linear(inputs.pop(), weight, weight[0]))

    def multiply():
        before = allocated()
        torch.cuda.current_blas_handle()  # a matrix product's first half: it has its workspace now
        workspace = allocated() - before
        assert workspace or TORCH >= (2, 15)
        gate()
        assert workspace <= allocated(), "its workspace was freed"

    _, products = race(multiply, gate, lambda: [linear(ones) for _ in range(3)])
    assert all(product.eq(257).all() for product in products)


@on_gpu
def test_graphs_keep_their_workspace_when_the_program_frees_all():
    model = torch.nn.Linear(4096, 8, device="cuda").requires_grad_(False)  # a long sum is split, in there
    x = torch.randn(32, 4096, device="cuda")
    linear, want = graphed(lambda inputs: model(inputs.pop())), model(x)

    def serve():
        for _ in range(3):
            linear(lambda: x)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.testing.assert_close(linear(lambda: x), want)

    Worker(serve).result()


@cured_by("cudagraph_streams", "input was overwritten", fresh=True)
def test_input_outlasts_the_warm_up_that_reads_it():
    gate = Gate()

    def double(inputs):
        torch.cuda._sleep(2 * 10**9)  # clock cycles, for which the tree's stream lags behind
        doubled = inputs.pop() * 2
        gate()
        return doubled

    def scribble():
        return [torch.full((256, 256), 7.0, device="cuda") for _ in range(4)]

    scribble()[0] * 2  # loading a kernel would wait for the device
    doubled, _ = race(lambda: graphed(double)(ones), gate, scribble)
    assert doubled.eq(2).all(), "its input was overwritten"


@cured_by("cudagraph_streams", "was captured", fresh=True)
def test_no_other_thread_is_handed_the_stream_of_a_capture():
    gate = Gate()

    def double(inputs):
        if torch.cuda.is_current_stream_capturing():
            gate()
        return inputs.pop() * 2

    def serve_requests():
        for _ in range(64):
            with torch.cuda.stream(torch.cuda.Stream()):
                assert not torch.cuda.is_current_stream_capturing(), "a request's work was captured"
                assert ones().sum() == 256 * 256

    function = graphed(double)
    results, _ = race(lambda: [function(ones) for _ in range(3)], gate, serve_requests)
    assert all(result.eq(2).all() for result in results)


@on_gpu
def test_function_with_a_stream_of_its_own_is_graphed_with_a_warning():
    side, replays = torch.cuda.Stream(), count_replays()

    def square(inputs):
        x = inputs.pop()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            product = x @ x
        torch.cuda.current_stream().wait_stream(side)
        return product + x

    function = graphed(square)
    with pytest.warns(torch_threadsafe.ThreadSafetyWarning, match="streams of its own"):
        results = Worker(lambda: [function(ones) for _ in range(4)]).result()
    assert all(result.eq(257).all() for result in results)
    assert len(replays) == 3


@on_gpu
def test_threads_come_and_record_while_others_multiply():
    model = torch.nn.Sequential(mlp(), torch.nn.Linear(256, 8, device="cuda")).requires_grad_(False)
    compiled, done = torch.compile(model, mode="reduce-overhead"), threading.Event()
    x = torch.randn(32, 256, device="cuda")
    want, reserved = model(x), []
    compiled(x)

    def check(function):
        own = x.clone()
        torch.testing.assert_close(function(own), want, atol=1e-3, rtol=1e-3)
        assert own.equal(x)

    def multiply():
        while not done.is_set():
            check(model)

    bystanders = [Worker(multiply) for _ in range(3)]
    try:
        for _ in range(20):
            together(lambda index: [check(compiled) for _ in range(4)], 3)
            reserved.append(torch.cuda.memory_reserved())
    finally:
        done.set()
    for bystander in bystanders:
        bystander.result(TIMEOUT)
    assert max(reserved) - reserved[4] < 200 * 2**20  # a workspace for each of 45 more threads is 1.4 GiB


@cured_by("cudagraph_streams", "workspace was freed", where=TORCH < (2, 15), fresh=True)
def test_recording_leaves_the_workspace_of_the_programs_own_graph_alone():
    x, graph, stream = ones(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        before = allocated()
        x @ x
        workspace = allocated() - before
    with torch.cuda.graph(graph, stream=stream):
        product = x @ x
    square = graphed(lambda inputs: inputs.pop() @ x)
    assert all(square(ones).eq(256).all() for _ in range(3))
    assert workspace <= allocated() and (workspace or TORCH >= (2, 15)), "its workspace was freed"
    graph.replay()
    assert product.eq(256).all()


@on_gpu
def test_a_precision_block_gives_tf32_to_its_own_products_alone():
    gate, (a, b) = Gate(), torch.randn(2, 1024, 1024, device="cuda")
    exact = a @ b

    def fast():
        with torch_threadsafe.scoped(matmul_precision="high"):
            gate()
            return a @ b

    rough, careful = race(fast, gate, lambda: a @ b)
    assert careful.equal(exact) and (a @ b).equal(exact)
    assert not rough.equal(exact) or torch.cuda.get_device_capability() < (8, 0)
