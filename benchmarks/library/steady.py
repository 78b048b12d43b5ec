"""A server's steady state: sixteen threads and short-lived ones, at fixed shapes. Default: 30 minutes.

Every value is checked. Exits 1 if anything compiles, or memory grows, after the first fifth of the time.
"""

import argparse
import collections
import faulthandler
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from soak import mlp, pieces, resident_mib
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_threadsafe

SHAPES = (2, 5, 9)
MOST_GROWTH_MIB = 5


def roles():
    shared = mlp().requires_grad_(False)
    served = torch_threadsafe.compile_in_background(shared, backend="aot_eager")
    broken = torch_threadsafe.compile_in_background(pieces, backend="aot_eager")
    loss = torch.compile(lambda model, x: model(x).square().mean(), backend="aot_eager")

    def check(function, reference):
        x = torch.randn(random.choice(SHAPES), 8)
        assert_close(function(x), reference(x))

    def train():
        weight = (model := mlp())[0].weight
        check(
            lambda x: torch.autograd.grad(loss(model, x), weight),
            lambda x: torch.autograd.grad(model(x).square().mean(), weight),
        )

    def checkpointed_dropout():
        x = torch.ones(64, requires_grad=True)
        y = checkpoint(torch.nn.functional.dropout, x, use_reentrant=False)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)

    def seeded_request():
        torch.manual_seed(seed := random.randrange(100))
        assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(seed)))
        check(served, shared)
        train()

    def on_a_new_thread():
        with ThreadPoolExecutor(1) as pool, torch._dynamo.config.patch(verbose=False):
            pool.submit(seeded_request).result(300)

    return [
        *[("serve", lambda: check(served, shared))] * 4,
        *[("serve with a graph break", lambda: check(broken, pieces))] * 3,
        *[("train", train)] * 3,
        *[("checkpoint", checkpointed_dropout)] * 2,
        *[("short-lived thread", on_a_new_thread)] * 4,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1800)
    seconds = parser.parse_args().seconds
    faulthandler.dump_traceback_later(seconds + 300, exit=True)
    torch_threadsafe.install()
    torch.set_num_threads(1)
    done, end, samples = collections.Counter(), time.monotonic() + seconds, []

    def repeat(name, work):
        while time.monotonic() < end:
            work()
            done[name] += 1
            time.sleep(0.1)

    with ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(repeat, *role) for role in roles()]
        while len(samples) < 10 and not any(future.done() for future in futures):
            time.sleep(seconds / 10)
            stats = torch_threadsafe.stats()
            samples.append((resident_mib(), stats["compiles"] + stats["eager_calls"]))
            print(f"{samples[-1][0]:.1f} MiB", dict(done), flush=True)
        end = 0
        for future in futures:
            future.result(300)
    growth, unsettled = (last - first for first, last in zip(samples[1], samples[-1], strict=True))
    print(f"no wrong value, no hang; memory grew by {growth:.1f} MiB;", torch_threadsafe.stats())
    return int(growth > MOST_GROWTH_MIB or unsettled > 0)


if __name__ == "__main__":
    sys.exit(main())
