"""install(), uninstall(), status(), and what must not be left behind."""

import ast
import builtins
import gc
import graphlib
import importlib
import itertools
import logging
import os
import selectors
import sys
import threading
import warnings
from pathlib import Path
from types import FunctionType

import pytest
import torch

import torch_threadsafe
from torch_threadsafe import (
    State,
    ThreadSafetyWarning,
    install,
    status,
    uninstall,
)
from torch_threadsafe._check.harness import TIMEOUT, Gate, Worker
from torch_threadsafe._check.races import Backend, Net, compile_held_in_backend
from torch_threadsafe._core.compile_lock import compile_lock
from torch_threadsafe._editing.edits import Edits
from torch_threadsafe._editing.rewrite import wrap_in_place
from torch_threadsafe._long_waits import PATIENCE_VARIABLE
from torch_threadsafe._patch import PATCHES
from torch_threadsafe._patches import forks
from torch_threadsafe._report import import_patched_modules
from torch_threadsafe._stacks import current_frames, outwards_from

from .support import as_on_stock, isolated, on_autograd_thread, together

X = torch.ones(3)


def snapshot():
    """The identity of all that a patch could change, in the modules that patches touch."""
    names = {name for patch in PATCHES.values() for step in patch.all_steps() for name in step.touches}
    names |= {"builtins", "math", "random", "importlib._bootstrap", "torch._C", "torch._C._dynamo.eval_frame"}
    found = {f"CUDA's queued call {n}": call for n, call in enumerate(torch.cuda._queued_calls)}
    found |= {f"repair {n} after a fork": repair for n, repair in enumerate(forks._repairs)}

    def note(path, value):
        found[path] = value
        while type(value) in (FunctionType, staticmethod, classmethod):
            path += ".code"
            found[path] = getattr(value, "__code__", None)
            value = getattr(value, "__wrapped__", None)

    for name in names & sys.modules.keys():
        found[name] = type(sys.modules[name])
        for attribute, value in vars(sys.modules[name]).items():
            if not attribute.startswith("_threadsafe_"):
                note(f"{name}.{attribute}", value)
                for member, inner in vars(value).items() if issubclass(type(value), type) else ():
                    note(f"{name}.{attribute}.{member}", inner)
    return found


def changes(before):
    after = snapshot()
    return sorted(path for path in before.keys() | after.keys() if before.get(path) is not after.get(path))


def states():
    return {name: patch.state for name, patch in status().items()}


@isolated(installed=False, seconds=400)
def test_uninstall_restores_the_originals_of_each_patch_and_of_all():
    import_patched_modules()
    before = snapshot()
    for only in [*([name] for name in PATCHES), None]:
        install(only)
        assert State.UNSUPPORTED not in states().values(), status()
        assert changes(before) or State.APPLIED not in states().values(), only
        uninstall()
        assert changes(before) == [], only
        assert set(states().values()) == {State.SKIPPED}


@isolated(installed=False)
def test_install_is_idempotent_from_many_threads_and_reaches_earlier_compiles():
    backend = Backend()
    earlier = torch.compile(Net(), backend=backend)
    earlier(X)
    together(lambda _: install(), 8)
    once = snapshot()
    install()
    assert changes(once) == []
    gate = Gate()
    gate.hold(lambda: torch.fx.symbolic_trace(Net(gate)))
    earlier(X)
    assert (backend.compiles, backend.runs) == (1, 2)


@isolated(installed=False, fresh=True)
def test_patches_wait_for_their_imports_quietly():
    # This module's own imports have loaded Dynamo, but not these.
    warnings.simplefilter("error", ThreadSafetyWarning)
    install()
    assert "transformers" not in sys.modules
    assert status()["block_mask"].state is State.WAITING
    assert "torch.nn.attention.flex_attention" in status()["block_mask"].reason
    importlib.import_module("torch.nn.attention.flex_attention")
    assert status()["block_mask"].state is State.APPLIED
    uninstall()
    assert "torch._inductor.cudagraph_trees" not in sys.modules
    trees = importlib.import_module("torch._inductor.cudagraph_trees")
    assert isinstance(trees.MarkStepBox, type) and status()["cudagraph_steps"].state is State.SKIPPED


@isolated(installed=False)
def test_only_skip_and_the_environment():
    os.environ["TORCH_THREADSAFE_SKIP"] = " stance, config,tracing.export"
    install(only=["stance", "tracing", "settings"], skip="settings")
    assert [name for name, state in states().items() if state is State.APPLIED] == ["tracing"]
    reasons = [status()[name].reason for name in ("stance", "settings", "imports")]
    assert reasons == ["in TORCH_THREADSAFE_SKIP", "in skip", "not in only"]
    assert "without tracing.export" in status()["tracing"].reason
    install()
    assert (states()["settings"], states()["stance"]) == (State.APPLIED, State.SKIPPED)


