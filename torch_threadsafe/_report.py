"""What a bug report needs: versions, and the state of every patch."""

import dataclasses
import importlib
import importlib.metadata
import json
import platform
import warnings
from collections.abc import Iterable

import torch

from . import PatchStatus, State, ThreadSafetyWarning, __version__, status
from ._patch import PATCHES


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {
        "torch_threadsafe": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "gpu": ", ".join(torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())) or None,
    }
    for package in ("triton", "transformers", "wrapt"):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found


def import_patched_modules() -> dict[str, str]:
    """Import all that the patches wait for, so that each shows its outcome. Returns what failed, and why."""
    failures = {}
    for name in sorted(
        {name for patch in PATCHES.values() for step in patch.all_steps() for name in step.touches}
    ):
        try:
            importlib.import_module(name)
        except Exception as error:  # a broken package belongs in the report
            failures[name] = f"{type(error).__name__}: {error}"
    return failures


def print_report(as_json: bool, with_steps: bool) -> bool:
    """Returns whether every step recognises this torch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ThreadSafetyWarning)  # the report says the same
        failures, patches = import_patched_modules(), status().values()
    if as_json:
        rows = [dataclasses.asdict(patch) for patch in patches]
        print(json.dumps({"versions": versions(), "patches": rows, "not_importable": failures}, indent=2))
    else:
        _print_table(patches, with_steps)
        for name, failure in failures.items():
            print(f"not importable: {name} ({failure})")
    return all(patch.state is not State.UNSUPPORTED for patch in patches)


def _print_table(patches: Iterable[PatchStatus], with_steps: bool) -> None:
    width = max(map(len, PATCHES)) + 2
    for name, version in versions().items():
        print(f"{name:{width}}{version or 'none'}")
    print()
    for patch in patches:
        print(f"{patch.name:{width}}{patch.state:13}{patch.reason}")
        for step in patch.steps if with_steps else ():
            print(f"  {step.name}: {step.state}, {step.reason}", *step.targets, sep="\n      ")
    print()
