"""What install() costs outside the compiler: alone, and beside another thread, which arms the cures."""

import sys
import threading
from contextlib import contextmanager

import torch
from timing import compare, installed, report, seconds_per_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


@contextmanager
def default_dtype(dtype):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(previous)


def mlp():
    return torch.nn.Sequential(*[m for _ in range(4) for m in (torch.nn.Linear(8, 8), torch.nn.Tanh())])


def within(block, call):
    def run():
        with block():
            call()

    return run


def calls():
    x, model = torch.ones(4, 8), mlp()
    weights = dict(model.named_parameters())

    def training_call():
        function = lambda x: model(x)  # noqa: E731
        function.__code__ = function.__code__.replace()  # a cache of its own
        compiled = torch.compile(function, backend="aot_eager")
        return lambda: compiled(x)

    return {
        "eager operator": lambda: x.sin,
        "module construction": lambda: mlp,
        "  in a dtype block": lambda: within(lambda: default_dtype(torch.float64), mlp),
        "compiled call with gradients": training_call,
        "functional_call": lambda: lambda: torch.func.functional_call(model, weights, x),
        "jvp": lambda: lambda: torch.func.jvp(torch.sin, (x,), (x,)),
        "autocast round a module": lambda: within(lambda: torch.autocast("cpu"), lambda: model(x)),
    }


def measure():
    for title, make in calls().items():
        (stock := make())()
        with installed():
            (patched := make())()
        variants = {"stock": (False, stock), "installed": (True, patched)}
        count = max(2, int(1e-3 / seconds_per_call(stock, 3)))
        report(title, compare(lambda call: seconds_per_call(call, count), variants, 15), "us", 1e6)  # noqa: B023


def attention():
    """Its interception is for good, so these variants cannot alternate."""
    q = torch.ones(1, 2, 16, 8)

    def seconds():
        return min(seconds_per_call(lambda: scaled_dot_product_attention(q, q, q), 100) for _ in range(15))

    before = seconds()
    with installed():
        within(lambda: sdpa_kernel(SDPBackend.MATH), int)()
        after = seconds()
    report(
        "attention after sdpa_kernel", {"stock": (before, 1), "installed": (after, after / before)}, "us", 1e6
    )


if __name__ == "__main__":
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}")
    torch.set_num_threads(1)
    print("alone")
    measure()
    print("beside another thread")
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    measure()
    attention()