@pytest.mark.parametrize("where", ["only", "skip", "TORCH_THREADSAFE_SKIP"])
def test_unknown_name_lists_the_known_ones(where, monkeypatch):
    if where.isupper():
        monkeypatch.setenv(where, "fx_flags")
    with pytest.raises(ValueError, match=f"'fx_flags' in {where}; known: .*fx_flag, .*triton_autotuner"):
        install(**({} if where.isupper() else {where: ["fx_flags"]}))


@isolated()
def test_long_wait_logs_the_holder_and_its_stack():
    os.environ[PATIENCE_VARIABLE], gate, messages = "0.1", Gate(), []
    logged = threading.Event()
    logging.getLogger("torch_threadsafe").addFilter(
        lambda r: (messages.append(r.getMessage()), logged.set())[1]
    )
    holder = gate.hold(compile_held_in_backend(gate))
    waiter = Worker(torch.fx.Tracer)
    assert logged.wait(60)
    gate.open()
    waiter.result()
    assert len(messages) == 1
    assert f"held by thread {holder.name!r}" in messages[0] and "self._compiling()" in messages[0]


@isolated()
def test_forked_child_inherits_no_lock_and_no_swap():
    gate, call, maximum = Gate(), torch.nn.Module.__call__, builtins.max
    gate.hold(lambda: torch.export.export(Net(gate), (X,)))

    def in_child(batch):
        model = Net()
        result = torch.compile(model, backend="aot_eager", fullgraph=True)(X)
        return (
            torch.allclose(result, model(X)),
            vars(torch.nn.Module)["__call__"] is call,
            builtins.max is maximum,
        )

    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=in_child, timeout=60, multiprocessing_context="fork"
    )
    assert list(loader) == [(True, True, True)]


@isolated()
def test_exception_or_ctrl_c_inside_a_trace_leaves_nothing_behind():
    from torch.fx.experimental.proxy_tensor import make_fx

    call, maximum = vars(torch.nn.Module)["__call__"], builtins.max
    for error in (ValueError, KeyboardInterrupt):

        def fail(error=error):
            raise error

        for trace in (
            lambda: torch.fx.symbolic_trace(Net(fail)),
            lambda: make_fx(Net(fail))(X),
            lambda: torch.export.export(Net(fail), (X,)),
            lambda: torch.compile(lambda x: x + 1, backend=Backend(fail))(X),
        ):
            with pytest.raises((error, torch._dynamo.exc.BackendCompilerFailed)):
                trace()
            assert not compile_lock.held() and torch._C._is_multithreading_enabled()
            assert not torch.compiler.is_compiling() and not torch.fx._symbolic_trace.is_fx_symbolic_tracing()
            assert vars(torch.nn.Module)["__call__"] is call and builtins.max is maximum
    assert Worker(lambda: torch.compile(lambda x: x + 2, backend="eager")(X)).result()[0] == 3


@isolated()
def test_ten_thousand_short_lived_threads_leave_no_state():
    importlib.import_module("torch._inductor.cudagraph_trees")
    compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)

    def request():
        with torch.compiler.set_stance("default"), torch.fx.traceback.annotate({"a": 1}):
            return compiled(X)

    def objects_after(threads):
        for _ in range(threads):
            assert Worker(request).result()[0] == 2
        gc.collect()
        return sys.getallocatedblocks()

    before = objects_after(200)
    assert objects_after(10_000) - before < 1000
    assert torch_threadsafe.stats()["compiles"] == 1


@as_on_stock
def test_switches_held_round_backward_reach_autograds_threads():
    from torch._dynamo.utils import _get_error_on_graph_break
    from torch.utils._python_dispatch import is_in_torch_dispatch_mode
    from torch.utils.flop_counter import FlopCounterMode

    def read():
        stance, meta = torch._dynamo.eval_frame._stance.stance, torch.fx.traceback.get_current_meta()
        return stance, _get_error_on_graph_break(), dict(meta.get("custom", {})), is_in_torch_dispatch_mode()

    with (
        torch.compiler.set_stance("force_eager"),
        torch._dynamo.error_on_graph_break(True),
        torch.fx.traceback.annotate({"a": 1}),
        FlopCounterMode(display=False),
    ):
        assert on_autograd_thread(read) == ("force_eager", True, {"a": 1}, True)
    assert on_autograd_thread(read) == ("default", False, {}, False)


@isolated()
def test_looking_at_other_threads_does_not_deadlock_in_a_collection():
    done = threading.Event()
    others = [threading.Thread(target=done.wait, args=(TIMEOUT,), daemon=True) for _ in range(8)]
    for thread in others:
        thread.start()
    # This needs the interpreter's list of threads, as a thread that starts or ends during a finaliser does.
    gc.callbacks.append(lambda *_: sys._current_exceptions())
    gc.set_threshold(1)
    found = current_frames().keys() - {threading.get_ident()}
    gc.callbacks.pop()
    done.set()
    assert found == {thread.ident for thread in others}
    assert gc.isenabled()
    gc.disable()
    current_frames()
    assert not gc.isenabled()


