"""Sends a message of the context along with each hand-over of the standard library, and of autograd."""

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

from ..._core import context as contexts
from ..._core.compile_lock import compile_lock
from ..._core.context import Context, Message, Via, here, local
from ..._core.locks import new_lock
from ..._editing.edits import Edits, expect_parameters
from ..._editing.rewrite import Through, redirect, wrap_in_place
from ..._patch import step

# Attributes that threads, futures and queues are given.
_JOB, _RESULT, _ITEMS = "_threadsafe_job", "_threadsafe_result", "_threadsafe_items"


def _send_job() -> Message:
    if not compile_lock.held():
        contexts.note_second_thread()
    return (local.context or here()).send()


def _take_result(sender: object) -> None:
    if (message := sender.__dict__.get(_RESULT)) is not None:
        here().receive(message, Via.RESULT)


@step("handover", "threading: Thread.start Thread._bootstrap_inner Thread.join")
def threads(edits: Edits, threading: ModuleType) -> None:
    def start(original: Callable[..., None], /, self: Any) -> None:
        if self.ident is None:
            vars(self)[_JOB] = _send_job()
        original(self)

    def bootstrap(original: Callable[..., None], /, self: Any) -> None:
        if (message := vars(self).pop(_JOB, None)) is None:
            return original(self)
        return contexts.begin_thread().run_job(message, run, original, self, message)

    def run(original: Callable[..., None], thread: Any, message: Message) -> None:
        original(thread)
        vars(thread)[_RESULT] = here().send(without=message.blocks)

    def join(original: Callable[..., None], /, self: Any, timeout: float | None) -> None:
        compile_lock.lending_to_own_work(original)(self, timeout)
        _take_result(self)

    cls = threading.Thread
    for method, wrapper in ((cls.start, start), (cls._bootstrap_inner, bootstrap), (cls.join, join)):
        expect_parameters(method, "self")
        wrap_in_place(edits, method, wrapper)
    if threading.active_count() > 1:  # the one look for threads that began earlier
        contexts.note_second_thread()


@step(
    "handover",
    "concurrent.futures.thread: _WorkItem.run",
    "concurrent.futures._base: Future.set_result Future.set_exception",
)
def executors(edits: Edits, module: ModuleType, futures: ModuleType) -> None:
    """The job is the whole work item, so it covers the future's callbacks too."""
    item_class, future_class = module._WorkItem, futures.Future
    make, run = item_class.__init__, item_class.run

    def __init__(item: Any, future: Any, *args: Any, **kwargs: Any) -> None:
        make(item, future, *args, **kwargs)
        future.__dict__[_JOB] = _send_job()

    def run_as_job(item: Any, *args: Any) -> Any:
        # A failed job's traceback leads to these frames, which must not lead back to its future.
        message, held = item.future.__dict__.get(_JOB), [item]
        del item
        if message is None:
            return run(held.pop(), *args)
        return (local.context or here()).run_job(message, lambda: run(held.pop(), *args))

    def finishing(condition: Any, future: Any) -> Any:
        if (job := future.__dict__.pop(_JOB, None)) is not None:
            future.__dict__[_RESULT] = (local.context or here()).send(without=job.blocks)
        return condition

    def outcome(future: Any) -> Any:
        """`result()` and `exception()` both read this once it is done. A wrapper would be in tracebacks."""
        _take_result(future)
        if "_exception" not in future.__dict__:  # Gradio's jobs ask the future that they stand for.
            raise AttributeError("_exception")
        return future.__dict__["_exception"]

    expect_parameters(make, "self", "future")
    edits.replace(item_class, "__init__", __init__)
    edits.replace(item_class, "run", run_as_job)
    for method in (future_class.set_result, future_class.set_exception):
        redirect(edits, method, {"self._condition": Through(finishing, "self")})
    edits.add(future_class, "_exception", property(outcome, lambda f, e: f.__dict__.update(_exception=e)))


_SUBMITTERS = ("apply_async", "_map_async", "imap", "imap_unordered")


