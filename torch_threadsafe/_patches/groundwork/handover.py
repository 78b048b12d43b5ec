"""Passes the blocks that are in force on to the work that their code hands out.

Only our own context variable is passed on. Copying the whole context would change other libraries.
"""

import atexit
import collections
import functools
import os
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._patch import step
from ..._primitives import per_thread, scope
from ..._primitives.edits import Edits, expect_parameters
from ..._primitives.forks import ForkSafeLock
from ..._primitives.per_thread import ThreadState, this_thread
from ..._primitives.rewrite import wrap_in_place

_POOL_MODULES = ("concurrent.futures.thread", "multiprocessing.pool")


@step("handover", "threading: Thread.start")
def threads(edits: Edits, threading: ModuleType) -> None:
    def start(original: Callable[..., None], /, self: Any) -> None:
        if (blocks := scope.in_force()) and self.ident is None:
            _cover_run(self, blocks)
        original(self)

    expect_parameters(threading.Thread.start, "self")
    wrap_in_place(edits, threading.Thread.start, start)


def _cover_run(thread: Any, blocks: tuple[scope.Block, ...]) -> None:
    run, had_own = thread.run, "run" in vars(thread)
    # A pool's worker outlives the block that happened to start it, and each of its tasks is set up anyway.
    is_worker = getattr(getattr(thread, "_target", None), "__module__", None) in _POOL_MODULES

    def covered() -> Any:
        if had_own:
            thread.run = run
        else:
            del thread.run
        with scope.covered_by(blocks, set_up_thread=not is_worker):
            return run()

    thread.run = covered


@step("handover", "concurrent.futures.thread: _WorkItem.run")
def executors(edits: Edits, module: ModuleType) -> None:
    """Covering the work item, rather than its function, covers the future's callbacks too."""

    def submit(wrapped: Any, item: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapped(*args, **kwargs)
        item._threadsafe_blocks = scope.in_force()

    def run(wrapped: Any, item: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with scope.covered_by(getattr(item, "_threadsafe_blocks", ())):
            wrapped(*args, **kwargs)
        del wrapped, item  # a failed task's traceback leads to this frame, which must not lead back to it

    edits.wrap(module._WorkItem, "__init__", submit)
    edits.wrap(module._WorkItem, "run", run)


_SUBMITTERS = ("apply_async", "_map_async", "imap", "imap_unordered")


@step("handover", f"multiprocessing.pool: {' '.join(f'ThreadPool.{name}' for name in _SUBMITTERS)}")
def thread_pools(edits: Edits, pool: ModuleType) -> None:
    def covering(submit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(submit)
        def method(self: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
            return submit(self, scope.carry_scope(func) if callable(func) else func, *args, **kwargs)

        return method

    for name in _SUBMITTERS:
        expect_parameters(getattr(pool.ThreadPool, name), "self", "func")
        edits.replace(pool.ThreadPool, name, covering(getattr(pool.ThreadPool, name)))


# Autograd copies torch's own thread-local state, in which Python objects can be stashed, to the threads that
# run a backward pass. A thread stashes its ticket there, one digit under each key. The digits are small ints
# because these are never freed: torch 2.11 takes no reference to what it stashes, but drops one later.
_KEYS = ("torch_threadsafe.high", "torch_threadsafe.low")
_BASE = 256
_callers: dict[int, ThreadState] = {}  # by ticket
_tickets_lock = ForkSafeLock()  # a leaf
_ending: collections.deque[int] = collections.deque(maxlen=64)  # native ids; see _let_threads_end


@step(
    "handover",
    "torch.autograd.graph: _engine_run_backward",
    "torch._C: _stash_obj_in_tls _is_key_in_tls _get_obj_in_tls",
)
def autograd(edits: Edits, graph: ModuleType) -> None:
    def run_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = this_thread()
        if thread.ident != threading.get_ident():  # a nested pass, which works for the same caller
            return original(*args, **kwargs)
        if thread.ticket is None or not torch._C._is_key_in_tls(_KEYS[-1]):
            _stash_ticket(thread)
        outer, thread.lent = thread.lent, scope.in_force()
        try:
            return original(*args, **kwargs)
        finally:
            thread.lent = outer

    wrap_in_place(edits, graph._engine_run_backward, run_backward)
    edits.replace(per_thread, "find_caller", _find_caller)


def _find_caller() -> ThreadState | None:
    if not torch._C._is_key_in_tls(_KEYS[-1]):
        return None
    high, low = map(torch._C._get_obj_in_tls, _KEYS)
    return _callers.get(high * _BASE + low)


def _stash_ticket(thread: ThreadState) -> None:
    if thread.ticket is None:
        with _tickets_lock:
            thread.ticket = next(ticket for ticket in range(_BASE**2) if ticket not in _callers)
            _callers[thread.ticket] = thread
        thread.on_exit.insert(0, functools.partial(_hand_in_ticket, thread, threading.get_native_id()))
    for key, digit in zip(_KEYS, divmod(thread.ticket, _BASE), strict=True):
        torch._C._stash_obj_in_tls(key, digit)


def _hand_in_ticket(thread: ThreadState, native_id: int) -> None:
    del _callers[thread.ticket]  # type: ignore[arg-type]
    remove = getattr(torch._C, "_remove_obj_from_tls", None)
    if remove is None:
        _ending.append(native_id)
    elif thread.ident == threading.get_ident():
        for key in _KEYS:
            remove(key)


@atexit.register
def _let_threads_end() -> None:
    """A thread that cannot remove its stash takes the GIL to release it, after `join()` has returned.

    If the interpreter has begun to shut down by then, the process aborts.
    """
    deadline = time.monotonic() + 0.5
    while any(os.path.exists(f"/proc/self/task/{t}") for t in list(_ending)) and time.monotonic() < deadline:
        time.sleep(0.005)
