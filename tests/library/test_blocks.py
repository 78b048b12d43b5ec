"""Races between `with` blocks: stances, attention backends and the smaller switches."""

import pkgutil
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_threadsafe._check import races
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Backend, with_graph_break

from .support import as_on_stock, beside, cured_by, each_cured_by, isolated, overlap

X = torch.ones(3)


@cured_by("scoped_switches.graph_breaks", "graph_break")
def test_error_on_graph_break_block():
    compiled = torch.compile(with_graph_break, backend="eager")
    assert beside(lambda: torch._dynamo.error_on_graph_break(True), lambda: compiled(X)).tolist() == [4, 4, 4]


@cured_by("scoped_switches.annotations", "foreign")
def test_fx_annotation_block():
    def trace():
        with torch.fx.traceback.preserve_node_meta():
            return torch.fx.symbolic_trace(lambda x: x + 1)

    module = beside(lambda: torch.fx.traceback.annotate({"by": "another"}), trace)
    assert not any(node.meta.get("custom") for node in module.graph.nodes), "foreign annotations"


CHECKPOINT, LAZY, TRACEBACK = "utils.checkpoint", "fx._lazy_graph_module", "fx.traceback"
SWITCHES = {
    f"scoped_switches.{step}": names
    for step, *names in [
        ("checkpoint_debug", CHECKPOINT, "set_checkpoint_debug_enabled", "_checkpoint_debug_enabled"),
        ("checkpoint_early_stop", CHECKPOINT, "set_checkpoint_early_stop", "_enable_checkpoint_early_stop"),
        ("lazy_graphs", LAZY, "_use_lazy_graph_module", "_use_lazy_graph_module_flag"),
        ("no_lazy_graphs", LAZY, "_force_skip_lazy_graph_module", "_force_skip_lazy_graph_module_flag"),
        ("replay_node", TRACEBACK, "set_current_replay_node", "current_replay_node"),
        ("sequence_numbers", TRACEBACK, "_preserve_node_seq_nr", "_should_preserve_node_meta"),
        ("cudagraph_override", "_dynamo", "override_cudagraphs", "utils._cudagraph_override"),
    ]
}


@each_cured_by(SWITCHES, "another thread saw")
def test_switch_covers_its_own_work(step):
    module, manager, name = SWITCHES[step]
    manager = pkgutil.resolve_name(f"torch.{module}:{manager}")

    def context():
        return manager() if "no_lazy" in step else manager(True)

    def read():
        return pkgutil.resolve_name(f"torch.{module}:{name}")

    with context():
        assert all(read() for _ in range(100)) and Worker(read).result()
    assert not beside(context, read), "another thread saw it"
    overlap(context)
    assert not read()


@cured_by("scoped_switches.default_device", "recompiled")
def test_default_device_of_another_thread():
    backend = Backend()
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    compiled(X)
    Worker(lambda: torch.set_default_device("meta")).result()
    compiled(X)
    assert backend.compiles == 1, "it was recompiled"


@as_on_stock(needs="scoped_switches.default_device_guard")
def test_default_device_is_still_guarded():
    compiled = torch.compile(lambda x: torch.ones(x.shape), backend="eager")
    other = torch.compile(lambda x: x + 1, backend=(backend := Backend()))
    assert compiled(X).device.type == "cpu"
    for device in ("meta", "cpu", "meta"):
        torch.set_default_device(device)
        assert compiled(X).device.type == device
        other(X)
    assert backend.compiles == 2
    torch.set_default_device(None)
    assert compiled(X).device.type == "cpu"


@cured_by("stance.blocks", "wrong values")
def test_stance_block_beside_call():
    races.stance_block_beside_call()


@cured_by("stance.skipped_guards", "wrong values")
def test_call_in_progress_keeps_its_guards_when_another_thread_begins_an_unchecked_one():
    def scale(x, mode):
        x = x + 0
        torch._dynamo.graph_break()
        return x * 2 if mode[0] == "double" else x * 10

    def unchecked():
        with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
            return trusted(X)

    gates = Gate(), Gate()
    checked = torch.compile(scale, backend=Backend(running=gates[0]))
    trusted = torch.compile(lambda x: x + 1, backend=Backend(running=gates[1]))
    checked(X, ["double"]), trusted(X)
    result, _ = race(lambda: checked(X, ["tenfold"]), gates[0], unchecked, gates[1])
    assert torch.equal(result, X * 10), "it ran the wrong graph and returned wrong values"


def runs_compiled():
    backend = Backend()
    torch.compile(lambda x: x + 1, backend=backend)(X)
    torch.compiler.reset()
    return backend.runs == 1


