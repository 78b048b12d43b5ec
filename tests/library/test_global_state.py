"""Races on random generators, settings, options, flags and switches."""

import contextlib
import random
import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_threadsafe import ThreadSafetyWarning
from torch_threadsafe._check import races
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Backend, Net, compile_held_in_backend, with_graph_break

from .support import as_on_stock, cured_by, isolated

X = torch.ones(3)


def inside(context, gate):
    def block():
        with context():
            gate()

    return block


def overlap(context, other_context=None):
    """Two threads enter a block, and leave it in the order in which they entered."""
    gates = Gate(), Gate()
    race(inside(context, gates[0]), gates[0], inside(other_context or context, gates[1]), gates[1])


def beside(context, function):
    """The result of `function` while another thread is in a block."""
    gate = Gate()
    return race(inside(context, gate), gate, function)[1]


@cured_by("random_streams", "drawn twice")
def test_random_numbers_beside_compile():
    races.random_numbers_beside_compile()


@cured_by("random_streams", "drawn twice")
def test_random_numbers_beside_a_backend_that_preserves_the_state():
    during = beside(torch._dynamo.utils.preserve_rng_state, lambda: torch.rand(()))
    assert during != torch.rand(()), "a number was drawn twice"


@as_on_stock
def test_compilers_own_draws_stay_hidden_beside_an_idle_thread():
    def draws():
        return torch.rand(()).item(), random.random()

    gate = Gate()
    gate.hold(gate)
    random.seed(torch.manual_seed(0).initial_seed())
    state, want = random.getstate(), draws()
    torch.manual_seed(0)
    torch.compile(lambda x: x + 1, backend=Backend())(X)
    random.setstate(state)  # must not be mistaken for Dynamo's own restore
    torch.compile(lambda x: x + 2, backend=Backend(draws))(X)
    assert draws() == want


@cured_by("settings", "reverted|Guard failed|state changed")
def test_setting_beside_compile():
    races.setting_beside_compile()


@isolated()
def test_setting_what_already_holds_does_not_wait():
    gate = Gate()
    race(compile_held_in_backend(gate), gate, lambda: torch.use_deterministic_algorithms(False))


@as_on_stock
def test_compilers_own_change_of_a_setting_is_undone():
    @torch.compiler.assume_constant_result
    def meddle():
        torch.use_deterministic_algorithms(True)
        return 1

    with contextlib.suppress(Exception):  # Dynamo may object to the change
        torch.compile(lambda x: x + meddle(), backend="eager")(X)
    assert not torch.are_deterministic_algorithms_enabled()


@cured_by("config", "a thread saw")
def test_config_in_threads():
    races.config_in_threads()


@cured_by("config", "stuck|missed")
def test_overlapping_patches_end_and_later_assignments_arrive():
    import torch._inductor.config as inductor

    for config, name in ((torch._dynamo.config, "recompile_limit"), (inductor, "max_fusion_size")):
        default, shared = getattr(config, name), config.patch({name: 1})
        overlap(lambda: config.patch({name: 1}), lambda: config.patch({name: 2}))  # noqa: B023
        assert getattr(config, name) == default, "a patch stuck"
        with shared:
            setattr(config, name, 5)  # ends with the block
        config.save_config_portable()
        Worker(lambda: setattr(config, name, 77)).result()  # noqa: B023
        assert getattr(config, name) == config.save_config_portable()[name] == 77, "an assignment was missed"


@isolated()
def test_one_decorator_entered_by_two_threads():
    shared = torch._dynamo.config.patch(recompile_limit=1)
    overlap(lambda: shared)
    assert torch._dynamo.config.recompile_limit == 8


@isolated()
def test_additions_to_a_mutable_option_reach_workers():
    torch._dynamo.config.reorderable_logging_functions.add(print)
    assert print in Worker(lambda: torch._dynamo.config.reorderable_logging_functions).result()


@isolated()
def test_options_that_torch_saves_and_restores_by_hand():
    from torch._higher_order_ops.utils import setup_compilation_env

    def options():
        return torch._dynamo.config.recompile_limit, torch._dynamo.config.capture_scalar_outputs

    before = options()
    assert beside(setup_compilation_env, options) == before
    overlap(setup_compilation_env)
    assert options() == before


@isolated()
def test_dynamic_false_stays_in_its_call():
    gate = Gate()
    static = torch.compile(lambda x: x + 1, backend=Backend(running=gate), dynamic=False)
    assert race(lambda: static(X), gate, lambda: torch._dynamo.config.automatic_dynamic_shapes)[1] is True


@cured_by("mode_flags", "stayed set")
def test_overlapping_dispatch_modes():
    overlap(lambda: FlopCounterMode(display=False))
    assert not is_in_torch_dispatch_mode(), "the flag stayed set"


@cured_by("mode_flags", "an eager thread saw")
def test_flags_beside_export():
    def flags():
        modes = torch._ops._len_torch_dispatch_stack_pre_dispatch()
        return torch.compiler.is_compiling(), torch.compiler.is_exporting(), bool(modes)

    gate, own = Gate(), []
    model = Net(lambda: (gate(), own.append(flags())))
    _, seen = race(lambda: torch.export.export(model, (X,)), gate, flags)
    assert not any(seen), f"an eager thread saw {seen}"
    assert own == [(True, True, True)]


