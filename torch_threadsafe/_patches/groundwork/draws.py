"""Lets patches run code round every draw from one of torch's default generators, whoever makes it.

Each operator that draws gets a Python kernel. That costs some microseconds a draw, so the kernels are there
only while somebody holds them, and go again once they have been of no use for a while.
"""

import functools
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..._primitives.forks import ForkSafeLock
from ..._primitives.threads import while_others_wait

DISPATCHER = (
    "torch._C: DispatchKey.BackendSelect _dispatch_keyset_full_after _dispatch_has_kernel_for_dispatch_key "
    "_dispatch_get_registrations_for_dispatch_key _get_schema DisableTorchFunction"
)
CPU = -1
"""Stands for the CPU where other numbers are CUDA devices."""

_DRAIN_SECONDS = 0.05
_LEAST_PATIENCE, _MOST_PATIENCE = 64, 1 << 16


class DrawTurns:
    """How the draws of one kind of device take turns."""

    def __init__(self) -> None:
        self.lock = ForkSafeLock()
        """Held during a draw. torch's own lock on a generator does not reach from one call to the next."""
        self.outer: AbstractContextManager[None] = nullcontext()
        """Entered before the lock, and also for a draw from a generator of the program's own."""
        self.before: Callable[[int], None] = lambda device: None
        """Called under the lock."""


on_cpu, on_cuda = DrawTurns(), DrawTurns()


def turns(device: int) -> DrawTurns:
    return on_cpu if device == CPU else on_cuda


def generator(device: int) -> Any:
    return torch.default_generator if device == CPU else torch.cuda.default_generators[device]


class Kernels:
    """Our kernels. Each serves both kinds of device, since an operator has one place for them."""

    def __init__(self) -> None:
        self.holders: set[object] = set()
        self._changing = ForkSafeLock()  # held while kernels come or go; never waited for under a draw's lock
        self._library: Any = None
        self._kept: list[object] = []  # for good: a thread may remove the kernel that it is running
        self._idle_draws, self._patience = 0, _LEAST_PATIENCE

    def hold(self, holder: object) -> None:
        """See every draw from now on, until `holder` is taken out of `holders`."""
        with self._changing:
            self.holders.add(holder)
            self._idle_draws = 0
            if self._library is None:
                self._add()

    def remove(self) -> bool:
        """The dispatcher can take a kernel in while other threads use its operator, but not take one out."""
        if not self._changing.acquire(blocking=False):
            return False
        try:
            if self._library is not None and not self.holders and while_others_wait(self._library.m.reset):
                self._library._destroy()
                self._library = None
            return self._library is None
        finally:
            self._changing.release()

    def count_idle_draw(self) -> None:
        self._idle_draws += 1
        if self._idle_draws >= self._patience:
            self._idle_draws = 0
            if self.remove():  # A program that needs them again and again gets to keep them.
                self._patience = min(2 * self._patience, _MOST_PATIENCE)

    def _add(self) -> None:
        # Every call passes BackendSelect, after modes, subclasses and autograd have had their turn.
        self._library = torch.library.Library("aten", "IMPL")
        for operator in _random_operators():
            self._library.impl(operator, _kernel(operator), "BackendSelect", with_keyset=True)
            self._kept.append(torch.library.get_kernel(operator, "BackendSelect"))
        if not while_others_wait(int):
            time.sleep(_DRAIN_SECONDS)  # for draws that were already past this point


kernels = Kernels()


@functools.cache
def _random_operators() -> list[Any]:
    """Factories have a kernel of their own at BackendSelect, and draw through one of these."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    with_cuda, found = set(registered("CUDA")), []
    for name in sorted(with_cuda.union(registered("CPU"))):
        if not name.startswith("aten::") or torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "BackendSelect"
        ):
            continue
        packet, _, overload = name.partition(".")
        if name in with_cuda or "Generator" in str(torch._C._get_schema(packet, overload)):
            operator = getattr(getattr(torch.ops.aten, packet.removeprefix("aten::")), overload or "default")
            if torch.Tag.nondeterministic_seeded in operator.tags:
                found.append(operator)
    return found


def _kernel(operator: Any) -> Callable[..., Any]:
    keys = torch._C.DispatchKey
    cpu, cuda, below = keys.CPU, keys.CUDA, torch._C._dispatch_keyset_full_after(keys.BackendSelect)
    names, redispatch = [argument.name for argument in operator._schema.arguments], operator.redispatch
    # On the CPU, whatever draws takes a generator. Attention has the tag too, but never draws there.
    takes_generator = "generator" in names
    place = names.index("generator") if takes_generator else len(names)

    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not kernels.holders:
            kernels.count_idle_draw()
        if keyset.has(cuda):
            device, turn = _cuda_device(*args, *kwargs.values()), on_cuda
        elif takes_generator and keyset.has(cpu):
            device, turn = CPU, on_cpu
        else:
            return redispatch(keyset & below, *args, **kwargs)
        given = args[place] if place < len(args) else kwargs.get("generator")
        with turn.outer:
            if given is not None and given._cdata != generator(device)._cdata:
                return redispatch(keyset & below, *args, **kwargs)
            with turn.lock:
                turn.before(device)
                return redispatch(keyset & below, *args, **kwargs)

    return kernel


def _cuda_device(*arguments: object) -> int:
    with torch._C.DisableTorchFunction():
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.is_cuda:
                return argument.get_device()
    return torch.cuda.current_device()
