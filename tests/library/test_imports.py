"""First imports."""

import functools
import importlib
import sys
import tempfile
import types
from pathlib import Path

import torch

from torch_threadsafe._check.harness import Gate, Worker, race

from .support import cured_by, isolated, needs_transformers


def held_while_importing(module_file, gate, importer):
    """`importer` stops just before the code of `module_file` runs."""

    def audit(event, arguments):
        if event == "exec" and getattr(arguments[0], "co_filename", "").endswith(module_file):
            gate()

    sys.addaudithook(audit)
    return importer


@needs_transformers
@cured_by("transformers_imports", "cannot import name", where=sys.version_info < (3, 13), fresh=True)
def test_first_imports_from_transformers():
    def import_config():
        from transformers import AutoConfig

        return AutoConfig

    gate = Gate()
    first = held_while_importing("transformers/__init__.py", gate, import_config)
    assert len(set(race(first, gate, import_config, may_wait=True))) == 1


@cured_by("imports", "half-imported", fresh=True)
def test_one_importer_at_a_time():
    def import_other_end_of_cycle():
        importlib.import_module("torch._dynamo")
        return torch.compile(lambda x: x + 1, backend="eager")(torch.ones(()))

    gate = Gate()
    first = gate.hold(
        held_while_importing(
            "_inductor/__init__.py", gate, lambda: importlib.import_module("torch._inductor.config")
        )
    )
    second = Worker(import_other_end_of_cycle)
    second.settle(or_stalls=True)
    assert "torch._dynamo" not in sys.modules, "a second thread began on a half-imported cycle"
    gate.open()
    first.result()
    assert second.result() == 2


@isolated()
def test_importer_goes_ahead_of_one_that_waits_for_its_module():
    """The lock for all of torch must not make a cycle with a package that is in none."""
    gate, folder = Gate(), Path(tempfile.mkdtemp())
    sys.modules["hooks"] = types.SimpleNamespace(gate=gate)
    (folder / "outside.py").write_text(
        "import hooks\nhooks.gate()\nimport torch.needed\nVALUE = torch.needed.VALUE"
    )
    (folder / "needed.py").write_text("VALUE = 1")
    (folder / "needing.py").write_text("from outside import VALUE")
    sys.path.insert(0, str(folder))
    torch.__path__.append(str(folder))
    first, second = (
        functools.partial(importlib.import_module, name) for name in ("outside", "torch.needing")
    )
    assert [module.VALUE for module in race(first, gate, second, may_wait=True)] == [1, 1]
