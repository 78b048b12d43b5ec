"""What a patch is: a name, a purpose, and steps that each declare what they touch."""

from collections.abc import Callable, Iterable
from typing import Any

PATCHES: dict[str, "Patch"] = {}
"""Every patch, by name. Importing `_patches` and `_adapters` fills it."""


class NotNeeded(Exception):
    """Raised by a step that finds its race already mended. The message says how it can tell."""


class Unrecognised(Exception):
    """Raised by a step that finds code of a shape it does not know. An AttributeError means the same."""


class Step:
    """A change that stands alone: if torch has moved what it touches, only this step is lost.

    It runs as soon as all the modules that it names have been imported, and calls `apply(edits, *modules)`
    with as many of them, in order, as `apply` has parameters for. That can be inside an import, with the
    registry's lock held. So `apply` neither imports nor takes the compile lock, and it makes every change
    through `edits`.

    Args:
        touches: Each is `"module: name Class.method"`: what the step changes, and the private names that it
            reads, then or later. `old|new` is a name that differs between releases.
        since, until: The first and last torch release that have these names. The names decide whether the
            step runs. The releases decide only whether their absence deserves a warning.
        needs: Steps without which this one would do harm.
    """

    def __init__(
        self,
        name: str,
        apply: Callable[..., object],
        touches: Iterable[str],
        since: str | None = None,
        until: str | None = None,
        needs: Iterable["Step"] = (),
    ) -> None:
        self.name, self.apply, self.since, self.until, self.needs = name, apply, since, until, tuple(needs)
        self.touches: dict[str, list[str]] = {}
        for text in touches:
            module, _, names = text.partition(":")
            self.touches.setdefault(module, []).extend(names.split())

    @property
    def targets(self) -> tuple[str, ...]:
        """All that the step touches, as `module:name`, or as `module` where it names nothing in it."""
        return tuple(f"{m}:{n}".rstrip(":") for m, names in self.touches.items() for n in names or [""])

    def __repr__(self) -> str:
        return f"<step {self.name}>"


def step(group: str, *touches: str, **options: Any) -> Callable[[Callable[..., object]], Step]:
    """Make a function a `Step`. Use this for a step that several patches share, else `Patch.step`."""
    return lambda apply: Step(f"{group}.{apply.__name__.lstrip('_')}", apply, touches, **options)


class Patch:
    """The cure for one kind of shared state.

    Args:
        uses: Shared steps that complete the cure. The patch's own steps are applied even without them.
    """

    def __init__(self, name: str, purpose: str, uses: Iterable[Step] = ()) -> None:
        self.name, self.purpose, self.uses = name, purpose, tuple(uses)
        self.steps: list[Step] = []
        PATCHES[name] = self

    def step(self, *touches: str, name: str = "", **options: Any) -> Callable[[Callable[..., object]], Step]:
        """Make a function a `Step` of this patch. It is named after the function, unless `name` is given."""

        def register(apply: Callable[..., object]) -> Step:
            label = name or apply.__name__.lstrip("_")
            self.steps.append(Step(f"{self.name}.{label}", apply, touches, **options))
            return self.steps[-1]

        return register

    def all_steps(self) -> list[Step]:
        """The shared steps and the patch's own, each after those that it needs."""
        return list(dict.fromkeys(_after_needs([*self.uses, *self.steps])))


def _after_needs(steps: Iterable[Step]) -> list[Step]:
    return [each for step in steps for each in (*_after_needs(step.needs), step)]
