"""Runs a race in a child process: one that is lost may corrupt torch's state, hang or crash."""

import faulthandler
import importlib
import multiprocessing
import os
import traceback
from collections.abc import Collection
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from .. import State, install, status
from .._registry import SKIP_VARIABLE, uninstall


class Outcome(NamedTuple):
    problem: str = ""
    """Empty if the function returned. Otherwise the error, and then its traceback."""
    applied: frozenset[str] = frozenset()
    """The steps that were in force at the end."""


def run_isolated(
    module: str,
    name: str,
    *args: object,
    installed: bool,
    skip: Collection[str] = (),
    preload: str | None,
    seconds: float = 120,
) -> Outcome:
    """Call `module.name(*args)`, after `install()` or on stock torch. No install() there applies `skip`.

    With `preload`, the child is forked from a server that has imported that module once, which saves
    seconds. Without, it is a new interpreter.
    """
    forking = preload and "forkserver" in multiprocessing.get_all_start_methods()
    context: Any = multiprocessing.get_context("forkserver" if forking else "spawn")
    if forking:
        context.set_forkserver_preload([preload])
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, module, name, args, installed, skip, seconds))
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


def _child(
    sender: Connection,
    module: str,
    name: str,
    args: tuple[object, ...],
    installed: bool,
    skip: Collection[str],
    seconds: float,
) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(seconds * 0.9)
    os.environ[SKIP_VARIABLE] = ",".join([os.environ.get(SKIP_VARIABLE, ""), *skip])
    problem = ""
    try:
        uninstall()  # a child gets its parent's patches
        if installed:
            install()
        function = getattr(importlib.import_module(module), name)
        getattr(function, "scenario", function)(*args)
    except BaseException as error:
        problem = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
    steps = [step for patch in status().values() for step in patch.steps]
    sender.send(Outcome(problem, frozenset(step.name for step in steps if step.state is State.APPLIED)))
