"""Random numbers. `streams` is the mechanism; the other modules hold the steps of its one patch."""

from . import python_generator, rewinding, seeding
