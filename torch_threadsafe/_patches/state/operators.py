"""Puts Python code in front of one of torch's operators, whoever calls it.

It stays there: the dispatcher can take a kernel in while other threads use its operator, but not take one
out. So this is done only once a program needs it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

DISPATCHER = (
    "torch._C: DispatchKeySet DispatchKey.BackendSelect _dispatch_has_kernel_for_dispatch_key",
    "torch.library: get_kernel",
)

_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA")
_library: list[Any] = []
_calls: dict[Any, list[Callable[..., Any]]] = {}  # by operator, outermost first


def intercept(operator: Any, call: Callable[..., Any]) -> None:
    """Have `call(run, *args, **kwargs)` stand for `operator`. The caller holds the lock on blocks."""
    calls = _calls.setdefault(operator, [])
    if call in calls:
        return
    calls.append(call)
    if len(calls) > 1:
        return
    if not _library:
        _library.append(torch.library.Library("aten", "IMPL"))
    select = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)

    def redispatch(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return operator._handle.redispatch_boxed(keys - select, *args, **kwargs)

    def kernel(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for inner in calls[:0:-1]:
            run = functools.partial(inner, run)
        return call(run, *args, **kwargs)

    # Every call passes BackendSelect, unless its operator is decomposed at its autograd key.
    runs: dict[str, Callable[..., Any]] = {"BackendSelect": redispatch}
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
        runs |= {key: _at_autograd_key(operator, key) for key in _AUTOGRAD_KEYS}
        _hide_from_tracers(operator)
    for key, run in runs.items():
        _library[0].impl(operator, functools.partial(kernel, run), key, with_keyset=True)


def _at_autograd_key(operator: Any, key: str) -> Callable[..., Any]:
    """The kernel that is there now. As a rule that is the decomposition, which the backend's key has too.

    It is called by that key, since `call_boxed` keeps the GIL. An RNN would then wait with it for the mutex
    of cuDNN's dropout state, whose holder needs the GIL for a kernel of ours.
    """
    backend, has_kernel = key.removeprefix("Autograd"), torch._C._dispatch_has_kernel_for_dispatch_key
    if any(has_kernel(operator.name(), each) for each in (key, "Autograd", backend)):
        return torch.library.get_kernel(operator, key).call_boxed
    only = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, backend))
    return lambda keys, /, *args, **kwargs: operator._handle.redispatch_boxed(only, *args, **kwargs)


def _hide_from_tracers(operator: Any) -> None:
    """They dispatch in Python, and would take our kernel in place of their own decomposition."""
    has_kernel = operator.has_kernel_for_dispatch_key
    ours = [getattr(torch._C.DispatchKey, key) for key in _AUTOGRAD_KEYS]
    operator.has_kernel_for_dispatch_key = lambda k: k in operator.py_kernels if k in ours else has_kernel(k)
