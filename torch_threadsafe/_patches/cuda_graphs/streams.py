"""A tree of CUDA graphs warms up and records on a side stream, as if no other thread used the device.

The stream is one of 32 that torch hands out in rotation, so another thread's work can land in the capture.
Inputs are freed while that stream still reads them, and another thread's next tensor takes their memory.
Every thread's cuBLAS workspace is freed before and after, even one that a matrix product is about to use.
So is one whose address is in a graph that the program has captured itself.
Each gives wrong numbers without an error. Here a tree has a stream and workspaces that nothing else uses.
"""

import ctypes
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

import torch

from ..._core import context
from ..._core.attributes import swapped
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import wrap_in_place
from ..._errors import ThreadSafetyWarning
from ..._patch import NotNeeded, Patch
from ..groundwork import PER_THREAD
from .capture import programs_graphs
from .turns import header_mentions, recording

patch = Patch(
    "cudagraph_streams",
    "recording a CUDA graph shares no stream or memory with other threads",
    uses=PER_THREAD,
)

_TREES = "torch._inductor.cudagraph_trees"
_RECORDING_STEPS = ("run_eager", "record_function")
_RECORDS = f"{_TREES}: CUDAGraphTreeManager.run_eager CUDAGraphTreeManager.record_function"
_IN_C = "_cuda_beginAllocateCurrentThreadToPool _cuda_endAllocateToPool _cuda_clearCublasWorkspaces"
_NON_BLOCKING = 1  # or any use of the default stream would invalidate a capture


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    driver = torch.cuda._utils
    library, pointer = driver._get_gpu_runtime_library(), ctypes.c_void_p()
    create = library.hipStreamCreateWithFlags if torch.version.hip else library.cuStreamCreate
    driver._check_cuda(create(ctypes.byref(pointer), _NON_BLOCKING))
    return torch.cuda.ExternalStream(pointer.value, device)


class _Lane:
    """A stream, and the cuBLAS workspaces that torch keeps for it. One tree at a time has the use of it.

    Lanes are handed on and never destroyed, since torch can free workspaces only all at once.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = _new_stream(device)
        self.handles: set[int] = set()  # each thread has a cuBLAS handle, and each handle a workspace here
        # Never released, so that the graphs keep their workspace even if a program frees them all.
        self._pool = torch.cuda.graph_pool_handle()

    def provide_workspaces(self) -> None:
        """Have the calling thread's workspaces made now, or they would be made in the tree's pool."""
        device = self.stream.device
        torch.cuda.synchronize(device)  # the operands may lie where an earlier graph has its workspace
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.cuda.stream(self.stream),
        ):
            torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, self._pool)
            try:
                self.handles.add(torch.cuda.current_blas_handle())
                matrix = torch.zeros(16, 16, dtype=torch.float32, device=device)
                torch.addmm(matrix[0], matrix, matrix)  # a bias selects cuBLASLt, which has its own
            finally:
                torch._C._cuda_endAllocateToPool(device.index, self._pool)


_idle: list[_Lane] = []  # finalisers append; only the holder of `recording` removes


def _take_lane(device: torch.device) -> _Lane:
    """A new thread inherits an ended thread's handle. Give it that thread's lane, so that none pile up."""
    with recording:
        lanes = [lane for lane in _idle if lane.stream.device == device]
        if context.is_threaded() or any(lane.handles for lane in lanes):
            with torch.cuda.stream(torch.cuda.default_stream(device)):  # asking makes a workspace there
                handle = torch.cuda.current_blas_handle()
            lanes = [lane for lane in lanes if handle in lane.handles or not lane.handles]
        if not lanes:
            return _Lane(device)
        _idle.remove(lanes[0])
        return lanes[0]


class _LaneStream:
    """Takes the assignment of a tree's `stream`. With no `__get__`, reads go to the instance."""

    def __set__(self, tree: Any, stream: Any) -> None:
        if stream.device.type == "cuda":
            tree._threadsafe_lane = lane = _take_lane(stream.device)
            tree._threadsafe_hand_on = weakref.finalize(tree, _idle.append, lane)
            stream = lane.stream
        vars(tree)["stream"] = stream


