"""`mode="reduce-overhead"` keeps a tree of CUDA graphs per thread, but only in part.

The tree may exist only for the thread that imported it (an AssertionError in `get_obj`). A compiled function
stays bound to the tree of its first caller, so a second thread overwrites the first one's inputs and
outputs. Here each thread has its own graphs and memory pool. When it ends they pass to the next new thread,
so that a server with a thread for each request replays graphs too.
"""

import ctypes
import functools
import gc
import sys
import threading
import traceback
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch

from ..._core.context import here
from ..._core.locks import is_held
from ..._core.slot import OwnObject, PerThread
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import redirect, wrap_in_place
from ..._errors import ThreadSafetyWarning
from ..._patch import NotNeeded, Patch
from ..._stats import count
from ..._targets import expects_its_targets
from ..groundwork import PER_THREAD
from . import turns

patch = Patch(
    "cudagraph_trees", 'each thread has its own graphs under mode="reduce-overhead"', uses=PER_THREAD
)

_TREES = "torch._inductor.cudagraph_trees"
_Compiled = Callable[[list[Any]], Any]


@patch.step(f"{_TREES}: get_obj local reset_cudagraph_trees", "torch._C: _is_key_in_tls", until="2.12")
def _own_tree(edits: Edits, trees: ModuleType) -> None:
    if hasattr(trees, "_initialize_tls"):
        raise NotNeeded("this torch sets up a tree for each thread")
    expect_parameters(trees.get_obj, "local", "attr_name")
    fresh: dict[str, Callable[[], Any]] = {
        "tree_manager_containers": dict,
        "tree_manager_locks": lambda: defaultdict(threading.Lock),
    }
    state: PerThread[dict[str, Any]] = PerThread(
        factory=lambda: {name: getattr(trees.local, name, make()) for name, make in fresh.items()}
    )
    edits.replace(trees, "get_obj", lambda local, attr_name: state.get()[attr_name])
    redirect(edits, trees.reset_cudagraph_trees, {"torch._C._is_key_in_tls": lambda key: True})


@patch.step("torch._C: _stash_obj_in_tls", until="2.11")
def _importing_thread(edits: Edits) -> None:
    """Importing the trees stashes the importer's in torch's thread-local state, where `get_obj` finds it.

    torch 2.11 takes no reference to what it stashes but drops one when the thread ends, so the process then
    crashes. Our `get_obj` does not look there, so the stash is left out on a thread that can end.
    """
    if not expects_its_targets(_importing_thread):  # nothing short of provoking the crash would show it
        raise NotNeeded("this torch holds a reference to what it stashes")
    stash = torch._C._stash_obj_in_tls

    def stash_unless_tree(key: str, value: object) -> None:
        if not key.startswith("tree_manager_") or threading.current_thread() is threading.main_thread():
            stash(key, value)

    edits.replace(torch._C, "_stash_obj_in_tls", stash_unless_tree)
    if (local := getattr(sys.modules.get(_TREES), "local", None)) is not None:  # It is too late for that.
        for stashed in _values_on_all_threads(local):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stashed))


def _values_on_all_threads(local: threading.local) -> list[object]:
    """A thread-local refers to one table, which has each thread's dict."""
    tables = [table for table in gc.get_referents(local) if type(table) is dict]
    return [value for table in tables for own in list(table.values()) for value in list(own.values())]


@patch.step(
    f"{_TREES}: get_manager", "torch._inductor.output_code: maybe_handle_backward_generation", until="2.15"
)
def _backward_without_graph(edits: Edits, trees: ModuleType, output_code: ModuleType) -> None:
    """A backward pass that has no graph tells the tree that it has run: the tree of its own caller."""

    class CallersTree:
        def __init__(self, device_index: int, create_if_none_exists: bool) -> None:
            self.set_to_running_backward = functools.partial(_backward_has_run, trees, device_index)

    redirect(edits, output_code.maybe_handle_backward_generation, {f"{_TREES}.get_manager": CallersTree})


def _backward_has_run(trees: ModuleType, device_index: int) -> None:
    if (manager := trees.get_manager(device_index, create_if_none_exists=False)) is not None:
        manager.set_to_running_backward()


class _ByThread(dict["_Graphs", _Compiled]):
    """Each thread's graphed version of one function. They go with the function, or with their thread."""


