"""mode="reduce-overhead" on a GPU: the cost of a warm replay, throughput from four threads, memory."""

import faulthandler
import threading
import time

import torch
import torch._functorch.config
from timing import compare, installed, medians, on_threads, report, seconds_per_call

import torch_threadsafe

THREADS = 4


def launch_bound_model(layers, device="cuda"):
    blocks = [layer for _ in range(layers) for layer in (torch.nn.Linear(256, 256), torch.nn.GELU())]
    return torch.nn.Sequential(*blocks).to(device).requires_grad_(False)


def warmed(compiled, x):
    for _ in range(5):
        compiled(x)
    return compiled


@torch._functorch.config.patch(enable_autograd_cache=False)  # a cached function has one wrapper fewer
def warm_replay(x):
    model = launch_bound_model(2)  # so small that the host's time is all there is
    stock = warmed(torch.compile(lambda x: model(x), mode="reduce-overhead"), x)
    control = warmed(torch.compile(lambda x: model(x), mode="reduce-overhead"), x)
    with installed():
        patched = warmed(torch.compile(lambda x: model(x), mode="reduce-overhead"), x)

    def measure(compiled):
        torch.cuda.synchronize()
        return seconds_per_call(lambda: compiled(x), 40)

    variants = {"stock": (False, stock), "stock again": (False, control), "installed": (True, patched)}
    report("warm replay", compare(measure, variants, 101), "us", 1e6)


def serving(x):
    model, ready = launch_bound_model(32), threading.Barrier(THREADS)
    variants = {"no graphs": torch.compile(model), "graphs": torch.compile(model, mode="reduce-overhead")}

    def calls_in_a_second(compiled):
        ready.wait(120)
        calls, end = 0, time.perf_counter() + 1
        while time.perf_counter() < end:
            compiled(x)
            torch.cuda.current_stream().synchronize()
            calls += 1
        return calls

    def serve(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for compiled in variants.values():
                torch.testing.assert_close(warmed(compiled, x)(x), model(x))
            return [[calls_in_a_second(compiled) for compiled in variants.values()] for _ in range(5)]

    rates = torch.tensor(on_threads(serve, THREADS)).sum(dim=0).T.tolist()  # [variant][round]
    report(f"{THREADS} threads, 32 layers", medians(dict(zip(variants, rates, strict=True))), "calls/s")


def memory(x):
    """Run it before any other thread has used the GPU, or these inherit that thread's workspaces."""
    compiled = warmed(torch.compile(launch_bound_model(32), mode="reduce-overhead"), x)
    ready = threading.Barrier(THREADS)

    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() / 2**20

    def hold(index):
        warmed(compiled, x)
        ready.wait(120)
        figure = reserved()
        ready.wait(120)
        return figure

    before, during, after = reserved(), max(on_threads(hold, THREADS)), reserved()
    print(f"reserved memory: {(during - before) / THREADS:.1f} MiB a thread", end=", ")
    print(f"of which {(after - before) / THREADS:.1f} MiB stay for later threads")


if __name__ == "__main__":
    faulthandler.dump_traceback_later(200, exit=True)
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}")
    batch = torch.randn(8, 256, device="cuda")
    warm_replay(batch)
    with installed():
        memory(batch)
        serving(batch)
    print("fallbacks:", torch_threadsafe.stats()["cudagraph_fallbacks"])
