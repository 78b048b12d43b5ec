"""A torch that has moved something costs one step, loudly. scripts/hide_targets.py tries every target."""

import ast
import importlib
import linecache
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch

import torch_threadsafe
from torch_threadsafe import PatchError, State, ThreadSafetyWarning, UnsupportedError, install, status
from torch_threadsafe._patch import PATCHES

from .support import STEPS, all_cures, isolated
from .test_lifecycle import changes, snapshot, states

PACKAGE = Path(torch_threadsafe.__file__).parent


def step_states():
    return {step.name: step.state for patch in status().values() for step in patch.steps}


def lost_steps():
    return sorted(name for name, state in step_states().items() if state is State.UNSUPPORTED)


def test_every_step_has_a_test_that_fails_without_it():
    assert {step for _, cure in all_cures() for step in cure.steps} == set(STEPS)


def test_every_patch_is_documented():
    manual = (Path(__file__).parents[2] / "docs/patches.md").read_text()
    assert [name for name in PATCHES if f"`{name}`" not in manual] == []


def private_names_of_torch(path):
    """The private names in imports from torch, and in `torch.a.b` or `parameter.a.b` for a step's module."""
    tree = ast.parse(path.read_text())
    modules = {"torch", "c_eval_frame", "driver"} | {
        node.arg
        for node in ast.walk(tree)
        if isinstance(node, ast.arg) and node.annotation and ast.unparse(node.annotation) == "ModuleType"
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level and re.match(r"torch\b", node.module):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            yield from (f"an import of {name}" for name in names if name.startswith("_"))
        elif (
            isinstance(node, ast.Attribute)
            and re.match(r"_(?!_)", node.attr)
            and ast.unparse(node).partition(".")[0] in modules
        ):
            yield node.attr


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="only a CUDA build has all the names")
def test_every_private_name_that_is_used_is_declared():
    declared = {word for step in STEPS.values() for word in re.findall(r"\w+", " ".join(step.targets))}
    tools = {"_check", "_finder", "testing.py"}  # which install() does not load
    files = [path for path in PACKAGE.rglob("*.py") if not tools & {*path.parts}]
    undeclared = {
        (path.name, name) for path in files for name in private_names_of_torch(path) if name not in declared
    }
    assert len(files) > 40 and undeclared == set()


@isolated(installed=False)
def test_moved_name_costs_its_step_alone_and_warns_once():
    del torch.compiler._cache.CacheArtifactManager.serialize
    with pytest.warns(ThreadSafetyWarning, match="'tracing'.*CacheArtifactManager.serialize") as caught:
        install()
        install()
    assert len(caught) == 1
    assert lost_steps() == ["tracing.cache_artifacts"]
    assert (states()["tracing"], step_states()["tracing.trace"]) == (State.UNSUPPORTED, State.APPLIED)
    assert "tracing.cache_artifacts: there is no torch.compiler._cache:" in status()["tracing"].reason
    with pytest.raises(UnsupportedError, match="'tracing'"):
        install(strict=True)


@isolated(installed=False)
def test_strict_raises_and_leaves_nothing_applied():
    del torch.nn.attention._cur_sdpa_kernel_backends
    with pytest.raises(UnsupportedError, match="'sdpa_kernel'"):
        install(only=["settings", "sdpa_kernel"], strict=True)
    assert set(states().values()) == {State.SKIPPED}


@isolated(installed=False)
def test_name_that_many_steps_need_gives_one_warning_and_compiles_still_work():
    decorators = torch._dynamo.decorators
    code = vars(decorators).pop("_nonrecursive_disable_wrapper_code")
    with pytest.warns(ThreadSafetyWarning, match="'compile_once'") as caught:
        install()
    decorators._nonrecursive_disable_wrapper_code = code
    assert len(caught) == 1
    assert {"cache_miss.intercept", "compile_once.look_again"} <= set(lost_steps())
    assert step_states()["stance.blocks"] is State.APPLIED
    assert torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(())) == 2


@isolated(installed=False)
def test_moved_module_is_reported_instead_of_waited_for():
    PATCHES["settings"].step("torch._inductor.no.such_module", name="in_torch")(lambda edits: None)
    PATCHES["settings"].step("wsgiref.no_such_module", name="elsewhere")(lambda edits: None)
    with pytest.warns(ThreadSafetyWarning, match="there is no torch._inductor.no.such_module"):
        install()
    assert "wsgiref" not in sys.modules and step_states()["settings.elsewhere"] is State.WAITING
    with pytest.warns(ThreadSafetyWarning, match="there is no wsgiref.no_such_module"):
        importlib.import_module("wsgiref")
    assert lost_steps() == ["settings.elsewhere", "settings.in_torch"]


@isolated(installed=False)
def test_absent_name_is_no_loss_only_in_releases_that_are_known_not_to_have_it():
    warnings.simplefilter("error", ThreadSafetyWarning)
    PATCHES["settings"].step("torch: _gone", name="old", until="2.0")(lambda edits: None)
    install(strict=True)
    assert step_states()["settings.old"] is State.NOT_NEEDED
    torch_threadsafe.uninstall()
    PATCHES["settings"].step("torch: _gone", name="new", since="2.0")(lambda edits: None)
    with pytest.raises(UnsupportedError, match="_gone"):
        install(strict=True)


@isolated(installed=False)
def test_failing_patch_is_named_and_leaves_nothing_half_done():
    PATCHES["stance"].step("torch")(lambda edits, torch: 1 / 0)
    before = snapshot()
    with pytest.raises(PatchError, match="'stance' failed: ZeroDivisionError"):
        install()
    assert changes(before) == []
    assert set(states().values()) == {State.SKIPPED}


@isolated(installed=False)
def test_source_that_changed_on_disk_is_not_used():
    file = torch.random.__file__
    lines = [line.replace(".get_state()", ".got_state()") for line in linecache.getlines(file)]
    linecache.cache[file] = (0, None, lines, file)
    with pytest.warns(ThreadSafetyWarning, match="not what was imported"):
        install(only="random_streams")
