"""What sharing a model costs, and what it gains.

python benchmarks/library/sharing.py calls               # warm calls beside stock torch, and a pool's loan
python benchmarks/library/sharing.py finder              # the race finder's slowdown
python benchmarks/library/sharing.py serving [--device cuda]    # one lock, full copies and Replicas
"""

import argparse
import functools
import os
import threading
import time
import warnings
from contextlib import nullcontext

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or importing diffusers would deny CUDA to our forks.

import accelerate
import diffusers
import peft
import torch
import transformers
from cudagraphs import THREADS, launch_bound_model
from timing import in_a_process, medians, on_threads, report, seconds_per_call
from tiny_models import DIFFUSERS, TRANSFORMERS, tokens

import torch_threadsafe
from torch_threadsafe._finder.tracing import finding_races


def warm_calls():
    def asking(name):
        obj, ask = (TRANSFORMERS | DIFFUSERS)[name]()
        return functools.partial(ask, obj, 0)

    def forward(change):
        return functools.partial(change(TRANSFORMERS["qwen3"]()[0]), tokens(0))

    lora = peft.LoraConfig(target_modules="all-linear")
    return {
        "generate": asking("qwen3"),
        "generate, taking turns": asking("recurrent_gemma"),
        "forward with LoRA": forward(lambda model: peft.get_peft_model(model, lora).eval()),
        "forward, offloaded": forward(lambda model: accelerate.cpu_offload(model, torch.device("cpu"))),
        "pipeline": asking("stable diffusion"),
        "pipeline that casts its VAE": asking("SDXL in float16"),
    }


def timer(installed):
    if installed:
        torch_threadsafe.install()
    on_threads(int, 1)  # Some work is spared until there has been a second thread.
    made = warm_calls()
    return lambda name: seconds_per_call(torch.no_grad()(made[name]), 1) if name else list(made)


def calls(_):
    def loan():
        with pool.borrow():
            pass

    seconds = {"stock": in_a_process(timer, False), "installed": in_a_process(timer, True)}
    for name in seconds["stock"](""):
        rounds = [[measure(name) for measure in seconds.values()] for _ in range(21)]
        report(name, medians(dict(zip(seconds, zip(*rounds, strict=True), strict=True))), "ms", 1e3)
    pool = torch_threadsafe.Replicas(TRANSFORMERS["qwen3"]()[0])
    print(f"borrowing and returning a ready replica: {seconds_per_call(loan, 1000) * 1e6:.1f} us")


def finder(_):
    def on_a_thread(call):
        return on_threads(lambda _: seconds_per_call(torch.no_grad()(call), 1), 1)[0]

    torch_threadsafe.install()
    made, model = warm_calls(), torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    chosen = {name: made[name] for name in ("generate", "pipeline")}
    for name, call in (chosen | {"8 layers of 1,024": lambda: model(torch.ones(64, 1024))}).items():
        plain = on_a_thread(call)
        with finding_races():
            report(name, medians({"installed": [plain], "finding": [on_a_thread(call)]}), "ms", 1e3)


def rate_and_memory(lenders, ask, device):
    """Requests a second from one thread for each lender, and the peak of the GPU's memory in MiB."""

    @torch.no_grad()
    def serve(index):
        def request():
            with lenders[index]() as obj:
                ask(obj)

        for _ in range(5):
            request()
        counts = []
        for _ in range(4):  # In the first, the pool grows and its replicas record their graphs.
            ready.wait(300)
            count, start = 0, time.perf_counter()
            while time.perf_counter() < start + 1:
                request()
                count += 1
            counts.append(count / (time.perf_counter() - start))
        return counts[1:]

    ready = threading.Barrier(THREADS)
    rate = torch.tensor(on_threads(serve, THREADS)).sum(dim=0).median().item()
    return rate, torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else float("nan")


def serving(device):
    def graphed():
        options = {"mode": "reduce-overhead"} if device == "cuda" else {"backend": "eager"}
        model = torch.compile(launch_bound_model(32, device), **options)
        return model, lambda model: model(torch.ones(8, 256, device=device)).cpu()

    def pipeline():
        pipe, ask = DIFFUSERS["stable diffusion"]()
        return pipe.to(device), lambda pipe: ask(pipe, 0)

    def one_lock(build):
        lock, (obj, ask) = threading.Lock(), build()
        return [functools.partial(nullcontext, obj)] * THREADS, lambda obj: locked(lock, ask, obj)

    def locked(lock, ask, obj):
        with lock:
            ask(obj)

    def copies(build):
        built = [build() for _ in range(THREADS)]
        return [functools.partial(nullcontext, obj) for obj, _ in built], built[0][1]

    def replicas(build):
        obj, ask = build()
        return [torch_threadsafe.Replicas(obj, THREADS).borrow] * THREADS, ask

    def measure(way, build):
        torch_threadsafe.install()
        return lambda: rate_and_memory(*way(build), device)

    for build in (graphed, pipeline):
        for way in (one_lock, copies, replicas):  # each in a process of its own, for its peak
            rate, peak = in_a_process(measure, way, build)()
            print(f"{build.__name__:10}{way.__name__:10}{rate:10.1f} requests/s {peak:8.1f} MiB", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, finder, serving)}
    parser = argparse.ArgumentParser(description="Time shared models.")
    parser.add_argument("part", choices=parts)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for serving")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for library in (transformers, diffusers):
        library.logging.set_verbosity_error()
    parts[args.part](args.device)
