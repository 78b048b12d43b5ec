"""What a cache miss does in a function that is compiled in the background.

The worker cannot put an entry into Dynamo's cache without running it. So it leaves its result here, and the
next call that misses, and passes the result's guards, gives it to Dynamo as if it had compiled it itself.
"""

import contextvars
import logging
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from ..._core.compile_lock import compile_lock
from ..._editing.edits import Edits
from ..._errors import ThreadSafetyWarning
from ..._patch import Patch
from ..._stats import count
from ..dynamo import cache_miss
from ..dynamo.cache_entries import Placeholder
from ..dynamo.compile_once import look_again
from ..groundwork import LOCK, SCOPES
from ..groundwork.dynamo_support import C_EVAL_FRAME, STRATEGIES
from .frames import KeptFrame, variant
from .stability import Changed, NeedsOriginals, watching_reads
from .worker import worker

patch = Patch("background", "lets compile_in_background() answer a cache miss", uses=(*LOCK, *SCOPES))

MOST_CHANGES = 5
"""A variant whose values change under so many compiles counts as failed."""


class _Compiled(NamedTuple):
    result: Any
    identified: list[weakref.ref[Any]]
    """What its guards know by id. Dynamo drops an entry when one of these dies, but only from its cache."""

    def is_current(self) -> bool:
        output_codes = torch._dynamo.convert_frame.output_codes  # which reset() empties
        return self.result.guarded_code.code in output_codes and all(
            ref() is not None for ref in self.identified
        )


class _Code:
    """What has become of the compiles of one function or continuation. Only the worker adds to it."""

    def __init__(self) -> None:
        self.ready: dict[int, _Compiled] = {}  # by id; whoever removes one hands it to Dynamo
        self.verdict: Any = None  # a result without guards, such as "never compile this"
        self.skipped: dict[Hashable, Any] = {}  # the same for one variant
        self.failed: set[Hashable] = set()
        self.changes: Counter[Hashable] = Counter()
        self.reported: set[str] = set()

    def take(self, frame: Any) -> Any:
        for key, compiled in self.ready.copy().items():
            if not compiled.is_current():
                self.ready.pop(key, None)
            elif compiled.result.guarded_code.guard_manager.check(frame.f_locals) and self.ready.pop(
                key, None
            ):
                return compiled.result
        verdict, self.verdict = self.verdict, None
        return verdict


class Background:
    """The state of one call of `compile_in_background`.

    Args:
        context: The context of `torch.compile` that the worker compiles in.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._codes: weakref.WeakKeyDictionary[CodeType, dict[int, _Code]] = weakref.WeakKeyDictionary()

    def answer(self, miss: cache_miss.Miss) -> Any:
        frame = miss.frame
        # Code objects that look alike are equal, so the id tells them apart.
        code = self._codes.setdefault(frame.f_code, {}).setdefault(id(frame.f_code), _Code())
        if (result := code.take(frame)) is not None:
            return result
        key = variant(frame)
        if (result := code.skipped.get(key)) is not None:
            return result
        count("eager_calls")
        hopeless = key in code.failed or len(code.failed) >= torch._dynamo.config.recompile_limit
        if not (
            hopeless or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
        ):
            worker.submit((id(code), key), lambda: self._job(code, key, KeptFrame(frame), miss.state))
        skip = torch._C._dynamo.eval_frame._FrameAction.SKIP
        eagerly = torch._C._dynamo.eval_frame._FrameExecStrategy(skip, skip)
        return torch._dynamo.convert_frame.ConvertFrameReturn(eagerly, apply_to_code=False)

    def _job(self, code: _Code, key: Hashable, kept: KeptFrame, state: Any) -> Callable[[], None]:
        callers = contextvars.copy_context()  # From Python 3.14, it can hold the warning filters.

        def fail(cause: str) -> None:
            callers.run(_fail, code, key, kept, cause)

        def job() -> None:
            try:
                try:
                    compiled = self._compile(kept, state, copied=True)
                except NeedsOriginals:
                    compiled = self._compile(kept, state, copied=False)
            except Changed as change:
                code.changes[key] += 1
                if code.changes[key] >= MOST_CHANGES:
                    fail(f"{change} changed while it compiled, {MOST_CHANGES} times")
            except Exception as error:
                fail(f"{type(error).__name__}: {error}")
            else:
                _file(code, key, compiled)

        return job

    def _compile(self, kept: KeptFrame, state: Any, *, copied: bool) -> _Compiled:
        def in_context() -> None:
            # Raising skips the context's check that something compiled has run.
            raise _Done(self._context.callback(kept.frame(copied=copied), None, state))

        with (
            kept.settings(),
            compile_lock,
            watching_reads(kept.copies if copied else {}) as identified,
            # Or the first backward pass would compile, on the caller's thread.
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            # Inductor's pools would take the program's cores, and be waited for at exit.
            torch._inductor.config.patch(compile_threads=1),
        ):
            try:
                self._context(_call_uncompiled)(in_context)
            except _Done as done:
                result = done.args[0]
        return _Compiled(result, identified)


class _Done(BaseException):
    pass


def _call_uncompiled(function: Callable[[], None]) -> None:
    torch._C._dynamo.eval_frame.set_eval_frame(None)
    function()


def _file(code: _Code, key: Hashable, compiled: _Compiled) -> None:
    result = compiled.result
    code.changes.pop(key, None)
    if result.guarded_code is None:
        if result.apply_to_code:
            code.verdict = result
        else:
            code.skipped[key] = result
    elif not isinstance(result.guarded_code.guard_manager, Placeholder):  # else an earlier one covers it
        code.ready[id(result)] = compiled
        for oldest in list(code.ready)[: -torch._dynamo.config.recompile_limit]:
            code.ready.pop(oldest, None)


def _fail(code: _Code, key: Hashable, kept: KeptFrame, cause: str) -> None:
    code.failed.add(key)
    count("failed_compiles")
    if (headline := cause.partition("\n")[0]) not in code.reported:
        code.reported.add(headline)
        source = kept.frame(copied=False).f_code
        message = (
            f"Compiling {source.co_qualname} in the background failed, so such calls stay eager. {cause}"
        )
        try:
            warnings.warn_explicit(message, ThreadSafetyWarning, source.co_filename, source.co_firstlineno)
        except ThreadSafetyWarning:  # warnings are errors, and there is no caller to raise to
            logging.getLogger("torch_threadsafe").error(message)


@patch.step(
    "torch._dynamo.variables.builder: VariableBuilder.__call__",
    "torch._dynamo.guards: GuardBuilder.get CheckFunctionManager.id_ref",
    "torch._dynamo.convert_frame: ConvertFrameReturn output_codes",
    "torch._functorch.config: force_non_lazy_backward_lowering",
    "torch.overrides: _get_current_function_mode_stack _push_mode _pop_mode",
    "torch._C: _len_torch_dispatch_stack _are_functorch_transforms_active _DisableTorchDispatch",
    f"{C_EVAL_FRAME}: set_eval_frame",
    STRATEGIES,
    needs=[cache_miss.intercept, look_again],
)
def answer_misses(edits: Edits, builder: ModuleType) -> None:
    def answer(miss: cache_miss.Miss) -> Any:
        background = vars(miss.callback).get("_threadsafe_background")
        return None if background is None or worker.is_caller() else background.answer(miss)

    edits.replace(cache_miss.cures, "answer_in_background", answer)
