"""One entry in Dynamo's cache, from its trace to its kernels."""

import contextvars
import dataclasses
import logging
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from .._core.attributes import swapped
from .._core.compile_lock import compile_lock
from .._core.context import Block, here
from .._core.locks import new_lock
from .._errors import ThreadSafetyWarning
from .._patches.dynamo.device_limit import devices_of
from .._stats import count
from .graphs import Graph, SettingsChanged, ThreadSettings
from .snapshots import Snapshot, Unfaithful
from .worker import worker

log = logging.getLogger("torch_threadsafe")

TOUCHES = (
    "torch._dynamo.symbolic_convert: TensorifyState.specialize TensorifyState.should_specialize",
    "torch._dynamo.exc: TensorifyScalarRestartAnalysis",
    "torch._functorch.config: force_non_lazy_backward_lowering donated_buffer",
    "torch._functorch._aot_autograd.graph_compile: collect_bw_donated_buffer_idxs",
    "torch._inductor.config",
    "torch._dynamo.config: use_recursive_dict_tags_for_guards",
    "torch._dynamo.guards: GuardManagerWrapper.find_tag_safe_roots",
)

_GIVEN_UP = "A call of %s will be traced on its own thread: %s"

_lock = new_lock()  # a leaf; lets one thread alone submit a variant


@dataclasses.dataclass
class Site:
    """What is known about compiling one function, or one continuation, with one backend."""

    place: tuple[str, int]
    uncounted: set[int] = dataclasses.field(default_factory=set)
    """The variants, by id, that do not count against `recompile_limit`."""
    ahead: list["Ahead"] = dataclasses.field(default_factory=list)
    """The variants that are not in Dynamo's cache yet. They count against `recompile_limit` all the same."""
    failed: dict[Hashable, str] = dataclasses.field(default_factory=dict)
    """Why a kind of call cannot be traced."""
    raised: dict[Hashable, None] = dataclasses.field(default_factory=dict)
    """The kinds of call that could not be traced, and then raised in eager code too."""
    closed: str = ""
    """Why nothing more is traced."""
    floats: set[str] = dataclasses.field(default_factory=set)
    """The float arguments that the backend has asked to have as constants."""
    fleeting_settings: Any = None
    """A guard for global settings that did not last until the worker had finished."""
    reported: set[str] = dataclasses.field(default_factory=set)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """For both halves of a compile."""
        floats = torch._dynamo.symbolic_convert.TensorifyState
        aot = torch._functorch._aot_autograd.graph_compile
        with (
            swapped(floats, "specialize", staticmethod(self.floats.add)),
            swapped(floats, "should_specialize", staticmethod(self.floats.__contains__)),
            # Or the first backward pass would compile. But it alone can tell whether its graph is retained,
            # so no saved tensor may be overwritten. With donated_buffer=False torch would still refuse a
            # second pass. Another true value keeps these graphs apart in its cache on disk.
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True, donated_buffer=2),
            swapped(aot, "collect_bw_donated_buffer_idxs", lambda *_: []),
        ):
            yield

    def forget(self, variant: "Ahead") -> None:
        with suppress(ValueError):
            self.ahead.remove(variant)
        self.uncounted.discard(id(variant))

    def report_failure(self, name: str, cause: str) -> None:
        count("failed_compiles")
        log.info("Compiling %s failed. %s", name, headline := cause.partition("\n")[0])
        if headline not in self.reported:
            self.reported.add(headline)
            message = f"Compiling {name} in the background failed, so such calls stay eager. {cause}"
            try:
                warnings.warn_explicit(message, ThreadSafetyWarning, *self.place)
            except ThreadSafetyWarning:  # Warnings are errors, but the call has its answer.
                log.error(message)


