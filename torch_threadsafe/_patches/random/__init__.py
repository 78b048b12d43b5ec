"""Random numbers. These modules hold the steps of one patch, which connects torch to the core's streams."""

from . import global_generators, python_generator, rewinding, seeding
