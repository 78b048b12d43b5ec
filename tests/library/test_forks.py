"""Children that are forked while another thread holds one of torch's or Python's locks."""

import builtins
import importlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch

from torch_threadsafe._check.harness import TIMEOUT, Gate
from torch_threadsafe._registry import SKIP_VARIABLE

from .support import cured_by


def assert_a_child_can(function):
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(2 if "forks" in os.environ[SKIP_VARIABLE] else TIMEOUT)  # Without the cure it never ends.
    child.kill()
    assert child.exitcode == 0, "the child hung or failed"


@cured_by("forks.device_locks", "the child hung")
def test_child_seeds_though_a_device_was_starting():
    def starting():
        with torch.cuda._initialization_lock, torch.xpu._initialization_lock, torch.mtia._initialization_lock:
            gate()

    gate = Gate()
    gate.hold(starting)
    assert_a_child_can(lambda: (torch.manual_seed(0), torch.cuda._lazy_call(int)))


@cured_by("forks.imports", "the child hung")
def test_child_imports_what_another_thread_was_importing():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "half_imported.py").write_text("pause()\nvalue = 1\n")
        sys.path.append(folder)
        builtins.pause = gate = Gate()
        importer = gate.hold(lambda: importlib.import_module("half_imported"))
        assert_a_child_can(lambda: importlib.import_module("half_imported").value)
        gate.open()
        assert importer.result().value == 1