class _Graphs:
    """A set of trees, and the functions that have been graphed in them. One thread at a time has them."""

    def __init__(self) -> None:
        self.functions: weakref.WeakValueDictionary[int, _ByThread] = weakref.WeakValueDictionary()
        self._containers: dict[int, Any] = {}
        _all_graphs.add(self)

    def _trees(self) -> list[Any]:
        trees = [container.tree_manager for container in self._containers.values()]
        return [tree for tree in trees if tree is not None and tree.graph is not None]

    def outputs_are_dead(self) -> bool:
        return all(t.current_node is None or t.current_node.all_outputs_are_dead() for t in self._trees())

    def give_to_caller(self) -> None:
        for tree in self._trees():
            tree.running_forwards_with_pending_backwards = False
            tree._threadsafe_warmed_elsewhere = set(tree.warmed_up_functions)
        trees = torch._inductor.cudagraph_trees
        own = trees.get_obj(trees.local, "tree_manager_containers")
        own.update(self._containers)
        self._containers = own
        here().on_exit.append(self._set_aside)

    def _set_aside(self) -> None:
        self._containers = dict(self._containers)
        for tree in self._trees():  # the next thread may use another stream
            torch.cuda.synchronize(tree.device_index)
        _spare.append(self) if self._trees() else self.release()

    def release(self) -> None:
        with turns.recording:
            for tree in self._trees():
                # Outputs of a replay do not own their memory. Those still in use must outlive the pool.
                if tree.path_state.name == "EXECUTION":
                    tree.apply_checkpoint_execution_state_in_allocator()
                tree.shutdown()
            self._containers.clear()
            for versions in list(self.functions.values()):
                del versions[self]
        _all_graphs.discard(self)


_all_graphs: weakref.WeakSet[_Graphs] = weakref.WeakSet()
_spare: list[_Graphs] = []  # those of ended threads, oldest first; whoever removes one has the use of it


def _claim(graphs: _Graphs) -> bool:
    try:
        _spare.remove(graphs)
    except ValueError:
        return False
    return True


def _graphs_for_this_thread() -> _Graphs:
    """An ended thread's, unless a replay would overwrite outputs of theirs that somebody still has."""
    for graphs in _spare[::-1]:
        if _claim(graphs):
            if graphs.outputs_are_dead():
                break
            _spare.insert(0, graphs)
    else:
        for oldest in _spare[:-1][:1]:  # or they would pile up in a program that keeps its outputs
            if _claim(oldest):
                oldest.release()
        graphs = _Graphs()
    graphs.give_to_caller()
    return graphs


def _release_spare_graphs() -> None:
    if _spare and not is_held(turns.recording):  # recording empties the cache too, and that is no request
        with turns.recording_if_free() as held:
            for graphs in _spare.copy() if held else ():
                if _claim(graphs):
                    graphs.release()


_graphs = OwnObject(PerThread(factory=_graphs_for_this_thread))


class _Busy(Exception):
    """Another thread has been recording for too long."""


def _for_each_thread(graph: Callable[[list[Any]], _Compiled], without_graph: _Compiled) -> _Compiled:
    versions = _ByThread()
    version_of = versions.get

    def run(inputs: list[Any]) -> Any:
        try:
            own = version_of(_graphs.value)
            if own is None:
                own = versions[_graphs.value] = graph(inputs)
                _graphs.value.functions[id(versions)] = versions
            return own(inputs)
        except _Busy:
            count("cudagraph_fallbacks")
            warnings.warn(
                f"Another thread has been recording a CUDA graph for over {turns.PATIENCE_SECONDS:.0f} s, "
                "so this call runs its compiled kernels without one. torch_threadsafe.stats() counts these.",
                ThreadSafetyWarning,
                stacklevel=1,
            )
            return without_graph(inputs)

    return run


def _can_fall_back() -> bool:
    """Whether the caller is inside `run` above. A flag would cost every replay its upkeep."""
    stack = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_globals is globals() and frame.f_code.co_name == "run" for frame, _ in stack)


