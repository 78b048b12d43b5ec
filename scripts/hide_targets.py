"""Hides each declared target in turn, and sees one warning, a truthful status and a working compile.

Run it from the repository's root: `python -m scripts.hide_targets [TARGET ...]`.

Renaming a name throughout torch, its C++ included, cannot be done from here. Renaming it throughout this
library comes to the same: wherever the library reads the name, declared or not, torch does not have it. A
name that also means something else in the library, such as `clear` or `run`, is renamed only where it is
declared.
"""

import ast
import importlib
import importlib.machinery
import multiprocessing
import re
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import torch

PACKAGE = "torch_threadsafe"
ROOT = Path(__file__).parents[1] / PACKAGE
NAMESAKES = {"code", "cudagraphify_impl", "disable", "local", "serialize", "start"}  # in unrelated modules
PUBLIC = {"get_default_dtype", "linspace"}  # torch's stable interface, which the library uses freely
LIST_TARGETS = f"""
import {PACKAGE} as library
from {PACKAGE}._registry import all_steps
from {PACKAGE}._report import import_patched_modules
from {PACKAGE}._targets import expects_its_targets
library.install()
import_patched_modules()
steps = [step for patch in library.status().values() for step in patch.steps if step.state == "applied"]
steps = [step for step in steps if expects_its_targets(all_steps()[step.name])]
print(*sorted({{target for step in steps for target in step.targets}}))
"""


def names_of_our_own() -> set[str]:
    """What the library defines, or may look up on something other than torch."""
    trees = [ast.parse(path.read_text()) for path in ROOT.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name)}
    return names | {name for kind in (dict, list, str, object) for name in dir(kind)} | NAMESAKES | PUBLIC


class Rename(ast.NodeTransformer):
    def __init__(self, name: str) -> None:
        self.name = name

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        node.attr += "_moved" * (node.attr == self.name)
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str):
            node.value = re.sub(rf"\b{self.name}\b", f"{self.name}_moved", node.value)
        return node


def load_library_without(target: str, ambiguous: set[str]) -> str:
    """Import the library so that it cannot find `target`. Returns the name that it looks for instead."""
    module, _, path = target.partition(":")
    words = [word for word in re.split(r"[.|]", path or module) if word != "__wrapped__"]
    name = words[-1]
    everywhere = bool(path) and name not in ambiguous and not name.startswith("__")

    def get_code(loader: importlib.machinery.SourceFileLoader, fullname: str) -> object:
        if everywhere and fullname.startswith(PACKAGE) and name in (source := loader.get_source(fullname)):
            return compile(Rename(name).visit(ast.parse(source)), loader.path, "exec")
        return usual(loader, fullname)

    usual = importlib.machinery.SourceFileLoader.get_code
    importlib.machinery.SourceFileLoader.get_code = get_code
    registry = importlib.import_module(f"{PACKAGE}._registry")
    for step in [] if everywhere else registry.all_steps().values():
        if path:
            names = step.touches.get(module, [])
            names[:] = [re.sub(rf"\b{name}\b", f"{name}_moved", n) if n == path else n for n in names]
        else:
            step.touches = {f"{m}_moved" if m == module else m: names for m, names in step.touches.items()}
    return f"{name}_moved"


def use_torch() -> None:
    """A compile with a graph break and a backward pass, under blocks and on a thread; a trace; a reset."""
    from concurrent.futures import ThreadPoolExecutor

    def loss(x: torch.Tensor) -> torch.Tensor:
        x = x.sin()
        torch._dynamo.graph_break()
        return x.sum()

    graphs = []

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> object:
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    x = torch.ones(3, requires_grad=True)
    compiled = torch.compile(loss, backend=backend, dynamic=False)
    with (
        torch.compiler.set_stance("default"),
        torch._dynamo.config.patch(verbose=True),
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(lambda: compiled(x).backward()).result(60)
    assert len(graphs) == 2 and torch.equal(x.grad, x.cos())
    assert (
        torch.compile(torch.fx.symbolic_trace(torch.nn.ReLU()), backend="eager", fullgraph=True)(x).sum() == 3
    )
    torch.compiler.reset()


def try_without(target: str, ambiguous: set[str]) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        moved = load_library_without(target, ambiguous)
        library = sys.modules[PACKAGE]
        library.install()
        use_torch()
    ours = [str(w.message) for w in caught if w.category is library.ThreadSafetyWarning]
    assert len(ours) == 1 and moved in ours[0], f"{len(ours)} warnings: {ours}"
    lost = [s for patch in library.status().values() for s in patch.steps if s.state == "unsupported"]
    assert lost and all(moved in step.reason for step in lost), f"status() shows {lost}"
    try:
        library.install(strict=True)
    except library.UnsupportedError:
        library.uninstall()
    else:
        raise AssertionError("strict=True did not raise")


def child(target: str, ambiguous: set[str]) -> None:
    try:
        try_without(target, ambiguous)
    except BaseException:
        traceback.print_exc(limit=-3)
        sys.exit(1)


def main() -> int:
    targets = (
        sys.argv[1:]
        or subprocess.check_output([sys.executable, "-c", LIST_TARGETS], text=True, timeout=300).split()
    )
    targets = [target for target in targets if ":" in target or "." in target]  # not whole packages
    for module in {target.partition(":")[0] for target in targets}:  # once, for all the children
        importlib.import_module(module)
    torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))
    ambiguous, failures = names_of_our_own(), 0
    for target in targets:
        process = multiprocessing.get_context("fork").Process(target=child, args=(target, ambiguous))
        process.start()
        process.join(120)
        process.kill()
        failures += process.exitcode != 0
        print(f"{'ok' if process.exitcode == 0 else 'FAILED':8}{target}", flush=True)
    print(f"torch {torch.__version__}: {len(targets) - failures} of {len(targets)} targets are lost cleanly")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