@step(
    "handover",
    f"multiprocessing.pool: {' '.join(f'ThreadPool.{name}' for name in _SUBMITTERS)}",
    "multiprocessing.pool: ApplyResult.wait IMapIterator.next",
)
def thread_pools(edits: Edits, pool: ModuleType) -> None:
    def handing_over(submit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(submit)
        def method(self: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                try:
                    return func(*args, **kwargs)
                finally:
                    results[threading.get_ident()] = here().send(without=message.blocks)

            def job(*args: Any, **kwargs: Any) -> Any:
                return here().run_job(message, call, *args, **kwargs)

            message, results = _send_job(), dict[int, Message]()  # the latest from each thread
            outcome = submit(self, job if callable(func) else func, *args, **kwargs)
            getattr(outcome, "__dict__", {})[_RESULT] = results
            return outcome

        return method

    def wait(original: Callable[..., Any], /, self: Any, timeout: float | None) -> Any:
        try:
            return original(self, timeout)
        finally:
            for message in sorted(vars(self).get(_RESULT, {}).copy().values(), key=lambda m: m.sent_at):
                here().receive(message, Via.RESULT)

    for name in _SUBMITTERS:
        expect_parameters(getattr(pool.ThreadPool, name), "self", "func")
        edits.replace(pool.ThreadPool, name, handing_over(getattr(pool.ThreadPool, name)))
    for method in (pool.ApplyResult.wait, pool.IMapIterator.next):
        wrap_in_place(edits, method, wait)


@step("handover", "queue: Queue.put Queue.get Queue._put Queue._get Queue._qsize")
def queues(edits: Edits, module: ModuleType) -> None:
    """The messages lie beside the items, by their ids, since a subclass can hand items out in any order."""

    def put(queue: Any, item: Any) -> None:
        messages = queue.__dict__.get(_ITEMS)
        if messages is None or not queue._qsize():  # What is left is for items that were removed by hand.
            messages = queue.__dict__[_ITEMS] = {}
        queue._put(item)
        message = (local.context or here()).send()
        if (earlier := messages.setdefault(id(item), message)) is not message:  # The item is there twice.
            if type(earlier) is Message:
                earlier = messages[id(item)] = collections.deque([earlier])
            earlier.append(message)

    def get(queue: Any) -> Any:
        item = queue._get()
        if (messages := queue.__dict__.get(_ITEMS)) and (message := messages.pop(id(item), None)):
            if type(message) is not Message:
                later, message = message, message.popleft()
                if later:
                    messages[id(item)] = later
            (local.context or here()).receive(message, Via.ITEM, id(queue))
        return item

    redirect(edits, module.Queue.put, {"self._put": Through(lambda _, queue: put.__get__(queue), "self")})
    redirect(edits, module.Queue.get, {"self._get": Through(lambda _, queue: get.__get__(queue), "self")})


# Autograd copies torch's own thread-local state, in which Python objects can be stashed, to the threads that
# run a backward pass. A thread stashes its ticket there, one digit under each key. The digits are small ints
# because these are never freed: torch 2.11 takes no reference to what it stashes, but drops one later.
_KEYS = ("torch_threadsafe.high", "torch_threadsafe.low")
_BASE = 256
_callers: dict[int, Context] = {}  # by ticket
_tickets_lock = new_lock()  # a leaf
_ending: collections.deque[int] = collections.deque(maxlen=64)  # native ids; see _let_threads_end

_Engine = Callable[..., Any]
_before_backward: list[Callable[[_Engine], _Engine]] = []


def before_backward(edits: Edits, prepare: Callable[[_Engine], _Engine]) -> None:
    """Pass the engine's function through `prepare` as each backward pass begins. This needs `autograd`."""
    _before_backward.append(prepare)
    edits.on_undo(lambda: _before_backward.remove(prepare))


@step(
    "handover",
    "torch.autograd.graph: _engine_run_backward",
    "torch._C: _stash_obj_in_tls _is_key_in_tls _get_obj_in_tls",
)
def autograd(edits: Edits, graph: ModuleType) -> None:
    """No frame of ours lies under the pass, where it would take the blame for the hooks' warnings."""

    def begin(engine: _Engine) -> _Engine:
        context = local.context or here()
        is_own = context.ident == threading.get_ident()  # else it is nested, and works for the same caller
        if is_own and not (_KEYS in context.own and torch._C._is_key_in_tls(_KEYS[-1])):
            _stash_ticket(context)
        for prepare in _before_backward:
            engine = prepare(engine)
        return engine

    redirect(edits, graph._engine_run_backward, {"Variable._execution_engine.run_backward": Through(begin)})
    edits.replace(contexts, "find_caller", _find_caller)


def _find_caller() -> Context | None:
    if not torch._C._is_key_in_tls(_KEYS[-1]):
        return None
    high, low = map(torch._C._get_obj_in_tls, _KEYS)
    return _callers.get(high * _BASE + low)


def _stash_ticket(context: Context) -> None:
    if (ticket := context.own.get(_KEYS)) is None:
        with _tickets_lock:
            ticket = context.own[_KEYS] = next(each for each in range(_BASE**2) if each not in _callers)
            _callers[ticket] = context
        context.on_exit.insert(0, functools.partial(_hand_in_ticket, ticket, threading.get_native_id()))
    for key, digit in zip(_KEYS, divmod(ticket, _BASE), strict=True):
        torch._C._stash_obj_in_tls(key, digit)


def _hand_in_ticket(ticket: int, native_id: int) -> None:
    context = _callers.pop(ticket)
    remove = getattr(torch._C, "_remove_obj_from_tls", None)
    if remove is None:
        _ending.append(native_id)
    elif context.ident == threading.get_ident():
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
