"""`python -m torch_threadsafe check`: the main races on this torch, without and with the patches."""

import importlib.util

import torch

from . import eager_races, races
from .isolation import run_isolated


def check() -> int:
    """Print one row for each race as it finishes. Returns 1 if a race survives the patches."""
    chosen = [
        race
        for race in (*races.RACES, *eager_races.RACES)
        if race is not races.triton_tuning_beside_launch or importlib.util.find_spec("triton")
    ]
    print(f"torch {torch.__version__}; each race runs in a process of its own\n")
    print(f"{'':8}{'':52}{'stock':8}patched", flush=True)
    on_stock: list[str] = []
    remaining: list[str] = []
    for number, race in enumerate(chosen, 1):
        title = (race.__doc__ or race.__name__).rstrip(".")
        print(f"{f'{number}/{len(chosen)}':8}{title:52}", end="", flush=True)
        for installed, failures in ((False, on_stock), (True, remaining)):
            outcome = run_isolated(
                race.__module__, race.__name__, installed=installed, preload=races.__name__
            )
            print(f"{'FAILS' if outcome.problem else 'ok':8}", end="", flush=True)
            if outcome.problem:
                failures.append(f"{title}: {outcome.problem.splitlines()[0][:150]}")
        print()
    for heading, failures in (("On stock torch", on_stock), ("Still failing with the patches", remaining)):
        if failures:
            print(f"\n{heading}:", *failures, sep="\n  ")
    print(f"\n{len(on_stock)} of {len(chosen)} fail on stock torch, {len(remaining)} with the patches.")
    return 1 if remaining else 0
