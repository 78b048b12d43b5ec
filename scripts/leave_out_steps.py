"""Leaves out each step in turn, and sees one of the tests that name it fail with its symptom.

Run it from the repository's root: `python -m scripts.leave_out_steps [STEP ...]`. Steps that this torch does
not need are not counted, so it takes the oldest and a newer torch to cover them all.
"""

import sys

import torch

import torch_threadsafe
from tests.library.support import all_cures
from torch_threadsafe._report import import_patched_modules


def applied_steps() -> list[str]:
    torch_threadsafe.install()
    import_patched_modules()
    steps = {step.name: step for patch in torch_threadsafe.status().values() for step in patch.steps}
    torch_threadsafe.uninstall()  # or the tests' processes would inherit the steps that cannot be undone
    return [name for name, step in steps.items() if step.state is torch_threadsafe.State.APPLIED]


def is_skipped(test: object) -> bool:
    return any(mark.name == "skipif" and mark.args[0] for mark in getattr(test, "pytestmark", ()))


def verdict(step: str) -> tuple[str, str]:
    claims = [(test, cure) for test, cure in all_cures(torch.cuda.is_available()) if step in cure.steps]
    if not claims and any(step in cure.steps for _, cure in all_cures()):
        return "no GPU", "its test needs one"
    cures = [cure for test, cure in claims if cure.where and not is_skipped(test)]
    complaint = ""
    for cure in cures:
        try:
            cure.must_fail_without([step])
        except AssertionError as error:
            complaint = str(error).partition("\n")[0]
        else:
            return "caught", cure.scenario.function.__name__
    return ("MISSED", complaint) if cures else ("no race", "its tests say that this torch lacks the race")


def main() -> int:
    verdicts = []
    for step in sys.argv[1:] or applied_steps():
        outcome, detail = verdict(step)
        verdicts.append(outcome)
        print(f"{outcome:8}{step:50}{detail}", flush=True)
    counts = ", ".join(
        f"{verdicts.count(outcome)} {outcome}" for outcome in ("caught", "no race", "no GPU", "MISSED")
    )
    print(f"torch {torch.__version__}: of {len(verdicts)} steps, {counts}")
    return int("MISSED" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
