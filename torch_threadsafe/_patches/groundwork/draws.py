"""Sends every draw from one of torch's default generators through Python, whoever makes it.

Each operator that draws gets a Python kernel. That costs some microseconds a draw, so they are added only
when a patch first needs them. They then stay: the dispatcher can take a kernel in while other threads use
its operator, but not take one out.
"""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from ..._core.locks import new_lock
from ..._core.stream import Generator
from ..._core.turns import Turns

DISPATCHER = (
    "torch._C: DispatchKey.BackendSelect _dispatch_keyset_full_after _dispatch_has_kernel_for_dispatch_key "
    "_dispatch_get_registrations_for_dispatch_key _get_schema DisableTorchFunction"
)

_DRAIN_SECONDS = 0.02
_Operator = Callable[..., Any]


class Cpu:
    lock = new_lock()
    generator: Generator | None = None
    """None unless the patch `random_streams` is applied."""


class _Locks(dict[int, Any]):
    """By device."""

    def __missing__(self, device: int) -> Any:
        return self.setdefault(device, new_lock())


class Cuda:
    locks: ClassVar = _Locks()
    generator: Callable[[int], Generator] | None = None
    wrappers: Mapping[str, _Operator] = {}
    """By operator. Each is called as `wrapper(generator, run, *args, **kwargs)`, before the draw."""
    gate: Turns | None = None
    """Where a draw has to wait for a capture to end, even one from a generator of the program's own."""


_adding = new_lock()  # never waited for under a generator's lock
_library: list[Any] = []


def intercept() -> None:
    if _library:
        return
    with _adding:
        if not _library:
            # Every call passes BackendSelect, after modes, subclasses and autograd have had their turn.
            library = torch.library.Library("aten", "IMPL")
            for operator in _random_operators():
                library.impl(operator, _kernel(operator), "BackendSelect", with_keyset=True)
            time.sleep(_DRAIN_SECONDS)  # for draws that were already past this point
            _library.append(library)


def is_capturing() -> bool:
    """A capture records no seed or offset. Each replay takes them from the stream of its own caller."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def draw_on_cuda(device: int, function: _Operator, /, *args: Any, **kwargs: Any) -> Any:
    if Cuda.generator is not None and not is_capturing():
        return Cuda.generator(device).draw(function, args, kwargs)
    with Cuda.locks[device]:
        return function(*args, **kwargs)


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


def _kernel(operator: Any) -> _Operator:
    keys, name = torch._C.DispatchKey, operator.name()
    names = [argument.name for argument in operator._schema.arguments]
    place = names.index("generator") if "generator" in names else len(names)
    dropout = names.index("dropout_p") if "dropout_p" in names else None
    routes: dict[int, tuple[_Operator, bool, bool]] = {}  # by key set; asking one is as slow as a small draw

    def route(keyset: Any) -> tuple[_Operator, bool, bool]:
        below = keyset & torch._C._dispatch_keyset_full_after(keys.BackendSelect)
        on_cuda = keyset.has(keys.CUDA)
        # On the CPU, whatever draws takes a generator. Attention has the tag too, but never draws there.
        on_cpu = "generator" in names and keyset.has(keys.CPU) and not on_cuda
        found = functools.partial(operator._handle.redispatch_boxed, below), on_cpu, on_cuda
        return routes.setdefault(keyset.raw_repr(), found)

    def kernel(keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
        run, on_cpu, on_cuda = routes.get(keyset.raw_repr()) or route(keyset)
        if dropout is not None and not (args[dropout] if dropout < len(args) else kwargs.get("dropout_p")):
            return run(*args, **kwargs)  # Attention leaves the generator alone unless it drops something.
        given = args[place] if place < len(args) else kwargs.get("generator")
        if on_cpu:
            if (own := Cpu.generator) is not None and (given is None or given._cdata == own.real._cdata):
                return own.draw(run, args, kwargs)
        elif on_cuda:
            device = _cuda_device(*args, *kwargs.values())
            default: Any = torch.cuda.default_generators[device]
            if given is None or given._cdata == default._cdata:
                run = functools.partial(draw_on_cuda, device, run)
                if (wrapper := Cuda.wrappers.get(name)) and Cuda.generator is not None:
                    run = functools.partial(wrapper, Cuda.generator(device), run)
            if Cuda.gate is not None:
                return Cuda.gate.run(None, run, *args, **kwargs)
        return run(*args, **kwargs)

    return kernel


def _cuda_device(*arguments: object) -> int:
    with torch._C.DisableTorchFunction():
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.is_cuda:
                return argument.get_device()
    return torch.cuda.current_device()
