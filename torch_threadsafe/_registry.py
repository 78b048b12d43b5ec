"""Chooses patches, applies each step when its modules arrive, and takes everything off again."""

import importlib
import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType

import torch
import wrapt

from ._core.compile_lock import compile_lock
from ._core.locks import new_lock
from ._editing.edits import Edits
from ._errors import PatchError, ThreadSafetyWarning, UnsupportedError
from ._patch import PATCHES, NotNeeded, Patch, Step, Unrecognised
from ._status import PatchStatus, State, StepStatus, summarise
from ._targets import expects_its_targets, missing_targets

SKIP_VARIABLE = "TORCH_THREADSAFE_SKIP"


def all_steps() -> dict[str, Step]:
    return {step.name: step for patch in PATCHES.values() for step in patch.all_steps()}


class _Installation:
    def __init__(self) -> None:
        self.chosen: set[str] = set()
        self.skipped: dict[str, str] = {}  # why, by the name of a patch or a step
        self.waiting: dict[Step, bool] = {}  # whether each was chosen with strict=True
        self.outcomes: dict[Step, tuple[State, str]] = {}
        self.reported: set[str] = set()  # the causes that a warning has named
        self.edits = Edits()

    def copy(self) -> "_Installation":
        """A copy that shares the edits."""
        copy = _Installation()
        vars(copy).update({name: v if v is self.edits else v.copy() for name, v in vars(self).items()})
        return copy


# Protects the state below. Import hooks take it while holding import locks, so its holder never imports.
_lock = new_lock()
_current = _Installation()
_watched: set[str] = set()
_imported: dict[str, ModuleType] = {}


def install(
    only: Iterable[str] | str | None = None, skip: Iterable[str] | str | None = None, *, strict: bool = False
) -> None:
    """Apply the patches. Those for modules that are not imported yet follow with the import.

    Calling it again adds patches that were left out before and never removes one.

    Args:
        only: Names of the patches to apply. Default: all.
        skip: Names of patches or steps to leave out, besides those in the environment variable
            TORCH_THREADSAFE_SKIP.
        strict: Raise, rather than warn, if a step does not recognise this torch. To find out now, this
            imports the parts of torch that the patches mend, which takes seconds.

    Raises:
        ValueError: A name is unknown.
        PatchError: A patch failed. All that this call had changed is put back.
    """
    global _current
    left_out = _left_out(only, skip)
    patches = [patch for patch in PATCHES.values() if patch.name not in left_out]
    steps = dict.fromkeys(s for patch in patches for s in patch.all_steps() if s.name not in left_out)
    _watch({name for step in steps for name in step.touches}, strict)
    with _lock:
        before, start = _current.copy(), _current.edits.mark()
        try:
            _current.chosen.update(patch.name for patch in patches)
            _current.skipped.update(left_out)
            for step in steps:
                if step not in _current.outcomes:
                    _current.waiting[step] = strict or _current.waiting.get(step, False)
                    _advance(step)
                elif strict and _current.outcomes[step][0] is State.UNSUPPORTED:
                    raise UnsupportedError(_complaint([step], _current.outcomes[step][1]))
        except BaseException:
            _current.edits.undo(start)
            _current = before
            raise


def uninstall() -> None:
    """Put the original objects back, once a compile or trace that is under way has finished."""
    global _current
    with compile_lock, _lock:
        finished, _current = _current, _Installation()
        finished.edits.undo()


def require(step: Step, by: str) -> None:
    """For a public function that cannot work without `step`. Installs, if nobody has."""
    if not _current.chosen:
        install()
    if _current.outcomes.get(step, (None,))[0] is not State.APPLIED:
        name = step.name.partition(".")[0]
        found = next(each for each in status()[name].steps if each.name == step.name)
        raise UnsupportedError(f"{by} needs the patch {name!r}, which is {found.state.value}: {found.reason}")


def installed_as() -> tuple[list[str], list[str]]:
    """The `only` and `skip` with which one call of `install()` would do what all so far have done."""
    with _lock:
        taken = {step.name for step in (*_current.waiting, *_current.outcomes)}
        return sorted(_current.chosen), sorted(_current.skipped.keys() - PATCHES.keys() - taken)


def status() -> dict[str, PatchStatus]:
    """Return the state of every patch and of its steps, with the reasons, by the patch's name."""
    with _lock:
        return {name: _patch_status(patch) for name, patch in PATCHES.items()}


def _patch_status(patch: Patch) -> PatchStatus:
    if patch.name in _current.chosen:
        steps = [StepStatus(step.name, *_step_state(step), step.targets) for step in patch.all_steps()]
    else:
        reason = _current.skipped.get(patch.name, "install() has not been called")
        steps = [StepStatus(step.name, State.SKIPPED, reason, step.targets) for step in patch.all_steps()]
    return summarise(patch, steps)


def _step_state(step: Step) -> tuple[State, str]:
    if step in _current.waiting:
        modules = {name for each in (step, *step.needs) for name in each.touches} - _imported.keys()
        return State.WAITING, ", ".join(sorted(modules))
    return _current.outcomes.get(step) or (State.SKIPPED, _current.skipped[step.name])


