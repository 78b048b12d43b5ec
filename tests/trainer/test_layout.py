"""The trainer's imports, those inside functions included, go only one way."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

import dflash_train

ROOT = Path(dflash_train.__file__).parent
FILES = {
    tuple(part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *parts = (prefix + alias.name).split(".")
                if package == "dflash_train":
                    yield tuple(parts) if tuple(parts) in FILES else tuple(parts[:-1])


@pytest.mark.parametrize("depth", [1, None], ids=["packages", "modules"])
def test_there_is_no_import_circle(depth):
    graph = defaultdict(set)
    for module, path in FILES.items():
        graph[module[:depth]] |= {other[:depth] for other in imported_by(path)} - {module[:depth]}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(("errors",)) < order.index(("corpus",)) < order.index(("cli",))