@cured_by("mode_flags", "another call's")
def test_objects_that_a_warm_call_hands_to_its_graph():
    from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index, store_user_object_weakrefs

    gate, mine, theirs = Gate(), Net(), Net()

    def call():
        store_user_object_weakrefs(mine)
        gate()
        return get_external_object_by_index(0)

    assert race(call, gate, lambda: store_user_object_weakrefs(theirs))[0] is mine, (
        "got another call's object"
    )


@cured_by("scoped_switches", "graph_break")
def test_error_on_graph_break_block():
    compiled = torch.compile(with_graph_break, backend="eager")
    assert beside(lambda: torch._dynamo.error_on_graph_break(True), lambda: compiled(X)).tolist() == [4, 4, 4]


@cured_by("scoped_switches", "foreign")
def test_fx_annotation_block():
    def trace():
        with torch.fx.traceback.preserve_node_meta():
            return torch.fx.symbolic_trace(lambda x: x + 1)

    module = beside(lambda: torch.fx.traceback.annotate({"by": "another"}), trace)
    assert not any(node.meta.get("custom") for node in module.graph.nodes), "foreign annotations"


@cured_by("scoped_switches", "recompiled")
def test_default_device_of_another_thread():
    backend = Backend()
    compiled = torch.compile(lambda x: x + 1, backend=backend)
    compiled(X)
    Worker(lambda: torch.set_default_device("meta")).result()
    compiled(X)
    assert backend.compiles == 1, "it was recompiled"


@as_on_stock
def test_default_device_is_still_guarded():
    compiled = torch.compile(lambda x: torch.ones(x.shape), backend="eager")
    assert compiled(X).device.type == "cpu"
    for device in ("meta", "cpu", "meta"):
        torch.set_default_device(device)
        assert compiled(X).device.type == device
    torch.set_default_device(None)
    assert compiled(X).device.type == "cpu"


@cured_by("stance", "wrong values")
def test_stance_block_beside_call():
    races.stance_block_beside_call()


def runs_compiled():
    backend = Backend()
    torch.compile(lambda x: x + 1, backend=backend)(X)
    torch.compiler.reset()
    return backend.runs == 1


@cured_by("stance", "eager")
def test_stance_blocks_and_decorators_are_per_thread_and_plain_calls_are_not():
    overlap(lambda: torch.compiler.set_stance("force_eager"))
    assert runs_compiled(), "stuck in eager"
    gate = Gate()
    decorated = torch.compiler.set_stance("force_eager")(lambda: (gate(), runs_compiled())[1])
    assert race(decorated, gate, runs_compiled) == (False, True)
    kept = torch.compiler.set_stance("force_eager")
    assert not Worker(runs_compiled).result()
    with kept:
        assert Worker(runs_compiled).result() and not runs_compiled()
    assert runs_compiled()
    str(torch.compiler.set_stance("force_eager"))
    assert not Worker(runs_compiled).result()
    Worker(lambda: torch.compiler.set_stance("default")).result()
    assert runs_compiled()


@isolated()
def test_thread_that_is_refused_the_unsafe_stance_is_not_recompiled_in_silence():
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    Worker(lambda: compiled(X)).result()
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        assert torch.equal(compiled(X), X + 1)
        with pytest.raises(RuntimeError, match="Recompilation triggered"):
            compiled(X.double())


@cured_by("sdpa_kernel", "stayed disabled")
def test_overlapping_sdpa_blocks():
    overlap(lambda: sdpa_kernel(SDPBackend.MATH))
    assert torch.backends.cuda.flash_sdp_enabled(), "flash attention stayed disabled"
    with pytest.warns(ThreadSafetyWarning, match="different backends"):
        overlap(lambda: sdpa_kernel(SDPBackend.MATH), lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION))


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


@cured_by("limits", "DID NOT WARN")
def test_export_beside_other_threads_warns():
    gate = Gate()
    with pytest.warns(ThreadSafetyWarning, match="cuDNN"):
        race(lambda: torch.export.export(Net(gate), (X,)), gate, lambda: X + 1)


@cured_by("limits", "DID NOT WARN")
def test_checkpoint_beside_another_threads_draws_warns():
    def backward_beside(function, other):
        gate = Gate()
        y = checkpoint(
            lambda x: (gate(), function(x))[1], torch.ones(9, requires_grad=True), use_reentrant=False
        )
        race(y.sum().backward, gate, other)

    with warnings.catch_warnings():
        warnings.simplefilter("error", ThreadSafetyWarning)
        backward_beside(torch.sin, lambda: X + 1)  # nobody draws
    with pytest.warns(ThreadSafetyWarning, match="checkpointing"):
        backward_beside(torch.nn.functional.dropout, lambda: torch.rand(1))


@cured_by("limits", "DID NOT WARN")
def test_compiled_autograd_beside_other_threads_warns():
    def backward(pause):
        x = torch.ones(3, requires_grad=True)
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            pause()
            x.sin().sum().backward()
        assert torch.equal(x.grad, X.cos())

    with warnings.catch_warnings():
        warnings.simplefilter("error", ThreadSafetyWarning)
        backward(lambda: None)
    gate = Gate()
    with pytest.warns(ThreadSafetyWarning, match="compiled autograd"):
        race(lambda: backward(gate), gate, lambda: X + 1)
