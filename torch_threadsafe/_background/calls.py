"""What one call does. Each frame of it runs compiled code, a traced graph, or plain Python.

A cache entry gets one more guard, `_admit`, which also picks between the first two. A miss runs as plain
Python if the compile lock is taken, so that a later call is traced instead. Else it takes a trace that the
worker has made, or leaves the worker a snapshot, or is traced on the spot.
"""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from types import CodeType, ModuleType
from typing import Any

import torch

from .._core.compile_lock import compile_lock
from .._editing.edits import Edits
from .._editing.rewrite import wrap_in_place
from .._patches.dynamo import cache_miss
from .._patches.dynamo.cache_entries import Placeholder
from .._patches.dynamo.compile_once import look_again
from .._patches.groundwork.dynamo_support import C_EVAL_FRAME, STRATEGIES
from .._stats import count
from . import checkpoints, graphs, snapshots, variants
from .checkpoints import Plan, Ran
from .variants import Ahead, Site, Variant
from .worker import TRACER, imports_before_forks, patch, worker

_BUSY = "the compiler was busy, so a later call will be traced"
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_MOST_REMEMBERED = 256
_MOST_UNUSED = 3
"""Traces of the worker's for one kind of call, before a call that fits none makes its own."""


class _Thread(threading.local):
    """Like Dynamo's callback, these belong to the system thread."""

    call: "_Call | None" = None
    deferring: Variant | None = None
    """The variant that is being traced, if its backend is to run later."""


_thread = _Thread()


class Model:
    """Makes the `context` of one `torch.compile` work in the background."""

    def __init__(self, name: str, context: Any, options: dict[str, Any]) -> None:
        self.name = name
        self.callback, self.recompile_limit = context.callback, options.get("recompile_limit")
        self.is_torchs = isinstance(options.get("backend") or "", str)
        backend: Any = torch._dynamo.eval_frame.innermost_backend(context.callback)
        self.backend = functools.partial(type(backend).__call__, backend)
        backend.__class__ = _deferring(backend.__class__)
        self.key = backend, getattr(context, "_isolate_recompiles_id", None)
        context.fullgraph = False  # Traces stay strict, but torch would raise at the end of an eager call.
        context.enter_exit_hooks.append(lambda: _Call(self).end)
        self.awaited: set[Variant] = set()
        self.latest: tuple[str, list[Variant]] = ("it has not been called yet", [])
        """Of the latest call that returned: why a part was eager, and the variants that were not ready."""

    def is_compiling(self) -> bool:
        return any(variant.is_pending for variant in self.awaited.copy()) or (
            worker.is_busy() and any(variant.is_untuned for variant in self.latest[1])
        )

    def why_eager(self) -> str:
        reason, unready = self.latest
        for variant in unready:
            if variant.failure or variant.needs_a_call:
                return variant.failure.partition("\n")[0] or "a later call will be traced"
        return reason

    def limit(self) -> int:
        return torch._dynamo.config.recompile_limit if self.recompile_limit is None else self.recompile_limit

    def trace(self, variant: Variant, compile_: Callable[[], Any], *, now: bool = False) -> Any:
        """Run Dynamo, and with `now` its backend too. Call this under the compile lock."""
        site = variant.site
        ahead = sum(each is not variant and each.devices == variant.devices for each in site.ahead)
        limit = self.limit() + len(site.uncounted) - ahead
        # Dynamo's default is to overlook a hook that is added later, and which call it traces is chance here.
        options = {"skip_nnmodule_hook_guards": False, "recompile_limit": limit}
        try:
            _thread.deferring = None if now else variant
            with site.compiling(), torch._dynamo.config.patch(options):
                return compile_()
        finally:
            _thread.deferring = None


