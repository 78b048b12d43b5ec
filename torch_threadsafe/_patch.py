"""What a patch is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

_Apply = TypeVar("_Apply", bound=Callable[..., object])


class NotNeeded(Exception):
    """Raised by a step that finds its race already mended. The message says how it can tell."""


class Unrecognised(Exception):
    """Raised by a step that finds code of a shape it does not know. An AttributeError means the same."""


@dataclass(frozen=True)
class Step:
    """A part of a patch that stands alone. It runs as soon as all its modules have been imported."""

    modules: tuple[str, ...]
    apply: Callable[..., object]


@dataclass(frozen=True)
class Patch:
    """The cure for one kind of shared state."""

    name: str
    purpose: str
    steps: list[Step] = field(default_factory=list, compare=False)

    def step(self, *modules: str) -> Callable[[_Apply], _Apply]:
        """Register `apply(edits, *modules)`, which makes all its changes through `edits`.

        A step can run inside an import, with the registry's lock held, so it must neither import
        anything nor take the compile lock.
        """

        def register(apply: _Apply) -> _Apply:
            self.steps.append(Step(modules, apply))
            return apply

        return register