def _in_turn(wrapped: Any, tree: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give up waiting only while the call has changed nothing, and can still run without a graph."""
    committed = tree is not None and vars(tree).pop("_threadsafe_committed", False)
    while True:
        with turns.recording_if_free() as held:
            if held:
                return wrapped(*args, **kwargs)
        if not committed and _can_fall_back():
            raise _Busy


def _committing(wrapped: Any, tree: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Once the allocator has been set to the tree's state, a warm-up or a recording must follow."""
    _in_turn(wrapped, tree, args, kwargs)
    tree._threadsafe_committed = True


_MANAGER = " ".join(
    f"CUDAGraphTreeManager.{name}"
    for name in ("apply_checkpoint_execution_state_in_allocator", "run_eager", "record_function", "shutdown")
)


@patch.step(
    f"{_TREES}: cudagraphify_impl reset_cudagraph_trees get_obj local get_manager {_MANAGER}",
    "torch._C: _set_cached_tensors_enabled",
)
def _own_graphs(edits: Edits, trees: ModuleType) -> None:
    def cudagraphify(
        original: Callable[..., _Compiled], model: _Compiled, _: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        def without_graph(inputs: list[Any]) -> Any:
            if kwargs.get("is_backward"):
                _backward_has_run(trees, kwargs["device_index"])
            return model(inputs)

        return _for_each_thread(lambda inputs: original(model, inputs, *args, **kwargs), without_graph)

    def set_cached_tensors_enabled(enabled: bool) -> None:
        _release_spare_graphs()
        if enabled or not set(_all_graphs) - {_graphs.value}:  # reset() ends no running thread's trees
            torch._C._set_cached_tensors_enabled(enabled)

    expect_parameters(trees.cudagraphify_impl, "model", "inputs")
    wrap_in_place(edits, trees.cudagraphify_impl, cudagraphify)
    prefix = "" if hasattr(trees, "_set_cached_tensors_enabled") else "torch._C."
    redirect(
        edits,
        trees.reset_cudagraph_trees,
        {f"{prefix}_set_cached_tensors_enabled": set_cached_tensors_enabled},
    )

    manager = trees.CUDAGraphTreeManager
    edits.wrap(manager, "apply_checkpoint_execution_state_in_allocator", _committing)
    for name in ("__init__", "run_eager", "record_function"):
        edits.wrap(manager, name, _in_turn)
    if hasattr(trees, "graph_capture_lock"):  # ours covers the same steps and more; two would need an order
        edits.replace(trees, "graph_capture_lock", nullcontext())


@patch.step(
    f"{_TREES}: CUDAGraphTreeManager.record_function CUDAGraphTreeManager.run_eager CompilationMode.BACKWARD",
    needs=[_own_graphs],
)
def _warm_up_again(edits: Edits, trees: ModuleType) -> None:
    """cuDNN keeps its handle and its plans for each thread, and cannot make them during a capture."""

    def record(wrapped: Any, tree: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs, function_id = args
        if function_id in vars(tree).get("_threadsafe_warmed_elsewhere", ()):
            tree._threadsafe_warmed_elsewhere.discard(function_id)
            function = tree.ids_to_funcs[function_id]
            if function.mutated_input_idxs or tree.id_to_mode[function_id] is trees.CompilationMode.BACKWARD:
                return tree.run_eager(inputs, function_id)  # it cannot be run twice
            with torch.random.fork_rng(devices=[tree.device_index]):
                function.model(list(inputs))
        return wrapped(*args, **kwargs)

    expect_parameters(trees.CUDAGraphTreeManager.record_function, "self", "new_inputs", "function_id")
    edits.wrap(trees.CUDAGraphTreeManager, "record_function", record)


@patch.step("torch.cuda.memory: empty_cache", needs=[_own_graphs])
def _empty_cache(edits: Edits, memory: ModuleType) -> None:
    def empty_cache(original: Callable[[], None], /) -> None:
        _release_spare_graphs()
        original()

    wrap_in_place(edits, memory.empty_cache, empty_cache)


@patch.step("torch._inductor.compile_fx: cudagraphify_impl", f"{_TREES}: get_obj local")
def _own_plain_graphs(edits: Edits, compile_fx: ModuleType) -> None:
    """With `triton.cudagraph_trees = False`, a function has one graph and one set of buffers."""

    def cudagraphify(
        original: Callable[..., _Compiled], /, model: _Compiled, inputs: Any, **rest: Any
    ) -> Any:
        return _for_each_thread(lambda inputs: _in_turn(original, None, (model, inputs), rest), model)

    expect_parameters(compile_fx.cudagraphify_impl, "model", "inputs")
    wrap_in_place(edits, compile_fx.cudagraphify_impl, cudagraphify)