class Variant:
    """It goes to the worker once a call has shown that it is of use. It ends ready, failed or dropped.

    Args:
        backend: Compiles a graph.
        is_torchs: Whether the backend is one that torch knows by name. A program's own function is not run
            under the compile lock, which it takes only if it enters torch's compiler.
    """

    is_submitted = is_ready = is_dropped = False
    failure = ""
    needs_a_call = False
    """Whether a later call has yet to trace some of this one."""
    is_untuned = False
    """Whether it has kernels for a GPU that have never run. Their first launch times their configurations."""
    checkpoint_needs: set["Variant | None"] | None = None
    """All that ran in the latest reentrant checkpoint that began with this."""

    def __init__(
        self, site: Site, frame: Any, name: str, backend: Callable[..., Any], is_torchs: bool
    ) -> None:
        self.site, self.code, self.devices = site, frame.f_code, devices_of(frame)
        self._name, self._backend, self._is_torchs = name, backend, is_torchs
        self.graphs: list[Graph] = []
        self.tests: list[Callable[[dict[str, Any]], bool]] = []
        """What the compiled graphs need of a frame's locals, beyond Dynamo's guards."""
        self.guard_scope: dict[str, Any] = {}
        self._began, self._settings = time.monotonic(), torch._C._dynamo.guards.GlobalStateGuard()
        self._variables = contextvars.copy_context()  # From Python 3.14, it can hold the warning filters.
        self._scoped = {
            slot: value
            for block in reversed(here().in_force())
            for slot, value in block.values.copy().items()
        }

    @property
    def is_pending(self) -> bool:
        return self.is_submitted and not (self.is_ready or self.is_dropped or self.failure)

    def submit(self) -> None:
        with _lock:
            was_submitted, self.is_submitted = self.is_submitted, True
        if not was_submitted:
            self.site.uncounted.discard(id(self))
            worker.submit(self) if self.graphs or self.needs_a_call else self._finish()

    def build(self) -> None:
        self._variables.run(self._build)

    def _build(self) -> None:
        try:
            with (
                compile_lock if self._is_torchs else nullcontext(),
                self.site.compiling(),
                # Inductor's pools would take the program's cores, and be waited for at exit.
                torch._inductor.config.patch(compile_threads=1),
            ):
                for graph in self.graphs:
                    graph.build(self._backend, self._scoped, self.guard_scope)
        except SettingsChanged as change:
            log.info("Compiling %s will begin again, since %s changed.", self._name, change)
            self.site.fleeting_settings = self._settings
            self.drop()
        except torch._dynamo.exc.TensorifyScalarRestartAnalysis:
            log.info("Compiling %s will begin again, with a float as a constant.", self._name)
            self.drop()
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            self.site.report_failure(self._name, self.failure)
        else:
            self._finish()

    def _finish(self) -> None:
        self.tests = [graph.fits for graph in self.graphs if graph.fits]
        self.is_untuned = any(graph.leaves_the_cpu for graph in self.graphs)
        self.is_ready, self._scoped = True, {}
        log.info("Compiled %s in %.1f s.", self._name, time.monotonic() - self._began)

    def drop(self) -> None:
        """The next call that needs it is traced again."""
        if not self.is_ready:
            self.is_dropped = self.needs_a_call = True
            self.site.uncounted.add(id(self))

    def abandon(self) -> None:
        """The call that it was made for has raised."""
        self.site.uncounted.add(id(self))


class Ahead(Variant):
    """A variant whose trace runs on the worker too, from a snapshot. A later call puts it into the cache.

    Args:
        trace: Runs Dynamo on a frame for this variant, and returns its result. It runs none of the code.
    """

    needs_a_call = True
    result: Any = None

    def __init__(self, snapshot: Snapshot, kind: Hashable, trace: Callable[..., Any], *args: Any) -> None:
        super().__init__(*args)
        self.kind, self._thread_settings = kind, ThreadSettings()
        self._snapshot: Any = snapshot
        self._trace: Any = trace

    def _build(self) -> None:
        snapshot, trace, self._trace = self._snapshot, self._trace, None
        try:
            with compile_lock, Block(self._scoped), self._thread_settings.on_worker(), snapshot.tracing():
                if not self._settings.check():
                    raise Unfaithful(f"{self._settings.reason().strip()} changed")
                # Guards can skip a module whose dicts are unchanged, until one that they have seen is freed.
                # So they learn that only when they are done with the copies.
                with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=False):
                    result = trace(self, snapshot.frame)
                if not self.graphs or result.guarded_code is None or self.graphs[0].compiled:
                    raise Unfaithful("it has no graph that can wait")
                guards = result.guarded_code.guard_manager
                if not guards.check(Snapshot(snapshot.frame).frame.f_locals):
                    raise Unfaithful("its guards tell a copy from the original")
                if torch._dynamo.config.use_recursive_dict_tags_for_guards:
                    guards.find_tag_safe_roots()
        except Exception as error:  # If the call is at fault, the caller's trace will report that.
            log.debug(_GIVEN_UP, self._name, error)
            self.drop()
            return
        self.guard_scope, self.needs_a_call = guards.global_scope, self.graphs[0].ends_in_break
        self.result = result
        count("compiles")
        super()._build()

    def describes(self, f_locals: dict[str, Any]) -> bool:
        """Whether the call under way, which has these locals, would make this very trace."""
        if (
            self.result is None
            or self.is_dropped
            or not self.result.guarded_code.guard_manager.check(f_locals)
        ):
            return False
        if difference := self._snapshot.difference():
            log.debug(_GIVEN_UP, self._name, difference)
            self.is_dropped = self.needs_a_call = True
        return not difference

    def hand_over(self) -> Any:
        """Its result, for Dynamo's cache."""
        self.site.ahead.remove(self)
        count("compiles", by=-1)  # It is about to be counted again.
        result, self.result, self._snapshot, self.needs_a_call = self.result, None, None, False
        return result

    def abandon(self) -> None:
        self.site.forget(self)
