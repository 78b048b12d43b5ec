"""What the trainer's benchmarks share: model sizes, ragged data, timing, and taking turns on the card."""

import faulthandler
import gc
import json
import os
import statistics
import sys
import time

import numpy as np
import torch

from dflash_train import config
from dflash_train.corpus import Corpus, Subset
from dflash_train.data.toy import synthetic
from dflash_train.drafter.config import DrafterConfig
from dflash_train.target.loading import load_text_config
from dflash_train.training.schedule import Schedule

# Without a GPU the "toy" size runs on the CPU. Its figures mean nothing; it shows that the scripts work.
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
GIB = 2**30
TIME_LIMIT = 1800

_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
TARGETS = {
    "8b": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        **_HEADS,
    },
    "27b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
}
PRESETS = {"8b": "qwen3-8b", "27b": "qwen3.6-27b", "toy": "tiny"}


def settings_for(size, recipe=1, **tables):
    """The preset for `size` with a random-weight target and up to 3072 tokens, and its drafter's config."""
    settings = config.read_preset(PRESETS[size], recipe)
    if size == "toy":
        changes = {"runtime": {"compile_mode": "none"}, "data": {"max_length": 320}}
    else:
        changes = {"target": {"random": TARGETS[size]}, "data": {"builtin": "synthetic", "max_length": 3072}}
    run = config.RunConfig.from_settings(config.merge(config.merge(settings, changes), tables))
    return run, DrafterConfig.for_target(run.drafter, load_text_config(run.target), None)


def ragged_corpus(run, drafter):
    """Lengths spread evenly from 100 to the maximum. At least three quarters of each sample are trained."""
    dataset = synthetic(drafter.vocab_size, 2000, min_length=100, max_length=run.data.max_length)
    return Corpus(Subset(dataset), Subset(dataset, np.arange(0)), "")


def first_step(run, drafter):
    """The schedule over `ragged_corpus`, and its first job."""
    schedule = Schedule(run, ragged_corpus(run, drafter))
    return schedule, next(schedule.jobs())


def synchronise():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def timed(work):
    """Seconds until the host has queued `work`, and until the device has finished it."""
    synchronise()
    start = time.perf_counter()
    work()
    queued = time.perf_counter()
    synchronise()
    return queued - start, time.perf_counter() - start


def graphs_compiled():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def time_step(step, warm_up=5, repeats=15):
    for _ in range(warm_up):
        step()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    graphs = graphs_compiled()
    seconds = [timed(step)[1] for _ in range(repeats)]
    return {
        "compiles": graphs_compiled() - graphs,
        "ms": 1000 * statistics.median(seconds),
        "ms_range": [1000 * min(seconds), 1000 * max(seconds)],
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
    }


def print_profile(step):
    """With PROFILE=1 in the environment, list the kernels that `step` spends most time in."""
    if not os.environ.get("PROFILE"):
        return
    with torch.profiler.profile() as profile:
        step()
        torch.cuda.synchronize()
    kernels = [
        event for event in profile.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    for event in sorted(kernels, key=lambda event: -event.device_time_total)[:45]:
        print(f"{event.device_time_total / 1000:8.2f} ms {event.count:4} x {event.key[:120]}")


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def wait_for_turn():
    """Say that compiling is done, and return once this process has the card to itself."""
    synchronise()
    release_memory()
    print("@ready", flush=True)
    sys.stdin.readline()


def serve(measure):
    """Run `measure(*arguments)` as one of run.py's workers."""
    faulthandler.dump_traceback_later(TIME_LIMIT, exit=True)
    result = measure(*sys.argv[1:])
    result["device"] = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU"
    print("@result", json.dumps({**result, "torch": torch.__version__}), flush=True)
