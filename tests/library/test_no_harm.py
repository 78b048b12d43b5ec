"""Stock torch is the judge: a process with install() must do, bit for bit, what one without does.

`TORCH_THREADSAFE_TEST_PROGRAMS=4000` tries more programs than the usual few hundred.
"""

import multiprocessing
import os
import pkgutil
import traceback

import pytest

from torch_threadsafe._check.harness import TIMEOUT

from . import operators
from .interpreter import Interpreter
from .programs import describe, program
from .support import Scenario, cured_by, isolated, needs

PROGRAMS = int(os.environ.get("TORCH_THREADSAFE_TEST_PROGRAMS", 400))


def compare(observations, *arguments):
    """Run a generator in two processes, one of them patched. Yield the pairs of its items that differ."""

    def child(pipe, installed):
        try:
            for item in observations(installed, *arguments):
                pipe.send(item)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())

    context, pipes, children = multiprocessing.get_context("fork"), [], []
    try:
        for installed in (False, True):
            ours, theirs = context.Pipe()
            pipes.append(ours)
            children.append(context.Process(target=child, args=(theirs, installed), daemon=True))
            children[-1].start()
        for count in range(10**9):
            stock, patched = (pipe.recv() if pipe.poll(2 * TIMEOUT) else "it hung" for pipe in pipes)
            assert not isinstance(stock, str), stock
            assert not isinstance(patched, str), f"they differ: {patched}"
            if stock is None:
                print(f"compared {count}")
                assert count and patched is None
                return
            if stock != patched:
                yield stock, patched
    finally:
        for each in children:
            each.kill()


def what_programs_see(installed):
    interpreter = Interpreter(installed)
    for seed in range(PROGRAMS):
        yield seed, interpreter.observe(program(seed))


@cured_by("handover.executors", "they differ", installed=False, seconds=400 + PROGRAMS / 10)
def test_programs_that_take_turns_agree():
    for (seed, stock), (_, patched) in compare(what_programs_see):
        first = next(pair for pair in zip(stock, patched, strict=True) if pair[0] != pair[1])
        raise AssertionError(
            f"they differ in program {seed}, {describe(program(seed))}: {first[1]}, not {first[0]}"
        )


BREAKAGES = {
    "a result brings no stream": (
        "_core.stream:Generator.offer",
        lambda offer: (
            lambda self, context, message, via: via.name != "RESULT" and offer(self, context, message, via)
        ),
    ),
    "restoring does not rewind": (
        "_core.stream:Generator._rewound",
        lambda _: lambda self, context, save, state: save.stream,
    ),
    "putting back never simply assigns": (
        "_core.context:History.note",
        lambda note: lambda self, context: setattr(self, "overlapped_at", now := note(self, context)) or now,
    ),
    "a queue's item brings no blocks": (
        "_core.context:Context._take_blocks",
        lambda take: lambda self, blocks, queue: take(self, () if queue else blocks, queue),
    ),
    "functional_call's jobs get the module's own weights": (
        "_core.context:Context.send",
        lambda send: (
            lambda self, without=(): send(
                self,
                (*without, *(b for b in self.blocks if "_Call" in str(list(map(type, b.values.values()))))),
            )
        ),
    ),
}


def with_a_broken_cure(name):
    path, breaking = BREAKAGES[name]
    owner, _, method = path.rpartition(".")
    cls = pkgutil.resolve_name(f"torch_threadsafe.{owner}")
    setattr(cls, method, breaking(getattr(cls, method)))
    test_programs_that_take_turns_agree.scenario()


@pytest.mark.parametrize("name", BREAKAGES)
def test_programs_find_a_cure_that_is_broken_on_purpose(name):
    assert "they differ in program" in Scenario(with_a_broken_cure, (name,), installed=False).run().problem


@needs("expecttest")
@isolated(installed=False, seconds=1200)
def test_operators_in_a_dtype_block_beside_an_idle_thread():
    """`TORCH_THREADSAFE_TEST_SAMPLES=3` takes three samples of each kind in place of one."""
    operators.load()
    different = [f"{patched}, not {stock}" for stock, patched in compare(operators.what_samples_give)]
    assert not different, f"{len(different)} calls differ:\n" + "\n".join(different[:40])