def stack_read_while_its_calls_return(at_collection):
    """A thread is ten calls deep. During one of the reader's collections it returns, and calls other code."""
    deep, go_on, elsewhere, done = (threading.Event() for _ in range(4))

    def descend(depth):
        return descend(depth - 1) if depth else (deep.set(), go_on.wait(TIMEOUT))

    def overwrite(depth, *padding):
        a = b = c = d = e = f = int
        return overwrite(depth - 1, a, b, c, d, e, f) if depth else (elsewhere.set(), done.wait(TIMEOUT))

    def collecting(phase, _):
        if phase == "start" and next(collections) == at_collection:
            go_on.set()
            elsewhere.wait(TIMEOUT)

    worker, collections = Worker(lambda: (descend(9), overwrite(30))), itertools.count()
    assert deep.wait(TIMEOUT)
    worker.settle(or_stalls=True)
    top = current_frames()[worker.ident]
    gc.callbacks.append(collecting)
    gc.set_threshold(1)
    names = [frame.f_code.co_name for frame in outwards_from(top)]
    gc.set_threshold(700)
    gc.callbacks.pop()
    go_on.set()
    done.set()
    worker.result()
    return names


@isolated()
def test_another_threads_stack_is_read_whole_though_it_returns_in_a_collection():
    for at_collection in range(6):
        names = stack_read_while_its_calls_return(at_collection)
        assert names[:13] == ["wait", "wait", *["descend"] * 10, "<lambda>"]


STANDARD_LIBRARY = {
    "threading": "Thread.start Thread._bootstrap_inner Thread.join Condition.wait",
    "queue": "Queue.put Queue.get",
    "concurrent.futures.thread": "_WorkItem.__init__ _WorkItem.run",
    "concurrent.futures._base": "Future.set_result Future.set_exception Future._exception",
    "multiprocessing.pool": "ThreadPool.apply_async ThreadPool._map_async ThreadPool.imap "
    "ThreadPool.imap_unordered ApplyResult.wait IMapIterator.next IMapIterator.__next__",
    "multiprocessing.spawn": "get_preparation_data",
    "selectors": f"{selectors.DefaultSelector.__name__}.select",
    "importlib._bootstrap": "_ModuleLock.acquire _ModuleLock.release",
    warnings.catch_warnings.__module__: "catch_warnings.__enter__",
    "random": "Random.getstate Random.setstate Random.seed",
}


@isolated(installed=False)
def test_only_what_the_docs_list_is_changed_in_the_standard_library():
    def state():
        found = {("builtins", f"type.{name}"): value for name, value in vars(type).items()}
        for module in modules:
            found[module.__name__, "__class__"] = type(module)
            for name, value in vars(module).items():
                is_own_class = (
                    type(value) is not type(sys) and getattr(value, "__module__", None) == module.__name__
                )
                if callable(value) and not name.startswith("_threadsafe_"):
                    found[module.__name__, name] = value
                    found[module.__name__, name, "code"] = type(value) is FunctionType and value.__code__
                for member, inner in vars(value).items() if is_own_class and isinstance(value, type) else ():
                    if callable(inner) or isinstance(inner, property):
                        found[module.__name__, f"{value.__name__}.{member}"] = getattr(
                            inner, "__code__", inner
                        )
        return found

    import_patched_modules()
    modules = [
        m for name, m in list(sys.modules.items()) if name.partition(".")[0] in sys.stdlib_module_names
    ]
    before = state()
    install()
    changed = {key[:2] for key, value in state().items() if before.get(key) is not value}
    allowed = {(module, name) for module, names in STANDARD_LIBRARY.items() for name in names.split()}
    assert len(changed) > 15 and not changed - allowed, changed - allowed
    manual = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    assert [
        module
        for module in STANDARD_LIBRARY
        if f"`{module.removeprefix('_py_').partition('._')[0]}" not in manual
    ] == []


def test_two_functions_from_one_decorator_are_wrapped_apart():
    def scaled(factor):
        def times(value):
            return factor * value

        return times

    double, triple, edits = scaled(2), scaled(3), Edits()
    for function in (double, triple):
        wrap_in_place(edits, function, lambda original, /, value: original(value) + 1)
    assert (double(1), triple(1)) == (3, 4)


def test_no_module_imports_itself_by_way_of_others():
    root, imports = Path(torch_threadsafe.__file__).parent, {}
    for path in root.rglob("*.py"):
        imports[path] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for name in node.names:
                    places = (
                        base / f"{name.name}.py",
                        base / name.name / "__init__.py",
                        base.with_suffix(".py"),
                    )
                    imports[path].add(next((p for p in places if p.exists()), base / "__init__.py"))
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 80
