"""Sixteen threads serve, train, recompile, trace and export, and check every value. Default: 10 minutes."""

import argparse
import collections
import copy
import faulthandler
import gc
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torch_threadsafe


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))


def pieces(x):
    x = x.sin() * max(x.shape[0], 2)
    return x.cos() if x.sum() > 0 else x.tanh()


def roles():
    shared, rows = mlp().requires_grad_(False), lambda: torch.randn(random.randint(2, 9), 8)
    # A copy, because compiled calls of the very module that is being exported are a known limit.
    served = torch.compile(copy.deepcopy(shared), backend="aot_eager", fullgraph=True)
    broken = torch.compile(pieces, backend="aot_eager")
    recompiled = torch.compile(lambda x: x.exp().sum(0), backend="aot_eager", dynamic=False)
    loss = torch.compile(lambda model, x: model(x).square().mean(), backend="aot_eager")

    def check(function, reference):
        x = rows()
        assert_close(function(x), reference(x))

    def train():
        model, x = mlp(), rows()
        twin = copy.deepcopy(model)
        loss(model, x).backward()
        twin(x).square().mean().backward()
        assert_close(model[0].weight.grad, twin[0].weight.grad)

    def recompile():
        check(recompiled, lambda x: x.exp().sum(0))
        if random.random() < 0.02:
            torch.compiler.reset()

    def export():
        x = rows()
        assert_close(torch.export.export(shared, (x,)).module()(x), shared(x))

    def trace():
        x = rows()
        assert_close(make_fx(shared)(x)(x), shared(x))
        check(torch.fx.symbolic_trace(shared), shared)

    return [
        *[("serve", lambda: check(served, shared), 0.005)] * 4,
        *[("serve with a graph break", lambda: check(broken, pieces), 0.005)] * 3,
        *[("train", train, 0.02)] * 4,
        *[("recompile", recompile, 0.2)] * 2,
        *[("trace", trace, 0.5)] * 2,
        ("export", export, 1.0),
    ]


def resident_mib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument(
        "--serial", action="store_true", help="the control: stock torch, one role after another"
    )
    args = parser.parse_args()
    faulthandler.dump_traceback_later(args.seconds + 120, exit=True)
    if not args.serial:
        torch_threadsafe.install()
    torch.set_num_threads(1)
    torch._dynamo.config.fail_on_recompile_limit_hit = True  # never eager in silence
    torch._dynamo.config.recompile_limit = 32
    done, end = collections.Counter(), time.monotonic() + args.seconds

    def repeat(*mine):
        while time.monotonic() < end:
            for name, work, pause in mine:
                work()
                done[name] += 1
                time.sleep(pause / len(mine))

    with ThreadPoolExecutor(16) as pool:
        futures = (
            [pool.submit(repeat, *roles())] if args.serial else [pool.submit(repeat, r) for r in roles()]
        )
        while time.monotonic() < end and not any(future.done() for future in futures):
            time.sleep(args.seconds / 10)
            print(f"{resident_mib():.0f} MiB", dict(done), flush=True)
        end = 0
        for future in futures:
            future.result(120)
    print("no wrong value, no hang;", torch_threadsafe.stats())


if __name__ == "__main__":
    sys.exit(main())