@patch.step(
    f"{_TREES}: CUDAGraphTreeManager.shutdown", "torch.cuda._utils: _get_gpu_runtime_library _check_cuda"
)
def _own_stream(edits: Edits, trees: ModuleType) -> None:
    def shutdown(wrapped: Any, tree: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapped(*args, **kwargs)
        if hasattr(tree, "_threadsafe_hand_on"):
            tree._threadsafe_hand_on()

    edits.add(trees.CUDAGraphTreeManager, "stream", _LaneStream())
    edits.wrap(trees.CUDAGraphTreeManager, "shutdown", shutdown)


@patch.step(_RECORDS, f"{_TREES}: CUDAGraphTreeManager._get_cuda_graph_recorded_tensor_checker")
def _hold_inputs(edits: Edits, trees: ModuleType) -> None:
    def holding(wrapped: Any, tree: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not context.is_threaded():
            return wrapped(*args, **kwargs)
        # The tree's own tensors must die when they always do, and no other thread allocates from its pool.
        is_trees = tree._get_cuda_graph_recorded_tensor_checker()
        held = [t.untyped_storage() for t in args[0] if isinstance(t, torch.Tensor) and not is_trees(t)]
        try:
            return wrapped(*args, **kwargs)
        finally:
            held.clear()  # by now the caller's stream waits for the tree's

    for name in _RECORDING_STEPS:
        expect_parameters(getattr(trees.CUDAGraphTreeManager, name), "self", "new_inputs")
        edits.wrap(trees.CUDAGraphTreeManager, name, holding)


@patch.step(
    _RECORDS,
    f"{_TREES}: clear_cublas_manager|tree_backend.clear_cublas_manager",
    f"torch._C: DisableTorchFunction _DisableTorchDispatch {_IN_C if torch.backends.cuda.is_built() else ''}",
    needs=[_own_stream],
)
def _workspaces(edits: Edits, trees: ModuleType) -> None:
    optional = header_mentions("ATen/cuda/CUDAContextLight.h", "isCUDABlasWorkspaceCachingEnabled")
    if optional and os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE", "0") == "0":
        raise NotNeeded("this torch keeps no cuBLAS workspace between operators")
    home = getattr(trees, "tree_backend", trees)
    clearing = home.clear_cublas_manager

    def sparing(wrapped: Any, tree: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (hasattr(tree, "_threadsafe_lane") and (context.is_threaded() or programs_graphs)):
            return wrapped(*args, **kwargs)
        with swapped(home, "clear_cublas_manager", functools.partial(_lane_workspaces, tree, clearing)):
            return wrapped(*args, **kwargs)

    for name in _RECORDING_STEPS:
        edits.wrap(trees.CUDAGraphTreeManager, name, sparing)


@contextmanager
def _lane_workspaces(tree: Any, clearing: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Keep workspaces out of the tree's pool, as `clearing` does, without freeing any if that can be done."""
    if _uses_other_streams(tree):
        with clearing():
            yield
        return
    with recording:
        tree._threadsafe_lane.provide_workspaces()
    yield
    if _uses_other_streams(tree):  # it may have made a workspace for one of them, in its pool
        torch._C._cuda_clearCublasWorkspaces()
        warnings.warn(
            'A function compiled with mode="reduce-overhead" uses streams of its own. Recording it frees '
            "every thread's cuBLAS workspace, which can corrupt other threads' eager matrix products, and "
            "graphs that the program has captured itself. Let it finish recording before they begin.",
            ThreadSafetyWarning,
            stacklevel=1,
        )


def _uses_other_streams(tree: Any) -> bool:
    segments = torch.cuda.memory_snapshot(tree.cuda_graphs_thread_pool, include_traces=False)
    return any(segment["stream"] != tree.stream.cuda_stream for segment in segments)


@patch.step(
    "torch.cuda.graphs: graph.__init__ graph.default_capture_stream",
    "torch.cuda._utils: _get_gpu_runtime_library _check_cuda",
)
def _default_capture_stream(edits: Edits, graphs: ModuleType) -> None:
    """`torch.cuda.graph` takes its stream from the same rotation. Captures take turns, so one will do."""

    @functools.cache
    def stream_on(device: int) -> torch.cuda.Stream:
        torch.cuda.synchronize(device)  # which also gives a new thread its CUDA context
        return _new_stream(torch.device("cuda", device))

    def init(original: Callable[..., None], /, self: Any, stream: Any, **rest: Any) -> None:
        if stream is None and torch.cuda.is_available() and context.is_threaded():
            stream = stream_on(torch.cuda.current_device())
        original(self, stream=stream, **rest)

    expect_parameters(graphs.graph.__init__, "self", "cuda_graph", "pool", "stream")
    wrap_in_place(edits, graphs.graph.__init__, init)
