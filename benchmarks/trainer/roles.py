"""One target and one drafter, each alone on the card, and from them a projection for eight GPUs."""

import dataclasses
import importlib.util
from functools import partial

import numpy as np
import torch
from common import (
    DEVICE,
    first_step,
    print_profile,
    release_memory,
    serve,
    settings_for,
    timed,
    wait_for_turn,
)
from step import Drafting, rehearse, update

import torch_threadsafe
from dflash_train.config import TargetConfig
from dflash_train.devices import compute_dtype
from dflash_train.plan.costs import shared_update_seconds
from dflash_train.target.loading import load_target
from dflash_train.target.tapping import TappedTarget, truncate
from dflash_train.training.schedule import deal

GPUS = 8


def build_target(run, taps):
    model = load_target(run.target, DEVICE, compute_dtype(run.runtime, [DEVICE]))
    return TappedTarget(truncate(model, taps), taps, DEVICE, run)


def rehearse_target(run):
    """Compile and tune with four layers, among which is every kind, and a small vocabulary."""
    small = TargetConfig(random=run.target.random | {"num_hidden_layers": 4, "vocab_size": 1024})
    build_target(dataclasses.replace(run, target=small), [3])


def link_bytes_per_second():
    """Pinned host memory to the card: a stand-in for the PCIe link between two cards."""
    source = torch.empty(2**27, dtype=torch.uint8, pin_memory=DEVICE.type == "cuda")
    destination = torch.empty_like(source, device=DEVICE)
    return len(source) / min(timed(lambda: destination.copy_(source, non_blocking=True))[1] for _ in range(3))


def project(job, target_seconds, drafter_seconds, update_seconds):
    """The seconds a step for each number of target GPUs, with the rows that were timed shared out whole.

    `update_seconds(drafters)` is the update on that many GPUs, its copies included.
    """
    seconds = {}
    for targets in range(1, GPUS):
        drafters = GPUS - targets
        shares = np.zeros(drafters)
        for drafter, plan in deal(job.rows, drafters):
            shares[drafter] += drafter_seconds[job.rows.index(plan)]
        drafting = shares.max() + update_seconds(drafters)
        seconds[targets] = max(target_seconds / targets, drafting)
    return seconds


def measure(size):
    torch_threadsafe.install()
    run, config = settings_for(size)
    rehearse_target(run)
    release_memory()
    rehearse(run, config)
    wait_for_turn()
    schedule, job = first_step(run, config)
    drafting = Drafting(run, config)
    replica, features = drafting.replica, drafting.features

    def pack(plan):
        return replica.pack(schedule.documents(job, plan))

    # Each row starts on an idle device, so that the host's time is its own and not time spent blocked.
    drafting.step()
    for row in map(pack, job.rows):  # cuBLAS picks and loads a kernel the first time it meets a shape.
        replica.add_row(row, features, train=True)
    drafter = np.array(
        [timed(lambda row=row: replica.add_row(row, features, train=True)) for row in map(pack, job.rows)]
    )
    update_host, update_seconds = timed(lambda: update(drafting.optimiser, replica))
    sizes = {name: weight.numel() for name, weight in replica.drafter.named_parameters()}
    rows = list(map(pack, job.rows))
    packing = timed(lambda: list(map(pack, job.rows)))[0]
    drafting = replica = None
    release_memory()
    tapper = build_target(run, config.target_layer_ids)
    for row in rows[:4]:
        tapper.fill(row, features)
    target = np.array([timed(lambda row=row: tapper.fill(row, features)) for row in rows])
    print_profile(lambda: tapper.fill(rows[len(rows) // 2], features))

    link = link_bytes_per_second()
    transfer = job.tokens * features.tapped[0].nbytes / link
    shared_update = partial(shared_update_seconds, sizes, alone=update_seconds, link=link)
    host = {"target": target[:, 0].sum() + packing, "drafter": drafter[:, 0].sum(), "update": update_host}
    seconds = project(job, target[:, 1].sum() + transfer, drafter[:, 1], shared_update)
    return {
        "linear_attention_kernels": importlib.util.find_spec("fla") is not None,
        "samples": run.train.batch_size,
        "tokens": job.tokens,
        "anchors": sum(plan.anchors for plan in job.rows),
        "target_tokens_per_second": job.tokens / target[:, 1].sum(),
        "drafter_tokens_per_second": job.tokens / (drafter[:, 1].sum() + update_seconds),
        "host_ms_a_step": {role: 1000 * value for role, value in host.items()},
        "link_gb_per_second": link / 1e9,
        "transfer_ms_a_step": 1000 * transfer,
        "projection": [
            {
                "targets": targets,
                "drafters": GPUS - targets,
                "tokens_per_second": job.tokens / step,
                "update_ms": 1000 * shared_update(GPUS - targets),
                "gil_load": sum(host.values()) / step,
            }
            for targets, step in seconds.items()
        ],
    }


if __name__ == "__main__":
    serve(measure)
