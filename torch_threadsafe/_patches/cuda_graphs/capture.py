"""While one thread captures a CUDA graph, ordinary calls in the others break it, or break themselves.

A device-wide synchronise invalidates the capture ("operation failed due to a previous error during
capture"). Emptying the allocator's cache trips its assertions. Where the random generator has one capture
state for the process, another thread's draw raises "Offset increment outside graph capture", and two
replays can be handed the same random numbers. Here those calls pause until the capture is over.
"""

import functools
import threading
import time
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from ..._patch import NotNeeded, Patch
from ..._primitives.edits import Edits
from ..._primitives.forks import ForkSafeLock
from ..._primitives.per_thread import has_company
from ..groundwork import PER_THREAD
from .turns import gate, header_mentions, recording, recording_if_free

patch = Patch(
    "cuda_capture",
    "other threads' synchronising and random draws pause during a graph capture",
    uses=PER_THREAD,
)

_DRAIN_SECONDS = 0.05
_drawing = ForkSafeLock()  # held while work that draws random numbers is launched; taken inside the gate

_GRAPHS = "torch.cuda.graphs: CUDAGraph.capture_begin CUDAGraph.capture_end CUDAGraph.replay"
_SYNCHRONISE = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
_EMPTY_CACHE = ("_cuda_emptyCache", "_accelerator_emptyCache")
_DISPATCHER = (
    "DispatchKey.BackendSelect _dispatch_keyset_full_after _dispatch_get_registrations_for_dispatch_key "
    "_dispatch_has_kernel_for_dispatch_key"
)
_IN_C = [*_SYNCHRONISE, *_EMPTY_CACHE, _DISPATCHER] if torch.backends.cuda.is_built() else []


@patch.step(_GRAPHS, f"torch._C: {' '.join(_IN_C)}")
def _pause_others(edits: Edits, graphs: ModuleType) -> None:
    if not torch.backends.cuda.is_built():
        raise NotNeeded("this torch is built without CUDA")
    draws = RandomOperators() if _generator_has_one_capture_state() else None

    def begin(wrapped: Any, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with ExitStack() as held:
            held.enter_context(recording)
            company = has_company()
            if company and draws is not None:
                draws.pass_through_gate()
            gate.close()
            held.callback(gate.open)
            if company:
                # Beginning a capture resets the seed that the other graphs read.
                torch.cuda.synchronize()
                held.callback(torch.cuda.current_stream().synchronize)
                # Autograd's device thread may be waiting at the gate on another thread's behalf.
                held.enter_context(torch.autograd.set_multithreading_enabled(False))
            wrapped(*args, **kwargs)
            graph._threadsafe_held, graph._threadsafe_device = held.pop_all(), torch.cuda.current_device()
            vars(graph).pop("_threadsafe_draws", None)

    def end(wrapped: Any, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with vars(graph).pop("_threadsafe_held", ExitStack()):
            wrapped(*args, **kwargs)

    edits.wrap(graphs.CUDAGraph, "capture_begin", begin)
    edits.wrap(graphs.CUDAGraph, "capture_end", end)
    for name in _SYNCHRONISE:
        edits.wrap(torch._C, name, _inside_gate)
    for name in _EMPTY_CACHE:
        edits.wrap(torch._C, name, _between_recordings)
    if draws is not None:
        _take_turns_to_draw(edits, graphs.CUDAGraph, draws)
        edits.on_undo(draws.restore)


def _generator_has_one_capture_state() -> bool:
    return header_mentions("ATen/cuda/CUDAGeneratorImpl.h", "bool capturing_") is not False


def _inside_gate(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with gate:
        return wrapped(*args, **kwargs)


def _between_recordings(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # Giving up is harmless: the allocator keeps its cache during a recording in any case.
    with recording_if_free() as held:
        if held:
            wrapped(*args, **kwargs)


class RandomOperators:
    """Sends the operators that draw random numbers through the gate, whoever calls them.

    Each then costs a call into Python, so this happens only once a graph is captured, or one that draws is
    replayed, beside another thread. It then stays: the dispatcher cannot drop a kernel that is in use.
    """

    def __init__(self, backend: str = "CUDA") -> None:
        self._backend = backend
        self._library: Any = None
        self._threads_seen = 0

    def pass_through_gate_in_company(self) -> None:
        """Cheap enough for each replay: it looks for company only when the number of threads has changed."""
        if self._library is None and (threads := threading.active_count()) != self._threads_seen:
            self._threads_seen = threads
            if has_company():
                with recording:
                    self.pass_through_gate()

    def pass_through_gate(self) -> None:
        if self._library is not None:
            return
        keys = torch._C.DispatchKey
        backend, below = (
            getattr(keys, self._backend),
            torch._C._dispatch_keyset_full_after(keys.BackendSelect),
        )

        def kernel(operator: Any, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not keyset.has(backend):
                return operator.redispatch(keyset & below, *args, **kwargs)
            # A replay reads the generator's offset and advances it later, without the generator's lock.
            with gate, _drawing:
                return operator.redispatch(keyset & below, *args, **kwargs)

        # Every thread's calls pass BackendSelect. Only factories have a kernel there, and they draw through
        # the operators that get one here.
        self._library = torch.library.Library("aten", "IMPL")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(self._backend):
            namespace, _, overload = name.partition("::")
            if namespace == "aten" and not torch._C._dispatch_has_kernel_for_dispatch_key(
                name, "BackendSelect"
            ):
                packet, _, variant = overload.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), variant or "default")
                if torch.Tag.nondeterministic_seeded in operator.tags:
                    self._library.impl(
                        operator, functools.partial(kernel, operator), "BackendSelect", with_keyset=True
                    )
        time.sleep(_DRAIN_SECONDS)  # for draws that were already past this point

    def restore(self) -> None:
        if self._library is not None:
            self._library._destroy()


_UNKNOWN = object()  # whether a graph draws shows at its first replay, so that one is treated as if it did
_last_to_draw: dict[int, tuple[int, Any]] = {}  # by device: the thread, and its stream


def _take_turns_to_draw(edits: Edits, graph_class: Any, draws: RandomOperators) -> None:
    """All graphs on a device read their seed from one tensor, which each replay that draws fills first."""
    original = graph_class.replay
    if getattr(original, "__code__", None) and original.__code__.co_names == ("super", "replay"):
        original = graph_class.__base__.replay  # it only passes the call on, so ours can take its place

    @functools.wraps(graph_class.replay)
    def replay(graph: Any) -> None:
        if not graph._threadsafe_draws:
            original(graph)
            return
        if graph._threadsafe_draws is not _UNKNOWN:
            draws.pass_through_gate_in_company()
        device = getattr(graph, "_threadsafe_device", torch.cuda.current_device())
        generator, stream = torch.cuda.default_generators[device], torch.cuda.current_stream(device)
        with gate, _drawing:
            thread, earlier_stream = _last_to_draw.get(device, (None, stream))
            if thread != threading.get_ident() and earlier_stream != stream:
                stream.wait_stream(earlier_stream)
            offset = generator.get_offset()
            original(graph)
            graph._threadsafe_draws = generator.get_offset() != offset
            if graph._threadsafe_draws:
                _last_to_draw[device] = threading.get_ident(), stream

    edits.add(graph_class, "_threadsafe_draws", _UNKNOWN)
    edits.replace(graph_class, "replay", replay)
