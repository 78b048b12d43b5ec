"""While one thread captures a CUDA graph, ordinary calls in the others break it, or break themselves.

An allocation, an `item()` or a device-wide synchronise invalidates the capture ("operation failed due to a
previous error during capture"). Emptying the allocator's cache trips its assertions. Where the random
generator has one capture state for the process, another thread's draw raises "Offset increment outside graph
capture", and two replays can be handed the same random numbers. Here the first two are let through, and the
others pause until the capture is over.
"""

import functools
import threading
import weakref
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._core.locks import is_held
from ..._editing.edits import Edits
from ..._patch import NotNeeded, Patch, step
from ..groundwork import PER_THREAD, draws
from .turns import gate, header_mentions, recording, recording_if_free

_UNKNOWN = object()  # whether a graph draws shows at its first replay, so that one is treated as if it did
_last_to_draw: dict[int, tuple[int, Any]] = {}  # by device: the thread, and its stream
_captured: weakref.WeakSet[Any] = weakref.WeakSet()  # protected by `recording`
programs_graphs: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those that were not captured for `mode="reduce-overhead"`."""


def _needs_cuda() -> None:
    if not torch.backends.cuda.is_built():
        raise NotNeeded("this torch is built without CUDA")


@functools.cache
def _generator_has_one_capture_state() -> bool:
    return header_mentions("ATen/cuda/CUDAGeneratorImpl.h", "bool capturing_") is not False


def _see_all_draws() -> None:
    """From now on other threads' draws pause during a capture, and take turns with replays."""
    if _generator_has_one_capture_state():
        draws.intercept()


@step("cuda_capture", "torch.cuda.graphs: CUDAGraph.replay", draws.DISPATCHER)
def replays(edits: Edits, graphs: ModuleType) -> None:
    """A replay that draws reads the generator and advances it later, without the generator's lock.

    Also, all graphs on a device read their seed from one tensor, which each such replay fills first.
    """
    _needs_cuda()
    original = graphs.CUDAGraph.replay
    if getattr(original, "__code__", None) and original.__code__.co_names == ("super", "replay"):
        original = graphs.CUDAGraph.__base__.replay  # it only passes the call on, so ours can take its place

    @functools.wraps(graphs.CUDAGraph.replay)
    def replay(graph: Any) -> None:
        if not graph._threadsafe_draws:
            original(graph)
            return
        if context.is_threaded() and graph._threadsafe_draws is not _UNKNOWN:
            _see_all_draws()
        device = getattr(graph, "_threadsafe_device", torch.cuda.current_device())
        gate.run(None, draws.draw_on_cuda, device, replay_in_turn, graph, device)

    def replay_in_turn(graph: Any, device: int) -> None:
        generator, stream = torch.cuda.default_generators[device], torch.cuda.current_stream(device)
        thread, earlier_stream = _last_to_draw.get(device, (None, stream))
        if thread != threading.get_ident() and earlier_stream != stream:
            stream.wait_stream(earlier_stream)
        offset = generator.get_offset()
        original(graph)
        graph._threadsafe_draws = generator.get_offset() != offset
        if graph._threadsafe_draws:
            _last_to_draw[device] = threading.get_ident(), stream

    edits.add(graphs.CUDAGraph, "_threadsafe_draws", _UNKNOWN)
    edits.replace(graphs.CUDAGraph, "replay", replay)
    edits.replace(draws.Cuda, "gate", gate)


patch = Patch(
    "cuda_capture",
    "other threads' work neither breaks a graph capture nor is broken by it",
    uses=(*PER_THREAD, replays),
)

_GRAPHS = "torch.cuda.graphs: CUDAGraph.capture_begin CUDAGraph.capture_end"
_SYNCHRONISE = ("_cuda_synchronize", "_accelerator_synchronizeDevice")
_EMPTY_CACHE = ("_cuda_emptyCache", "_accelerator_emptyCache", "_host_emptyCache")
_IN_C = [*_SYNCHRONISE, *_EMPTY_CACHE] if torch.backends.cuda.is_built() else []


@patch.step(_GRAPHS, f"torch._C: {' '.join(_IN_C)}", needs=[replays])
def _pause_others(edits: Edits, graphs: ModuleType) -> None:
    _needs_cuda()

    def begin(wrapped: Any, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with ExitStack() as held:
            if not is_held(recording):
                programs_graphs.add(graph)
            held.enter_context(recording)
            company = context.is_threaded()
            if company:
                _see_all_draws()
                args, kwargs = _checking_this_thread_only(*args, **kwargs)
            held.callback(gate.enter(object()).leave)
            if company:
                # A graph's destructor edits the generator's list of graphs, as a capture does, with no lock.
                held.callback(list(_captured).clear)
                # Beginning a capture resets the seed that the other graphs read.
                torch.cuda.synchronize()
                held.callback(torch.cuda.current_stream().synchronize)
                # Autograd's device thread may be waiting at the gate on another thread's behalf.
                held.enter_context(torch.autograd.set_multithreading_enabled(False))
            wrapped(*args, **kwargs)
            _captured.add(graph)
            graph._threadsafe_held, graph._threadsafe_device = held.pop_all(), torch.cuda.current_device()
            vars(graph).pop("_threadsafe_draws", None)

    def end(wrapped: Any, graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with vars(graph).pop("_threadsafe_held", ExitStack()):
            wrapped(*args, **kwargs)

    edits.wrap(graphs.CUDAGraph, "capture_begin", begin)
    edits.wrap(graphs.CUDAGraph, "capture_end", end)
    if hasattr(graphs.CUDAGraph, "capture_end_pre"):  # its first half, which ends a capture by itself too
        edits.wrap(graphs.CUDAGraph, "capture_end_pre", end)
    for name in _SYNCHRONISE:
        edits.wrap(torch._C, name, _inside_gate)
    for name in _EMPTY_CACHE:
        edits.wrap(torch._C, name, _between_recordings)


def _checking_this_thread_only(
    pool: object = None, capture_error_mode: str = "global", *args: Any, **kwargs: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """By default CUDA forbids all threads what a capture cannot hold, such as allocating or reading back."""
    return (pool, "thread_local" if capture_error_mode == "global" else capture_error_mode, *args), kwargs


def _inside_gate(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return gate.run(None, wrapped, *args, **kwargs)


def _between_recordings(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # Giving up is harmless: the allocator keeps its cache during a recording in any case.
    with recording_if_free() as held:
        if held:
            wrapped(*args, **kwargs)
