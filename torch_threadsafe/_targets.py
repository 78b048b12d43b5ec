"""Checks what a step declares against the torch that is installed."""

import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from types import ModuleType

import torch

from ._patch import Step


def missing_targets(step: Step, imported: Mapping[str, ModuleType]) -> list[str]:
    """The targets of `step` that are known not to exist. Nothing is imported to find out."""
    missing = []
    for module, names in step.touches.items():
        if module in imported:
            missing += [f"{module}:{gap}" for name in names if (gap := _first_gap(imported[module], name))]
        elif module.partition(".")[0] in imported and _search_path(module) is None:
            missing.append(module)  # or the step would wait for its import for ever
    return list(dict.fromkeys(missing))


def expects_its_targets(step: Step) -> bool:
    """Whether this torch is among the releases that the step was written for."""
    this = _release(torch.__version__)
    return _release(step.since or "0.0") <= this <= _release(step.until or torch.__version__)


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def _first_gap(module: ModuleType, name: str) -> str:
    """`name` as far as its first part that does not exist, or "" if all do."""
    if "|" in name:
        return name if all(_first_gap(module, alternative) for alternative in name.split("|")) else ""
    value, parts = module, name.split(".")
    for count, part in enumerate(parts, 1):
        try:
            value = getattr(value, part)
        except AttributeError:
            return ".".join(parts[:count])
    return ""


_search_paths: dict[str, Sequence[str] | None] = {}


def _search_path(name: str) -> Sequence[str] | None:
    """The folders that hold the submodules of `name`, or None if there is no such module."""
    if name in sys.modules:
        return vars(sys.modules[name]).get("__path__", ())  # type: ignore[no-any-return]
    if name not in _search_paths:
        parent = _search_path(name.rpartition(".")[0]) if "." in name else None
        spec = PathFinder.find_spec(name, parent) if parent else None
        _search_paths[name] = None if spec is None else spec.submodule_search_locations or ()
    return _search_paths[name]