def _left_out(only: Iterable[str] | str | None, skip: Iterable[str] | str | None) -> dict[str, str]:
    """Map each patch or step that the caller does not want to the reason."""
    reasons: dict[str, str] = {}
    for given, where in ((os.environ.get(SKIP_VARIABLE), SKIP_VARIABLE), (skip, "skip")):
        reasons |= dict.fromkeys(_names(given or (), where, [*PATCHES, *all_steps()]), f"in {where}")
    if only is not None:
        reasons |= dict.fromkeys(PATCHES.keys() - _names(only, "only", PATCHES), "not in only")
    return reasons


def _names(given: Iterable[str] | str, where: str, known: Iterable[str]) -> set[str]:
    names = {name.strip() for name in given.split(",")} - {""} if isinstance(given, str) else set(given)
    if unknown := sorted(map(repr, names.difference(known))):
        raise ValueError(
            f"unknown patch {', '.join(unknown)} in {where}; known: {', '.join(sorted(PATCHES))}"
        )
    return names


def _watch(modules: set[str], import_torch: bool) -> None:
    """Arrange for _on_import() to hear of each module. wrapt's hooks cannot be removed, so they stay."""
    # Once a package is imported, it can be told which of its modules do not exist.
    for name in sorted(modules | {name.partition(".")[0] for name in modules}):
        if name in sys.modules or (import_torch and name.startswith("torch.")):
            with suppress(ModuleNotFoundError):  # the steps that name it will say so
                importlib.import_module(name)  # waits if another thread is half-way through it
        with _lock:
            if name not in _watched:
                _watched.add(name)
                wrapt.register_post_import_hook(_on_import, name)


def _on_import(module: ModuleType) -> None:
    with _lock:
        _imported[module.__name__] = module
        is_package = "." not in module.__name__
        for step, strict in list(_current.waiting.items()):
            if not (is_package or step.needs or module.__name__ in step.touches):
                continue
            try:
                _advance(step)
            except PatchError as error:
                if strict:
                    raise
                # Raising would break an import that knows nothing of us.
                warnings.warn(str(error), ThreadSafetyWarning, stacklevel=1)


def _advance(step: Step) -> None:
    """Settle a waiting step, if it can be applied now or is known never to be."""
    if step not in _current.waiting:
        return
    if missing := missing_targets(step, _imported):
        _give_up(step, missing, f"there is no {', '.join(missing)}")
        return
    for needed in step.needs:
        _advance(needed)
        state, reason = _step_state(needed)
        if state is State.WAITING:
            return
        if state in (State.SKIPPED, State.UNSUPPORTED):
            _settle(step, state, reason if state is State.UNSUPPORTED else f"needs {needed.name}")
            return
    if _imported.keys() >= step.touches.keys():
        _apply(step)


def _apply(step: Step) -> None:
    edits, modules = _current.edits, [_imported[name] for name in step.touches]
    start = edits.mark()
    try:
        step.apply(edits, *modules[: step.apply.__code__.co_argcount - 1])
    except Exception as error:
        edits.undo(start)
        reason = str(error) or type(error).__name__
        if isinstance(error, NotNeeded):
            _settle(step, State.NOT_NEEDED, reason)
        elif isinstance(error, Unrecognised | AttributeError):
            _give_up(step, [reason], reason)
        else:
            _settle(step, State.UNSUPPORTED, reason)
            group = step.name.partition(".")[0]
            raise PatchError(f"patch {group!r} failed: {type(error).__name__}: {error} ({step})") from error
    else:
        _settle(step, State.APPLIED, "in force")


def _settle(step: Step, state: State, reason: str) -> None:
    del _current.waiting[step]
    _current.outcomes[step] = state, reason


def _give_up(step: Step, causes: list[str], reason: str) -> None:
    """Leave out a step that does not recognise this torch. Each cause is reported once, for all it costs."""
    if not expects_its_targets(step):
        _settle(step, State.NOT_NEEDED, "this torch does not have the code that it mends")
        return
    strict = _current.waiting[step]
    lost = [other for other in _current.waiting if other is step or _is_lost_too(other, step, causes)]
    _settle(step, State.UNSUPPORTED, reason)
    if strict:
        raise UnsupportedError(_complaint(lost, reason))
    if not _current.reported.issuperset(causes):
        _current.reported.update(causes)
        warnings.warn(_complaint(lost, reason), ThreadSafetyWarning, stacklevel=1)


def _is_lost_too(other: Step, step: Step, causes: list[str]) -> bool:
    prefixes = tuple(f"{cause}{separator}" for cause in causes for separator in ".:")
    return step in other.needs or any(f"{target}.".startswith(prefixes) for target in other.targets)


def _complaint(lost: list[Step], reason: str) -> str:
    patches = [p for name, p in PATCHES.items() if name in _current.chosen and set(lost) & set(p.all_steps())]
    return (
        f"patch {', '.join(repr(patch.name) for patch in patches)} does not recognise the code it should "
        f"mend (torch {torch.__version__}): {reason}. Left out: {', '.join(step.name for step in lost)}. "
        f"Threads lack some or all of this protection: {'; '.join(patch.purpose for patch in patches)}"
    )
