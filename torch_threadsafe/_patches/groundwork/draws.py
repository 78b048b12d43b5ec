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
    "_dispatch_get_registrations_for_dispatch_key _get_schema"
)
CPU = -1
"""Stands for the CPU where other numbers are CUDA devices."""

_DRAIN_SECONDS = 0.05
_LEAST_PATIENCE, _MOST_PATIENCE = 64, 1 << 16


class RandomOperators:
    """The operators of one backend that draw random numbers."""

    def __init__(self, backend: str) -> None:
        self.lock = ForkSafeLock()
        """Held during a draw. torch's own lock on a generator does not reach from one call to the next."""
        self.outer: AbstractContextManager[None] = nullcontext()
        """Entered before the lock."""
        self.before: Callable[[int], None] = lambda device: None
        """Called under the lock."""
        self.holders: set[object] = set()
        self._backend = backend
        self._changing = ForkSafeLock()  # held while kernels come or go; taken after `lock` or without it
        self._library: Any = None
        self._kernels: list[object] = []  # kept for good: a thread may remove the one that it is running
        self._idle_draws, self._patience = 0, _LEAST_PATIENCE

    def hold(self, holder: object) -> None:
        """See every draw from now on, until `holder` is taken out of `holders`."""
        with self._changing:
            self.holders.add(holder)
            self._idle_draws = 0
            if self._library is None:
                self._add_kernels()

    def remove_kernels(self) -> bool:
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

    @functools.cached_property
    def _operators(self) -> list[Any]:
        """Factories have a kernel of their own at BackendSelect, and draw through one of these."""
        found = []
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(self._backend):
            if not name.startswith("aten::") or torch._C._dispatch_has_kernel_for_dispatch_key(
                name, "BackendSelect"
            ):
                continue
            packet, _, overload = name.partition(".")
            # On the CPU, whatever draws takes a generator. Attention has the tag too, but never draws there.
            if self._backend == "CPU" and "Generator" not in str(torch._C._get_schema(packet, overload)):
                continue
            operator = getattr(getattr(torch.ops.aten, packet.removeprefix("aten::")), overload or "default")
            if torch.Tag.nondeterministic_seeded in operator.tags:
                found.append(operator)
        return found

    def _add_kernels(self) -> None:
        # Every call passes BackendSelect, after modes, subclasses and autograd have had their turn.
        self._library = torch.library.Library("aten", "IMPL")
        for operator in self._operators:
            self._library.impl(operator, self._kernel(operator), "BackendSelect", with_keyset=True)
            self._kernels.append(torch.library.get_kernel(operator, "BackendSelect"))
        if not while_others_wait(int):
            time.sleep(_DRAIN_SECONDS)  # for draws that were already past this point

    def _kernel(self, operator: Any) -> Callable[..., Any]:
        keys = torch._C.DispatchKey
        backend, below = (
            getattr(keys, self._backend),
            torch._C._dispatch_keyset_full_after(keys.BackendSelect),
        )
        names, redispatch = [argument.name for argument in operator._schema.arguments], operator.redispatch
        place = names.index("generator") if "generator" in names else len(names)
        is_cpu = self._backend == "CPU"

        def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self.holders:
                self._count_idle_draw()
            if not keyset.has(backend):
                return redispatch(keyset & below, *args, **kwargs)
            device = CPU if is_cpu else _cuda_device(*args, *kwargs.values())
            given = args[place] if place < len(args) else kwargs.get("generator")
            with self.outer:
                if given is not None and given._cdata != generator(device)._cdata:  # the program's own
                    return redispatch(keyset & below, *args, **kwargs)
                with self.lock:
                    self.before(device)
                    return redispatch(keyset & below, *args, **kwargs)

        return kernel

    def _count_idle_draw(self) -> None:
        self._idle_draws += 1
        if self._idle_draws >= self._patience:
            self._idle_draws = 0
            if self.remove_kernels():  # A program that needs them again and again gets to keep them.
                self._patience = min(2 * self._patience, _MOST_PATIENCE)


def _cuda_device(*arguments: object) -> int:
    on_gpu = (a.get_device() for a in arguments if isinstance(a, torch.Tensor) and a.is_cuda)
    return next(on_gpu, torch.cuda.current_device())


def generator(device: int) -> Any:
    return torch.default_generator if device == CPU else torch.cuda.default_generators[device]


on_cpu, on_cuda = RandomOperators("CPU"), RandomOperators("CUDA")


def operators(device: int) -> RandomOperators:
    return on_cpu if device == CPU else on_cuda