@cured_by("stance.blocks", "eager")
def test_stance_blocks_and_decorators_cover_their_own_work():
    overlap(lambda: torch.compiler.set_stance("force_eager"))
    assert runs_compiled(), "stuck in eager"
    gate = Gate()
    decorated = torch.compiler.set_stance("force_eager")(lambda: (gate(), runs_compiled())[1])
    assert race(decorated, gate, runs_compiled) == (False, True)


@as_on_stock
def test_plain_stance_call_reaches_the_process_whatever_becomes_of_its_result():
    kept = torch.compiler.set_stance("force_eager")
    assert not Worker(runs_compiled).result()
    Worker(lambda: torch.compiler.set_stance("default")).result()
    del kept
    assert runs_compiled()
    str(torch.compiler.set_stance("force_eager"))
    assert not Worker(runs_compiled).result()


@cured_by("stance.blocks", "stuck")
def test_stances_that_two_threads_keep_and_then_enter():
    def keep_then_enter(gate):
        kept = torch.compiler.set_stance("force_eager")
        gate()
        with kept:
            return runs_compiled()

    gates = Gate(), Gate()
    inside = race(lambda: keep_then_enter(gates[0]), gates[0], lambda: keep_then_enter(gates[1]), gates[1])
    assert inside == (False, False)
    assert runs_compiled(), "stuck in eager"


@isolated()
def test_guards_are_not_skipped_for_others_by_a_stance_that_is_about_to_be_entered():
    def block():
        stance = torch.compiler.set_stance(skip_guard_eval_unsafe=True)
        gate()
        with stance:
            pass

    scale = torch.compile(lambda x, mode: x * 2 if mode == "double" else x * 10, backend="eager")
    scale(X, "double")
    gate = Gate()
    assert race(block, gate, lambda: scale(X, "tenfold"))[1][0] == 10


@cured_by("stance.blocks", "another thread saw")
def test_stance_of_a_decorated_function_is_never_the_processs():
    def call():
        sys.settrace(
            lambda frame, *_: gate() if frame.f_code.co_name == "__enter__" and is_stance(frame) else None
        )
        decorated()

    def is_stance(frame):
        return isinstance(frame.f_locals.get("self"), torch._dynamo.set_stance)

    gate, decorated = Gate(), torch.compiler.set_stance("force_eager")(lambda: sys.settrace(None))
    assert race(call, gate, runs_compiled)[1], "another thread saw it"


@isolated()
def test_thread_that_is_refused_the_unsafe_stance_is_not_recompiled_in_silence():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    Worker(lambda: compiled(X)).result()
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        assert torch.equal(compiled(X), X + 1)
        with pytest.raises(RuntimeError, match="Recompilation triggered"):
            compiled(X.double())


@cured_by("sdpa_kernel.backends", "stayed disabled")
def test_overlapping_sdpa_blocks():
    overlap(lambda: sdpa_kernel(SDPBackend.MATH))
    assert torch.backends.cuda.flash_sdp_enabled(), "flash attention stayed disabled"
    overlap(lambda: sdpa_kernel(SDPBackend.MATH), lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION))
    assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()


@as_on_stock
def test_nested_sdpa_blocks():
    def enabled():
        return torch.backends.cuda.math_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()

    order = torch._C._get_sdp_priority_order()
    with sdpa_kernel(SDPBackend.MATH):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            assert enabled() == (False, True)
        assert enabled() == (True, False)
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert torch._C._get_sdp_priority_order()[0] == int(SDPBackend.MATH)
    assert (enabled(), torch._C._get_sdp_priority_order()) == ((True, True), order)


@as_on_stock
def test_priority_is_restored_inside_a_plain_sdpa_block():
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]):
        with sdpa_kernel([SDPBackend.MATH], set_priority=True):
            pass
        order = torch._C._get_sdp_priority_order()
    assert order.index(int(SDPBackend.FLASH_ATTENTION)) < order.index(int(SDPBackend.MATH))


@cured_by("sdpa_kernel.backends", "order")
def test_priority_is_restored_after_an_overlap():
    def usable_order():
        return torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)

    before, both = usable_order(), [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    overlap(lambda: sdpa_kernel(both, set_priority=True), lambda: sdpa_kernel(both))
    assert usable_order() == before, "the order stayed changed"


@cured_by("sdpa_kernel.priority_flag", "different Context")
def test_sdpa_block_ends_on_another_thread():
    def stream():
        with sdpa_kernel(SDPBackend.MATH):
            yield

    response = stream()
    Worker(lambda: next(response)).result()
    Worker(lambda: list(response)).result()
    assert torch.backends.cuda.flash_sdp_enabled()
