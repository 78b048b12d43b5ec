"""Runs a race in a child process: one that is lost may corrupt torch's state, hang or crash."""

import faulthandler
import importlib
import multiprocessing
import traceback
from collections.abc import Collection
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .. import State, install, status


class Outcome(NamedTuple):
    problem: str = ""
    """Empty if the function returned. Otherwise the error, and then its traceback."""
    not_needed: frozenset[str] = frozenset()
    """The patches that were tried and found to have nothing to mend."""


def run_isolated(
    module: str, name: str, *, skip: Collection[str] | None, preload: str | None, seconds: float = 120
) -> Outcome:
    """Call `module.name()` after `install(skip=skip)`, or on stock torch if `skip` is None.

    With `preload`, the child is forked from a server that has imported that module once, which saves
    seconds. Without, it is a new interpreter.
    """
    forking = preload and "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forking else "spawn")
    if forking:
        context.set_forkserver_preload([preload])
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, module, name, skip, seconds))
    child.start()
    sender.close()
    try:
        outcome: Outcome = receiver.recv() if receiver.poll(seconds) else Outcome(f"no answer in {seconds} s")
    except EOFError:
        child.join(seconds)
        outcome = Outcome(f"the process died with exit code {child.exitcode}")
    finally:
        child.kill()
        child.join(seconds)
        receiver.close()
    return outcome


def _child(sender: Connection, module: str, name: str, skip: Collection[str] | None, seconds: float) -> None:
    faulthandler.dump_traceback_later(seconds * 0.9)
    problem = ""
    try:
        if skip is not None:
            install(skip=skip)
        function = getattr(importlib.import_module(module), name)
        getattr(function, "scenario", function)()
    except BaseException as error:
        problem = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
    sender.send(Outcome(problem, frozenset(n for n, s in status().items() if s.state is State.NOT_NEEDED)))
