"""The patches on a real GPU. test_cudagraphs.py covers the logic that needs none."""

import gc
import importlib.util
import os
import tempfile
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torch_threadsafe
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker, race

from .support import TORCH, cured_by, isolated, together

pytestmark = pytest.mark.gpu
on_gpu = isolated(fresh=True, seconds=240)


def count_replays():
    """A list that gains the calling thread's id at each replay."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(threading.get_ident()), replay(graph))[1]
    return replays


def mlp(width=256):
    layers = torch.nn.Linear(width, width), torch.nn.GELU(), torch.nn.Linear(width, width)
    return torch.nn.Sequential(*layers).cuda()


@cured_by("cudagraph_trees", "AssertionError|RuntimeError", where=TORCH < (2, 13), fresh=True)
def test_output_stays_valid_until_its_own_threads_next_step():
    model, replays = mlp().requires_grad_(False), count_replays()
    compiled, x = torch.compile(model, mode="reduce-overhead"), torch.randn(8, 256, device="cuda")
    for _ in range(3):
        mine = compiled(x)

    def other():
        for _ in range(10):
            torch.compiler.cudagraph_mark_step_begin()
            theirs = compiled(x + 1)
        return theirs

    worker = Worker(other)
    theirs = worker.result()
    torch.cuda.empty_cache()
    scribble = [torch.full((8, 256), 7.0, device="cuda") for _ in range(64)]
    torch.testing.assert_close(mine, model(x))
    torch.testing.assert_close(theirs, model(x + 1))  # though its thread has ended
    assert scribble[0].mean() == 7
    assert replays.count(worker.ident) >= 8


@on_gpu
def test_replicas_train_through_replayed_graphs():
    models, replays = [mlp(64) for _ in range(3)], count_replays()

    def train(index):
        model, x = models[index], torch.randn(16, 64, device="cuda")
        compiled = torch.compile(model, mode="reduce-overhead")
        for _ in range(20):
            got = torch.autograd.grad(compiled(x).square().sum(), model[0].weight)[0].clone()
            want = torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]
            torch.testing.assert_close(got, want, atol=1e-3, rtol=1e-3)

    together(train, 3)
    assert len(replays) >= 3 * 2 * 18  # forward and backward
    assert torch_threadsafe.stats()["cudagraph_fallbacks"] == 0


@cured_by("cudagraph_trees.empty_cache", "AssertionError", fresh=True)
def test_ended_threads_give_their_graph_memory_back():
    compiled = torch.compile(mlp(1024).requires_grad_(False), mode="reduce-overhead")
    x = torch.randn(8192, 1024, device="cuda")

    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def serve():
        for _ in range(4):
            compiled(x)
        return reserved()

    for _ in range(2):  # cuBLAS's workspaces stay for the threads that follow
        Worker(serve).result()
    gc.collect()
    gc.disable()
    idle = reserved()
    busy = [Worker(serve).result() for _ in range(6)]
    assert min(busy) >= idle + 2 * x.nbytes
    assert reserved() <= idle


@cured_by("cuda_capture", "capture", where=TORCH < (2, 12), fresh=True)
def test_capture_survives_a_thread_that_draws_and_synchronises():
    gate, graph, x = Gate(), torch.cuda.CUDAGraph(), torch.ones(64, device="cuda")

    def bystander():
        mask = torch.nn.functional.dropout(torch.ones(1 << 16, device="cuda"))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return mask.mean().item()

    def capture():
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            gate()
            return x * 2

    bystander()
    doubled, mean = race(capture, gate, bystander, may_wait=True)
    graph.replay()
    assert doubled.sum() == 128
    assert mean == pytest.approx(1, abs=0.05)


@on_gpu
def test_replay_does_not_wait_for_another_threads_capture():
    gate, x = Gate(), torch.ones(64, device="cuda")

    def capture(during):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            during()
            x.add_(1)
        return graph

    warm = capture(lambda: None)
    warm.replay()
    race(lambda: capture(gate), gate, warm.replay)[0].replay()
    assert x.mean() == 4


@on_gpu
def test_graphs_that_draw_never_repeat_numbers():
    compiled = torch.compile(lambda x: x + torch.rand_like(x), mode="reduce-overhead")

    def draw(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(64, device="cuda")
            draws = [(compiled(x) if index else torch.rand_like(x)).clone() for _ in range(200)]
            return torch.stack(draws).cpu()

    drawn_at = {}
    for thread, draws in enumerate(together(draw, 4)):
        for step, numbers in enumerate(draws.tolist()):
            drawn_at.setdefault(tuple(numbers), []).append((thread, step))
    assert len(drawn_at) == 800, [places for places in drawn_at.values() if len(places) > 1]


@on_gpu
def test_graph_that_is_dropped_during_a_capture_is_destroyed_after_it():
    def capture(pause=int):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            numbers.uniform_()
            pause()
        return graph

    numbers, gate = torch.zeros(64, device="cuda"), Gate()
    graph = capture()
    alive, capturing = weakref.ref(graph), gate.hold(lambda: capture(gate))
    del graph
    outlived = alive() is not None
    gate.open()
    capturing.result().replay()
    assert outlived and alive() is None and numbers.any()


@on_gpu
def test_graph_captured_before_other_threads_began_never_repeats_their_numbers():
    graph, numbers = torch.cuda.CUDAGraph(), torch.zeros(64, device="cuda")
    with torch.cuda.graph(graph):
        numbers.uniform_()
    graph.replay()

    def draw(index):
        draws = []
        for _ in range(3000):
            draws.append(torch.rand_like(numbers) if index else (graph.replay(), numbers.clone())[1])
        return torch.stack(draws)

    assert len(torch.cat(together(draw, 3)).unique(dim=0)) == 9000


@on_gpu
def test_generate_from_a_pool_equals_single_threaded_greedy_output():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    config.initializer_range = 0.2  # so that the output depends on the prompt
    model, replays = LlamaForCausalLM(config).cuda().eval(), count_replays()
    prompts = list(torch.randint(3, 512, (12, 1, 8), device="cuda"))

    def generate(prompt, **options):
        return model.generate(
            prompt, do_sample=False, max_new_tokens=24, min_new_tokens=24, **options
        ).tolist()

    want = [generate(prompt) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:  # a static cache makes generate compile the forward, with CUDA graphs
        got = list(
            pool.map(lambda p: generate(p, cache_implementation="static"), prompts, timeout=3 * TIMEOUT)
        )
    assert got == want
    assert len(set(replays)) == 4
    assert len(replays) > 12 * 20


@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs flash-linear-attention")
@on_gpu
def test_linear_attention_kernels_tune_from_five_threads():
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp()
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def attend(index):
        generator = torch.Generator("cuda").manual_seed(index)
        shape = (1, 256 + 64 * index, 4, 64)
        q, k, v = (torch.randn(shape, device="cuda", generator=generator).bfloat16() for _ in "qkv")
        decay, beta = (torch.rand(shape[:3], device="cuda", generator=generator) for _ in "gb")
        return chunk_gated_delta_rule(q, k, v, -decay, beta.bfloat16(), use_qk_l2norm_in_kernel=True)[0]

    for index, got in enumerate(together(attend, 5)):
        assert got.isfinite().all()
        torch.testing.assert_close(got, attend(index), atol=0, rtol=0)


@on_gpu
def test_a_thread_for_each_request_replays_the_graphs_of_the_threads_before_it():
    torch.backends.cudnn.benchmark = (
        True  # which a thread that is new to a convolution cannot do in a capture
    )
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3), torch.nn.Flatten(), torch.nn.Linear(144, 8))
    model, replays = model.cuda().requires_grad_(False), count_replays()
    compiled, inputs = (
        torch.compile(model, mode="reduce-overhead"),
        torch.randn(20, 2, 4, 8, 8, device="cuda"),
    )
    copies = [Worker(lambda x=x: compiled(x).clone()).result() for x in inputs]
    assert len(replays) >= 18
    kept = [
        Worker(lambda x=x: compiled(x)).result() for x in inputs[:6]
    ]  # No later request may overwrite these.
    for got, x in zip([*copies, *kept], [*inputs, *inputs[:6]], strict=True):
        torch.testing.assert_close(got, model(x), atol=1e-2, rtol=1e-2)


@cured_by("cuda_capture.pause_others cudagraph_streams.default_capture_stream", "captur", fresh=True)
def test_a_capture_as_the_manual_writes_it_survives_other_threads_eager_work():
    gate, graph, x = Gate(), torch.cuda.CUDAGraph(), torch.ones(64, device="cuda")

    def capture():
        with torch.cuda.graph(graph):
            y = x + 1
            gate()
            return y * 2

    def eager():
        totals = []
        for size in range(40):  # Every stream of torch's rotation, and new memory on each.
            with torch.cuda.stream(torch.cuda.Stream()):
                totals.append(torch.ones(size, device="cuda").sum().item())
        return totals

    eager()
    torch.cuda.empty_cache()
    y, totals = race(capture, gate, eager)
    graph.replay()
    assert totals == list(range(40)) and y.tolist() == [4] * 64


@cured_by("data_parallel.autocast_dtype", "float16", fresh=True)
def test_data_parallel_keeps_autocasts_dtype():
    with torch.autocast("cuda", dtype=torch.bfloat16):
        dtype = torch.nn.DataParallel(mlp(8), device_ids=[0, 0])(torch.ones(4, 8, device="cuda")).dtype
    assert dtype is torch.bfloat16, dtype


@cured_by("cuda_linalg", "not loaded", fresh=True)
def test_linear_algebra_is_loaded_before_any_thread_can_call_it():
    """The window is inside one C++ call, where no thread can be held. So this checks that there is none."""
    matrix = 2 * torch.eye(8, device="cuda")
    assert "libtorch_cuda_linalg" in Path("/proc/self/maps").read_text(), "it is not loaded"
    for inverse in together(lambda _: torch.linalg.inv(matrix), 8):
        torch.testing.assert_close(inverse, matrix / 4)


@on_gpu
def test_background_compiles_serve_and_train_through_cuda_graphs():
    model, replays, x = mlp(64), count_replays(), torch.randn(16, 64, device="cuda")

    def loss(x):
        y = model(x)
        torch._dynamo.graph_break()
        return y.tanh().square().sum()

    compiled = torch_threadsafe.compile_in_background(loss, mode="reduce-overhead")
    for training in (False, True):
        with torch.set_grad_enabled(training):
            for _ in range(8):
                eager_calls, replayed = torch_threadsafe.stats()["eager_calls"], len(replays)
                torch.compiler.cudagraph_mark_step_begin()
                results = [f(x) for f in (compiled, loss)]
                if training:
                    results = [torch.autograd.grad(each, model[0].weight)[0] for each in results]
                torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
                assert torch_threadsafe.wait_for_compiles(200)
        stats = torch_threadsafe.stats()
        assert (stats["eager_calls"], stats["failed_compiles"]) == (eager_calls, 0)
        assert len(replays) - replayed == (4 if training else 2)


@on_gpu
def test_the_worker_traces_inference_for_calls_on_any_stream():
    tracers, model, x = set(), mlp(64), torch.randn(16, 64, device="cuda")
    torch._dynamo.on_compile_start(lambda *_: tracers.add(threading.current_thread()))
    compiled = torch_threadsafe.compile_in_background(model)
    torch.cuda.synchronize()
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            torch.testing.assert_close(compiled(x), model(x))
            assert torch_threadsafe.wait_for_compiles(200)
    assert tracers and threading.current_thread() not in tracers
    assert torch_threadsafe.stats()["eager_calls"] == 1


@on_gpu
def test_attention_without_dropout_draws_nothing_and_does_not_wait_for_a_capture():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(dropout):
        with torch.cuda.stream(stream):
            for backend in ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"):
                with sdpa_kernel(getattr(SDPBackend, backend)):
                    yield torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)

    def seeded(dropout):
        torch.manual_seed(1)
        return [(each, torch.cuda.default_generators[0].get_offset()) for each in attend(dropout)]

    x, stream = torch.randn(1, 2, 128, 64, device="cuda").half(), torch.cuda.Stream()
    torch.cuda.synchronize()
    plain, dropped, again = (Worker(lambda p=p: seeded(p)).result() for p in (0.0, 0.5, 0.5))
    torch.cuda.synchronize()
    assert [offset for _, offset in plain] == [0, 0, 0] and all(offset for _, offset in dropped)
    torch.testing.assert_close(dropped, again)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.rand_like(x)
        beside = Worker(lambda: list(attend(0.0))).result()
    torch.cuda.synchronize()
    torch.testing.assert_close(beside, [each for each, _ in plain])