@functools.cache
def _deferring(wrapper: Any) -> type:
    """A subclass of torch's wrapper round a backend. Equal wrappers share their cache entries."""

    class Deferring(wrapper):
        def __call__(self, module: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
            if (variant := _thread.deferring) is None:
                return super().__call__(module, inputs, **options)
            variant.graphs.append(graph := graphs.Graph(module, inputs))
            if not graphs.can_wait(module):
                graph.compiled = super().__call__(module, inputs, **options)

            def run(*args: Any) -> Any:
                compiled, call = graph.compiled, _thread.call
                if compiled is None or (call is not None and variant in call.uncompiled):
                    return graph.run(*args)
                if not variant.is_untuned:
                    return compiled(*args)
                with worker.paused():
                    result = compiled(*args)
                variant.is_untuned = False
                return result

            return run

        def __eq__(self, other: object) -> bool:
            return type(other) is Deferring and super().__eq__(other)

        def __hash__(self) -> int:
            return 0

    return Deferring


class _Call:
    """Making it begins the call."""

    reason = ""
    """Why a part of it was eager, where no compile under way will change that."""
    ran_anything = ran_a_graph = avoids_the_lock = False

    def __init__(self, model: Model) -> None:
        self.model, self.plan, self.outer, self.handling = model, Plan(), _thread.call, sys.exception()
        self.uncompiled: set[Variant] = set()
        self.verdicts: dict[int, Any] = {}  # Dynamo's answers without a graph, by the id of the code
        self.outcomes: list[Callable[[bool], None]] = []  # Each is told whether the call returned.
        _thread.call = self

    def end(self) -> None:
        """torch calls this in a `finally`. A call that raises leaves no mark on later ones."""
        _thread.call, returned = self.outer, sys.exception() is self.handling
        for outcome in self.outcomes:
            outcome(returned)
        for variant in self.uncompiled:
            if returned:
                self.submit(variant)
            elif not variant.is_submitted:
                variant.abandon()
        if returned:
            reason = self.reason if self.ran_anything else "Dynamo compiles no part of it"
            self.model.latest = reason, [*self.uncompiled]

    def submit(self, variant: Variant) -> None:
        awaited = self.model.awaited
        awaited -= {each for each in awaited.copy() if each.is_ready or each.is_dropped}
        awaited.add(variant)
        variant.submit()

    def choose(self, variant: Variant, f_locals: dict[str, Any]) -> bool:
        """Whether this call may use an entry whose other guards have passed."""
        plan, compiled = self.plan, variant.is_ready
        if plan.to_repeat is not None:
            if not plan.to_repeat or plan.to_repeat[0].variant is not variant:
                return False
            compiled = plan.to_repeat[0].compiled
        elif variant.is_dropped or (compiled and not _fits(variant, f_locals)):
            return False
        elif plan.must_be_compiled(variant):
            if not compiled:
                self.submit(variant)
                return False
        elif compiled and plan.reentrant:
            compiled, self.reason = False, "its checkpoint's recomputation is not compiled yet"
        elif variant.is_untuned and worker.is_busy():  # Sharing the GIL, tuning is slow, and mistimes.
            compiled = False
        if variant in self.uncompiled and not variant.is_submitted:  # a loop, which may never return
            self.submit(variant)
        self.use(variant, compiled)
        return True

    def use(self, variant: Variant, compiled: bool) -> None:
        self.ran_anything = self.ran_a_graph = True
        self.plan.note(Ran(variant.code, variant, compiled))
        if compiled:
            self.uncompiled.discard(variant)
        else:
            self.uncompiled.add(variant)
            count("eager_calls")

    def plainly(self, code: CodeType, reason: str) -> Any:
        """The answer to a miss that runs the frame, and all that it calls, as plain Python."""
        self.ran_anything, self.reason = True, reason.partition("\n")[0] or self.reason
        self.plan.note(Ran(code, None, False))
        count("eager_calls")
        return _skip("SKIP")

    def answer(self, miss: cache_miss.Miss) -> Any:
        code, script = miss.frame.f_code, self.plan.to_repeat
        if id(code) in self.verdicts:
            return self.verdicts[id(code)]
        site = self._site(code)
        if script is not None:
            if not script or script[0].code is not code:  # The forward pass skipped this frame.
                return _skip("DEFAULT")
            if script[0].variant is None:
                return self.plainly(code, _BUSY)
            with compile_lock:  # Its entry has gone, or no longer fits.
                return self._trace(miss, site, now=script[0].compiled)
        if torch._C._are_functorch_transforms_active() or not all(
            mode.ignore_compile_internals()
            for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack()
        ):
            return self.plainly(code, "it was called inside vmap, grad or a dispatch mode")
        if compile_lock.held():
            return self.plainly(code, "it was called inside a trace")
        if site.closed and not site.ahead:
            return self.plainly(code, site.closed)
        if self.plan.must_be_compiled(None):
            worker.wait(None)
            with compile_lock:
                return self._without_tracing(miss, site) or self._trace(miss, site, now=True)
        return self._try_to_trace(miss, site)

    def _site(self, code: CodeType) -> Site:
        sites: dict[Any, Site] = torch._dynamo.code_context.get_context(code)  # which reset() empties
        key = __name__, self.model.key
        return sites.get(key) or sites.setdefault(key, Site((code.co_filename, code.co_firstlineno)))

    def _try_to_trace(self, miss: cache_miss.Miss, site: Site) -> Any:
        code, kind = miss.frame.f_code, _kind_of_call(miss.frame)
        if kind in site.failed:
            return self.plainly(code, site.failed[kind])
        if kind in site.raised:
            self.outcomes.append(lambda returned: site.raised.pop(kind, None) if returned else None)
            return self.plainly(code, "such a call has raised before, so a later one will be traced")
        try:
            compile_lock.__enter__(wait=False)  # type: ignore[call-arg]
            if not compile_lock.held():
                self.avoids_the_lock = True
                return self.plainly(code, _BUSY)
            if answer := self._without_tracing(miss, site) or self._leave_to_worker(miss, site, kind):
                return answer
            # A program that changes a global setting for each call would never get warm otherwise.
            now = site.fleeting_settings is not None and site.fleeting_settings.check()
            result = self._trace(miss, site, now=now and not self.plan.reentrant)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self.outcomes.append(functools.partial(self._untraceable, site, kind, miss.state, cause))
            return self.plainly(code, cause)
        finally:
            if compile_lock.held():
                compile_lock.release()
        if id(code) in self.verdicts:
            self.outcomes.append(functools.partial(self._untraceable, site, kind, miss.state, ""))
        return result

    def _untraceable(self, site: Site, kind: Hashable, state: Any, cause: str, returned: bool) -> None:
        if not returned:  # The request is at fault.
            if len(site.raised) >= _MOST_REMEMBERED:
                site.raised.clear()
            site.raised[kind] = None
            if "_id" in state:  # Dynamo also has a limit on attempts.
                torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER[state["_id"]] -= 1
        elif cause:
            site.failed[kind] = cause
            if len(site.failed) >= self.model.limit():
                site.closed = cause
            site.report_failure(self.model.name, cause)

    def _without_tracing(self, miss: cache_miss.Miss, site: Site) -> Any:
        """Answer with a trace of the worker's, as if Dynamo had just made it, or at the limit. Else None."""

        def adopt() -> Any:
            for variant in site.ahead.copy():
                if variant.describes(f_locals) and self.choose(variant, f_locals):
                    return _guarded(variant, variant.hand_over())
            return _skip("SKIP")

        f_locals = miss.frame.f_locals
        if (result := cache_miss.cures.compile_once(miss._replace(compile=adopt))).guarded_code is not None:
            return result
        return self.plainly(miss.frame.f_code, site.closed) if site.closed else None

    def _leave_to_worker(self, miss: cache_miss.Miss, site: Site, kind: Hashable) -> Any:
        """The answer if the worker is to trace a snapshot of this frame. None if the caller must trace."""
        code, model = miss.frame.f_code, self.model
        if torch.is_grad_enabled() or self.plan.reentrant or self.ran_a_graph or site.fleeting_settings:
            return None
        if torch._C._len_torch_function_stack() or model.key[1] not in (None, -1):  # isolate_recompiles
            return None
        alike = [each for each in site.ahead if each.kind == kind]
        if failed := [each for each in site.ahead if each.is_dropped]:
            alike += failed
        elif untraced := [each for each in site.ahead if each.result is None]:
            self.submit(untraced[0])  # Its call may be in a loop, and never return.
            self.avoids_the_lock = True
            return self.plainly(code, _BUSY)
        if failed or len(alike) >= _MOST_UNUSED:
            for each in alike:
                site.forget(each)
            return None
        try:
            snapshot = snapshots.Snapshot(miss.frame)
        except Exception:
            return None
        dynamo = functools.partial(miss.compile.func, miss.callback, cache_entry=None, frame_state=miss.state)  # type: ignore[attr-defined]

        def trace(variant: Variant, frame: Any) -> Any:
            with cache_miss.cures.keep_python_random_state():
                return model.trace(variant, lambda: dynamo(frame))

        variant = Ahead(snapshot, kind, trace, site, miss.frame, model.name, model.backend, model.is_torchs)
        site.ahead.append(variant)
        self.uncompiled.add(variant)
        self.avoids_the_lock = True
        return self.plainly(code, "")

    def _trace(self, miss: cache_miss.Miss, site: Site, *, now: bool) -> Any:
        code, model = miss.frame.f_code, self.model
        variant = Variant(site, miss.frame, model.name, model.backend, model.is_torchs)
        with imports_before_forks(TRACER):
            result = model.trace(variant, lambda: cache_miss.cures.compile_once(miss), now=now)
        if result.guarded_code is None:
            return self._without_graph(site, code, result)
        if not isinstance(guards := result.guarded_code.guard_manager, Placeholder):  # else it found an entry
            variant.guard_scope = guards.global_scope
            _guarded(variant, result)
            if not variant.graphs:
                variant.submit()
            self.use(variant, variant.is_ready)
        return result

    def _without_graph(self, site: Site, code: CodeType, result: Any) -> Any:
        """Dynamo would apply such a verdict to the function for good."""
        c_eval_frame, strategy = torch._C._dynamo.eval_frame, result.frame_exec_strategy
        if strategy.cur_action == c_eval_frame._FrameAction.RUN_ONLY:
            site.closed = "it has reached recompile_limit"
            return self.plainly(code, site.closed)
        if result.apply_to_code:
            result.apply_to_code, self.verdicts[id(code)] = False, result
            apply = functools.partial(c_eval_frame.set_code_exec_strategy, code, strategy)
            self.outcomes.append(lambda returned: apply() if returned else None)
        return result


def _guarded(variant: Variant, result: Any) -> Any:
    admit, root = functools.partial(_admit, variant), result.guarded_code.guard_manager.root
    root.add_epilogue_lambda_guard(admit, ["the kernels of a background compile fit"], None)
    return result


def _admit(variant: Variant, f_locals: dict[str, Any]) -> bool:
    if (call := _thread.call) is not None:
        return call.choose(variant, f_locals)
    return variant.is_ready and _fits(variant, f_locals)  # under torch._dynamo.run


def _fits(variant: Variant, f_locals: dict[str, Any]) -> bool:
    return not variant.tests or all(test(f_locals) for test in variant.tests)


def _skip(callees: str) -> Any:
    c_eval_frame = torch._C._dynamo.eval_frame
    strategy = c_eval_frame._FrameExecStrategy(
        c_eval_frame._FrameAction.SKIP, getattr(c_eval_frame._FrameAction, callees)
    )
    return torch._dynamo.convert_frame.ConvertFrameReturn(strategy, apply_to_code=False)


def _kind_of_call(frame: Any) -> Hashable:
    """A rough key under which to remember that tracing failed. No result depends on it."""
    with torch._C.DisableTorchFunction():
        return _describe(list(frame.f_locals.values()), 4), torch.is_grad_enabled()


def _describe(value: Any, depth: int) -> Any:
    kind: Any = type(value)
    if kind in _CONSTANTS:
        return kind, value
    if issubclass(kind, torch.Tensor):
        return value.dtype, value.device, None if value.is_nested else tuple(value.shape)
    if issubclass(kind, torch.nn.Module):
        return id(value), vars(value).get("training")
    if kind in (tuple, list, dict) and depth:
        return tuple(_describe(item, depth - 1) for item in list(value.items() if kind is dict else value))
    return kind


@patch.step(
    "torch._dynamo.convert_frame: ConvertFrameReturn FRAME_COMPILE_COUNTER",
    "torch._dynamo.config: skip_nnmodule_hook_guards",
    "torch._dynamo: code_context.get_context",
    "torch._dynamo.guards: RootGuardManager.add_epilogue_lambda_guard",
    "torch.utils._python_dispatch: _get_current_dispatch_mode_stack",
    "torch._C: _are_functorch_transforms_active",
    STRATEGIES,
    *graphs.TOUCHES,
    *snapshots.TOUCHES,
    *variants.TOUCHES,
    *checkpoints.TOUCHES,
    needs=[cache_miss.intercept, look_again],
)
def answer_misses(edits: Edits) -> None:
    def answer(miss: cache_miss.Miss) -> Any:
        call = _thread.call
        if call is None or call.model.callback is not miss.callback:
            return None
        cache_miss.cures.note_devices(miss.frame, result := call.answer(miss))
        return result

    edits.replace(cache_miss.cures, "answer_in_background", answer)


@patch.step(
    "torch._higher_order_ops.utils: _set_compilation_env.__wrapped__",
    f"{C_EVAL_FRAME}: get_eval_frame_callback",
)
def _eager_operators(edits: Edits, utils: ModuleType, c_eval_frame: ModuleType) -> None:
    """In eager code, `torch.cond` and `flex_attention` call `torch.compile`, and would wait for the worker.

    They use it to find the tensors that their functions close over, which matters only for gradients.
    """

    def environment(original: Callable[[], Iterator[None]], /) -> Iterator[None]:
        call = _thread.call
        needs_no_trace = call is not None and call.avoids_the_lock and not torch.is_grad_enabled()
        if needs_no_trace and not (compile_lock.held() or c_eval_frame.get_eval_frame_callback()):
            stance: Any = torch.compiler.set_stance("force_eager")
        else:
            stance = nullcontext()
        with stance, contextmanager(original)():
            yield

    wrap_in_place(edits, utils._set_compilation_env.__wrapped__, environment)
