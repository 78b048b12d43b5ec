"""What `status()` returns."""

import enum
from dataclasses import dataclass

from ._patch import Patch


class State(enum.StrEnum):
    APPLIED = "applied"
    NOT_NEEDED = "not needed"
    WAITING = "waiting"
    SKIPPED = "skipped"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class StepStatus:
    name: str
    state: State
    reason: str
    """For a step that is waiting: the modules that it waits for."""
    targets: tuple[str, ...]
    """What the step changes or relies on, each as `module:name`."""


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: State
    reason: str
    purpose: str
    steps: tuple[StepStatus, ...] = ()


def summarise(patch: Patch, steps: list[StepStatus]) -> PatchStatus:
    """A patch is unsupported if any step that it relies on is. Otherwise its own steps decide."""
    own = [step for step in steps if step.name.startswith(f"{patch.name}.")]
    states = {step.state for step in own}
    imports = ", ".join(sorted({m for s in own if s.state is State.WAITING for m in s.reason.split(", ")}))
    if lost := [step for step in steps if step.state is State.UNSUPPORTED and states != {State.NOT_NEEDED}]:
        state, reason = State.UNSUPPORTED, "; ".join(f"{step.name}: {step.reason}" for step in lost)
        if State.APPLIED in states:
            reason += "; the other steps are in force"
    elif State.APPLIED in states:
        state, reason = State.APPLIED, f"more follows with the import of {imports}" if imports else "in force"
        if skipped := [step.name for step in steps if step.state is State.SKIPPED]:
            reason += f", without {', '.join(skipped)}"
    elif imports:
        state, reason = State.WAITING, f"waiting for the import of {imports}"
    else:
        last = max(own, key=lambda step: step.state is State.SKIPPED)
        state, reason = last.state, last.reason
    return PatchStatus(patch.name, state, reason, patch.purpose, tuple(steps))
