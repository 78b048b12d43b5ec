"""Chooses patches, applies each step when its modules arrive, and takes everything off again."""

import enum
import importlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType

import torch
import wrapt

from ._errors import PatchError, ThreadSafetyWarning, UnsupportedError
from ._patch import NotNeeded, Patch, Step, Unrecognised
from ._patches import PATCHES
from ._primitives.edits import Edits
from ._primitives.forks import ForkSafeLock
from ._primitives.lock import compile_lock
from ._primitives.module_globals import accept_in_dynamo
from ._primitives.rewrite import hide_from_dynamo

SKIP_VARIABLE = "TORCH_THREADSAFE_SKIP"
_DYNAMO_LOCK_MODULE = "torch._dynamo.convert_frame"
_RUN_IN_COMPILED_CALLS = ("_patches", "_primitives", "_registry", "_stats")

# What the primitives themselves need, whichever patches are chosen.
_GROUNDWORK = Patch("groundwork", "Dynamo traces through modules whose globals are per thread")
_GROUNDWORK.step("torch._dynamo.symbolic_convert", "torch._dynamo.variables.builder")(accept_in_dynamo)


class State(enum.StrEnum):
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    WAITING = "waiting"
    SKIPPED = "skipped"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: State
    reason: str
    purpose: str


@dataclass
class _Progress:
    """How far a chosen patch has got."""

    patch: Patch
    strict: bool
    waiting: list[Step]
    applied: bool = False
    not_needed: str = ""
    unsupported: str = ""


@dataclass
class _Installation:
    chosen: dict[str, _Progress] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    edits: Edits = field(default_factory=Edits)


# Protects the state below. Import hooks take it while holding import locks, so its holder never imports.
_lock = ForkSafeLock()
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
        skip: Names to leave out, besides those in the environment variable TORCH_THREADSAFE_SKIP.
        strict: Raise, rather than warn, if a patch does not recognise this torch. To find out now, this
            imports the parts of torch that the patches mend, which takes seconds.

    Raises:
        ValueError: A name is unknown.
        PatchError: A patch failed. All that this call had changed is put back.
    """
    left_out = _left_out(only, skip)
    patches = [_GROUNDWORK, *(patch for patch in PATCHES.values() if patch.name not in left_out)]
    _watch({name for patch in patches for step in patch.steps for name in step.modules}, strict)
    with _lock, _all_or_nothing():
        for patch in patches:
            progress = _current.chosen.setdefault(patch.name, _Progress(patch, strict, list(patch.steps)))
            if progress.unsupported and strict:
                raise UnsupportedError(_unsupported_message(progress))
            _advance(progress)
        _current.skipped.update(left_out)


def uninstall() -> None:
    """Put the original objects back, once a compile or trace that is under way has finished."""
    global _current
    with compile_lock, _lock:
        finished, _current = _current, _Installation()
        finished.edits.undo()


def status() -> dict[str, PatchStatus]:
    """Return every patch's state, and the reason for it, by name."""
    with _lock:
        return {name: PatchStatus(name, *_state(name), patch.purpose) for name, patch in PATCHES.items()}


def _state(name: str) -> tuple[State, str]:
    progress = _current.chosen.get(name)
    if progress is None:
        return State.SKIPPED, _current.skipped.get(name, "install() has not been called")
    if progress.unsupported:
        return State.UNSUPPORTED, progress.unsupported
    missing = ", ".join(sorted({m for step in progress.waiting for m in step.modules} - _imported.keys()))
    if progress.applied:
        return State.APPLIED, f"more follows with the import of {missing}" if missing else "in force"
    if missing:
        return State.WAITING, f"waiting for the import of {missing}"
    return State.NOT_NEEDED, progress.not_needed


def _left_out(only: Iterable[str] | str | None, skip: Iterable[str] | str | None) -> dict[str, str]:
    """Map each patch that the caller does not want to the reason."""
    reasons = dict.fromkeys(_names(os.environ.get(SKIP_VARIABLE, ""), SKIP_VARIABLE), f"in {SKIP_VARIABLE}")
    if skip is not None:
        reasons |= dict.fromkeys(_names(skip, "skip"), "in skip")
    if only is not None:
        reasons |= dict.fromkeys(PATCHES.keys() - _names(only, "only"), "not in only")
    return reasons


def _names(given: Iterable[str] | str, where: str) -> set[str]:
    names = {name.strip() for name in given.split(",")} - {""} if isinstance(given, str) else set(given)
    if unknown := sorted(map(repr, names - PATCHES.keys())):
        raise ValueError(f"unknown patch {', '.join(unknown)} in {where}; known: {', '.join(PATCHES)}")
    return names


def _watch(names: set[str], import_torch: bool) -> None:
    """Arrange for _on_import() to hear of each module. wrapt's hooks cannot be removed, so they stay."""
    for name in [_DYNAMO_LOCK_MODULE, *sorted(names)]:
        if name in sys.modules or (import_torch and name.startswith("torch.")):
            try:
                importlib.import_module(name)  # waits if another thread is half-way through it
            except ImportError:
                continue
        with _lock:
            if name not in _watched:
                if not _watched:
                    hide_from_dynamo(*(f"{__package__}.{part}" for part in _RUN_IN_COMPILED_CALLS))
                _watched.add(name)
                wrapt.register_post_import_hook(_on_import, name)


def _on_import(module: ModuleType) -> None:
    with _lock:
        _imported[module.__name__] = module
        if module.__name__ == _DYNAMO_LOCK_MODULE:
            compile_lock.share_with(module)
        for progress in _current.chosen.values():
            try:
                _advance(progress)
            except PatchError as error:
                # Raising would break an import that knows nothing of us.
                if progress.strict:
                    raise
                warnings.warn(str(error), ThreadSafetyWarning, stacklevel=1)


def _advance(progress: _Progress) -> None:
    """Run the steps whose modules are there. If one fails, undo these and give up the patch."""
    ready = [step for step in progress.waiting if _imported.keys() >= set(step.modules)]
    progress.waiting = [step for step in progress.waiting if step not in ready]
    patch, edits = progress.patch, _current.edits
    start = edits.mark()
    try:
        for step in ready:
            before = edits.mark()
            try:
                step.apply(edits, *(_imported[name] for name in step.modules))
                progress.applied = True
            except NotNeeded as reason:
                edits.undo(before)
                progress.not_needed = str(reason)
    except Exception as error:
        edits.undo(start)
        progress.waiting.clear()
        progress.unsupported = str(error) or type(error).__name__
        if not isinstance(error, Unrecognised | AttributeError):
            raise PatchError(f"patch {patch.name!r} failed: {type(error).__name__}: {error}") from error
        if progress.strict:
            raise UnsupportedError(_unsupported_message(progress)) from error
        warnings.warn(_unsupported_message(progress), ThreadSafetyWarning, stacklevel=3)


def _unsupported_message(progress: _Progress) -> str:
    patch = progress.patch
    return (
        f"patch {patch.name!r} does not recognise the code it should mend (torch {torch.__version__}): "
        f"{progress.unsupported}. Threads lack this protection: {patch.purpose}"
    )


@contextmanager
def _all_or_nothing() -> Iterator[None]:
    chosen, start = dict(_current.chosen), _current.edits.mark()
    try:
        yield
    except BaseException:
        _current.edits.undo(start)
        _current.chosen = chosen
        raise
