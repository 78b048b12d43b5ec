"""Generates programs for `interpreter.py`, from a seed.

Two of the README's exceptions are kept out by their shape:

- A thread that has seeded refuses a queue's item from a stream that was drawn from. So the work that goes
  through a queue does not seed.
- A fork that is left on another thread does not undo that thread's own seeding. So a generator that moves
  between threads does not seed inside a fork.
"""

import random
from typing import NamedTuple

from .interpreter import DEPTH

BLOCKS = ["stance", "option", "sdpa", "sdpa order", "graph breaks", "annotation", "early stop"]
BLOCKS += ["dtype by hand", "scoped", "init by hand", "mocked init", *["state by hand", "fork"] * 2]
CALLS = ["stance", "kept stance", "option", "sdpa", "dtype", "init", "build", "checkpoint", "functional_call"]
CALLS += [*["draw"] * 5, *["save", "seed", "restore"] * 2, "seed directly", "restore a copy"]
BLOCKS += ["flags by hand", "cudnn", "mkldnn", "precision"]
CALLS += ["flags", "seed the others", *["draw from the others"] * 2]
CALLS += ["graph with sdpa"]
CARRIERS = ["thread", "old pool", "old pool", "new pool", "thread pool", "task", "to_thread", "backward"]
CARRIERS += ["generator", "queue", "queue"]
SEEDINGS = {"seed", "seed directly", "seed the others", "restore", "restore a copy", "state by hand"}
NESTING = 5


class Place(NamedTuple):
    nesting: int = 0
    depth: int = 0
    is_moving: bool = False
    left_out: frozenset = frozenset()

    def inside(self, name, kind):
        left_out = self.left_out
        if kind == "queue" or (kind == "fork" and self.is_moving):
            left_out |= SEEDINGS
        if kind == "backward":  # stock torch cannot nest passes any further
            left_out |= {"backward", "checkpoint"}
        is_moving = self.is_moving if name == "block" else kind == "generator"
        return Place(self.nesting + 1, self.depth + (name == "hand over"), is_moving, left_out)


def program(seed):
    chance = random.Random(seed)

    def sequence(place):
        return [instruction(place) for _ in range(chance.randint(1, 5))] if place.nesting <= NESTING else []

    def instruction(place):
        name = chance.choice(
            [*["call"] * 4, "look", "block", "block", *["hand over"] * 2 * (place.depth < DEPTH)]
        )
        kinds = {"call": CALLS, "look": [None], "block": BLOCKS, "hand over": CARRIERS}[name]
        kind = chance.choice([each for each in kinds if each not in place.left_out])
        has_body = name in ("block", "hand over") or kind == "functional_call"
        return name, kind, chance.randrange(3), sequence(place.inside(name, kind)) if has_body else []

    return sequence(Place()) + sequence(Place())


def describe(instructions):
    steps = (
        f"{kind or name} {value}{describe(body) if body else ''}" for name, kind, value, body in instructions
    )
    return f" [{', '.join(steps)}]"
