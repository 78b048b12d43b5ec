"""What install() costs each call that it touches: alone, and beside other threads.

Each variant has a process of its own. They are timed in turn, and each figure is the median ratio to stock
torch in the same round. Arguments choose calls by a part of their name.
"""

import functools
import io
import queue
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool

import numpy
import torch
import torch.nn.functional as F
from timing import in_a_process, medians, seconds_per_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import torch_threadsafe

ROUNDS = 15
# Whether it is installed, and how many idle threads there are. Each of those has seeded.
VARIANTS = {"stock": (False, 0), "alone": (True, 0), "1 thread": (True, 1), "1,000": (True, 1000)}


@contextmanager
def by_hand(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(previous)


class Identity(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x.clone())


def mlp():
    return torch.nn.Sequential(*[m for _ in range(4) for m in (torch.nn.Linear(8, 8), torch.nn.Tanh())])


def within(block, call=int):
    def run():
        with block():
            call()

    return run


def compiled(function, *args, **options):
    return functools.partial(torch.compile(function, backend="aot_eager", **options), *args)


def calls(installed):
    """By name, a function that makes the call to time. Those that start threads or add kernels come last."""
    x, model, q, items = torch.ones(4, 8), mlp(), torch.ones(1, 2, 16, 8), queue.Queue()
    weights, file, learning = dict(model.named_parameters()), io.BytesIO(), x.clone().requires_grad_()
    torch.save(x, file)

    def scoped():
        return torch_threadsafe.scoped(default_dtype=torch.float64) if installed else by_hand(torch.float64)

    def start_and_join():
        (thread := threading.Thread(target=int)).start()
        thread.join()

    plain = {
        "eager operator": x.sin,
        "eager module": lambda: model(x),
        "backward()": lambda: learning.sum().backward(),
        "building a module": mlp,
        "  in a dtype block by hand": within(lambda: by_hand(torch.float64), mlp),
        "  in scoped()": within(scoped, mlp),
        "calling a module in scoped()": within(scoped, lambda: model(x)),
        "get_default_dtype": lambda: torch.get_default_dtype(),
        "rand(8)": lambda: torch.rand(8),
        "rand(100,000)": lambda: torch.rand(100_000),
        "dropout": lambda: F.dropout(x),
        "manual_seed": lambda: torch.manual_seed(0),
        "get and set_rng_state": lambda: torch.set_rng_state(torch.get_rng_state()),
        "fork_rng": within(lambda: torch.random.fork_rng(devices=[])),
        "checkpointed dropout": lambda: checkpoint(F.dropout, learning, use_reentrant=False).sum().backward(),
        "random.getstate": random.getstate,
        "random.random": lambda: random.random(),
        "numpy.random.rand": lambda: numpy.random.rand(),
        "a hand-written Function": lambda: Identity.apply(learning),
        "reading cudnn.enabled": lambda: torch.backends.cudnn.enabled,
        "functional_call": lambda: torch.func.functional_call(model, weights, x),
        "jvp": lambda: torch.func.jvp(torch.sin, (x,), (x,)),
        "autocast round a module": within(lambda: torch.autocast("cpu"), lambda: model(x)),
        "parametrize.cached": within(parametrize.cached),
        "cudnn.flags": within(torch.backends.cudnn.flags),
        "torch.load": lambda: (file.seek(0), torch.load(file)),
        "set_stance": within(lambda: torch.compiler.set_stance("force_eager")),
        "config.patch": within(lambda: torch._dynamo.config.patch(verbose=False)),
        "sdpa_kernel": within(lambda: sdpa_kernel(SDPBackend.MATH)),
        "attention, after sdpa_kernel": lambda: F.scaled_dot_product_attention(q, q, q),
        "mkldnn.flags": within(lambda: torch.backends.mkldnn.flags(allow_tf32=None)),
        "mm, after mkldnn.flags": lambda: torch.mm(q[0, 0], q[0, 0].T),
        "Queue put and get": lambda: (items.put(1), items.get()),
    }
    return {
        "compiled call": lambda: compiled(lambda x: x.sin() + 1, x),
        "  dynamic=False": lambda: compiled(lambda x: x.sin() + 3, x, dynamic=False),
        "  fullgraph=True": lambda: compiled(lambda x: x.sin() + 2, x, fullgraph=True),
        "  with gradients": lambda: compiled(lambda x: model(x), x),
        "compiled module": lambda: compiled(mlp().requires_grad_(False), x),
        **{name: lambda call=call: call for name, call in plain.items()},
        "a pool's job": lambda: lambda pool=ThreadPoolExecutor(1): pool.submit(int).result(),  # noqa: B008
        "a ThreadPool's job": lambda: functools.partial(ThreadPool(1).apply, int),
        "start and join a thread": lambda: start_and_join,
    }


def prepare(installed, idle_threads):
    if installed:
        torch_threadsafe.install()
    for _ in range(idle_threads):
        seeded = threading.Event()
        threading.Thread(target=idle, args=(seeded,), daemon=True).start()
        seeded.wait(60)
    makers = calls(installed)
    make = functools.cache(lambda name: makers[name]())
    return lambda name, count: seconds_per_call(make(name), count)


def idle(seeded):
    torch.manual_seed(1), random.seed(1), numpy.random.seed(1)
    seeded.set()
    threading.Event().wait(3600)


def main():
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}")
    torch.set_num_threads(1)
    seconds = {variant: in_a_process(prepare, *arguments) for variant, arguments in VARIANTS.items()}
    print(f"{'':32}{'stock, us':>10}", *(f"{variant:>9}" for variant in list(VARIANTS)[1:]))
    for name in calls(installed=False):
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        count = max(2, int(1e-3 / seconds["stock"](name, 3)))
        rounds = [{variant: seconds[variant](name, count) for variant in VARIANTS} for _ in range(ROUNDS)]
        (stock, _), *others = medians({each: [r[each] for r in rounds] for each in VARIANTS}).values()
        print(f"{name:32}{stock * 1e6:10.2f}", *(f"{ratio:9.2f}" for _, ratio in others), flush=True)


if __name__ == "__main__":
    main()
