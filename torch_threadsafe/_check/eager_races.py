"""Races outside the compiler, in the same form as those in `races`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .harness import Gate, race
from .races import Net, expect


def _inside(block: Callable[[], AbstractContextManager[Any]], gate: Gate) -> Callable[[], None]:
    def wait() -> None:
        with block():
            gate()

    return wait


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """As programs write it."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def overlapping_default_dtypes() -> None:
    """Two threads that set and restore the default dtype."""
    gates = Gate(), Gate()
    first, second = (_inside(lambda: default_dtype(torch.bfloat16), gate) for gate in gates)
    race(first, gates[0], second, gates[1])
    expect(torch.get_default_dtype() is torch.float32, f"the default stayed {torch.get_default_dtype()}")


def overlapping_functional_calls() -> None:
    """functional_call on a module that is serving."""
    gate, x = Gate(), torch.ones(3)
    net = Net(gate)
    zeros, alone = {name: torch.zeros_like(p) for name, p in net.named_parameters()}, net(x)
    theirs, served = race(lambda: torch.func.functional_call(net, zeros, x), gate, lambda: net(x))
    expect(torch.equal(served, alone) and not theirs.any(), "a call used the other's weights")


def overlapping_jvps() -> None:
    """Two calls of jvp."""

    def tangent(gate: Gate) -> Any:
        def square(x: torch.Tensor) -> torch.Tensor:
            gate()
            return x * x

        return torch.func.jvp(square, (torch.tensor(3.0),), (torch.tensor(1.0),))[1]

    gates = Gate(), Gate()
    got = race(lambda: tangent(gates[0]), gates[0], lambda: tangent(gates[1]), gates[1], may_wait=True)
    expect(got == (6, 6), f"the tangents are {got}, not 6")


def attention_beside_sdpa_kernel() -> None:
    """Attention beside an sdpa_kernel block."""
    gate, q, wide = Gate(), torch.ones(1, 1, 4, 8), torch.ones(1, 1, 4, 12)  # flash attention refuses these
    block = _inside(lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION), gate)
    with warnings.catch_warnings(action="ignore"):  # torch gives its reasons before it raises
        race(block, gate, lambda: torch.nn.functional.scaled_dot_product_attention(q, q, wide))


def overlapping_backend_flags() -> None:
    """Two cudnn.flags() blocks."""
    gates = Gate(), Gate()
    first, second = (_inside(torch.backends.cudnn.flags, gate) for gate in gates)
    race(first, gates[0], second, gates[1])
    expect(torch.backends.cudnn.enabled, "cuDNN stayed disabled")


RACES = (
    overlapping_default_dtypes,
    overlapping_functional_calls,
    overlapping_jvps,
    attention_beside_sdpa_kernel,
    overlapping_backend_flags,
)
