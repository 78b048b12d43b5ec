"""Races on process-wide settings and the flags of tracing modes."""

import contextlib
import warnings

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import torch_threadsafe
from torch_threadsafe import ThreadSafetyWarning
from torch_threadsafe._check.harness import Gate, race
from torch_threadsafe._check.races import Net, compile_held_in_backend

from .support import as_on_stock, beside, cured_by, each_cured_by, isolated, overlap

X = torch.ones(3)


SETTINGS = {
    "settings.set_default_tensor_type": lambda: torch.set_default_tensor_type(torch.DoubleTensor),
    "settings.use_deterministic_algorithms": lambda: torch.use_deterministic_algorithms(True),
    "settings.set_float32_matmul_precision": lambda: torch.set_float32_matmul_precision("high"),
    "settings.matmul_flags": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
}
REVERTED = "reverted|Guard failed|state changed"


def change_beside_compile(change):
    def settings():
        precision = torch.backends.cuda.matmul.fp32_precision
        return torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), precision

    gate, before = Gate(), settings()
    race(compile_held_in_backend(gate), gate, change, may_wait=True)
    assert settings() != before, "the setting was reverted"


@each_cured_by(SETTINGS, REVERTED)
def test_setting_beside_compile(step):
    change_beside_compile(SETTINGS[step])


@cured_by("settings.set_default_dtype hand_swaps.default_dtype", REVERTED)
def test_default_dtype_beside_compile():
    change_beside_compile(lambda: torch.set_default_dtype(torch.float64))


@cured_by("settings.set_default_dtype", REVERTED, installed=False)
def test_default_dtype_beside_compile_without_hand_swaps():
    torch_threadsafe.install(skip="hand_swaps.default_dtype")
    change_beside_compile(lambda: torch.set_default_dtype(torch.float64))


@cured_by("settings.set_deterministic_debug_mode settings.use_deterministic_algorithms", REVERTED)
def test_debug_mode_beside_compile():
    """In torch 2.16 the first function calls the second, so either step is enough there."""
    change_beside_compile(lambda: torch.set_deterministic_debug_mode(2))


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


@cured_by("mode_flags.dispatch_modes", "stayed set")
def test_overlapping_dispatch_modes():
    overlap(lambda: FlopCounterMode(display=False))
    assert not is_in_torch_dispatch_mode(), "the flag stayed set"


@cured_by("mode_flags.compiling mode_flags.pre_dispatch_modes", "an eager thread saw")
def test_flags_beside_export():
    def flags():
        modes = torch._ops._len_torch_dispatch_stack_pre_dispatch()
        return torch.compiler.is_compiling(), torch.compiler.is_exporting(), bool(modes)

    gate, own = Gate(), []
    model = Net(lambda: (gate(), own.append(flags())))
    _, seen = race(lambda: torch.export.export(model, (X,)), gate, flags)
    assert not any(seen), f"an eager thread saw {seen}"
    assert own == [(True, True, True)]


FLAGS = {
    "mode_flags.non_strict_tracing": (
        lambda: torch.compiler._non_strict_tracing_context(),
        lambda: torch.compiler._is_non_strict_tracing(),
    ),
    "mode_flags.fake_kernel_context": (
        lambda: torch._library.fake_impl.set_ctx_getter(lambda: "another kernel's"),
        torch.library.get_ctx,
    ),
    "mode_flags.in_compiled_module": (
        lambda: torch._dynamo.eval_frame._set_in_optimized_module(),
        lambda: torch._dynamo.eval_frame._is_in_optimized_module(),
    ),
}


@each_cured_by(FLAGS, "another thread saw")
def test_flag_of_a_call_in_progress(step):
    context, read = FLAGS[step]
    with context():
        assert read()
    assert not beside(context, read), "another thread saw it"


@cured_by("mode_flags.graph_objects", "another call's")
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


@cured_by("limits.compiled_autograd", "DID NOT WARN")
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
        race(lambda: backward(gate), gate, lambda: X + 1)
    gate = Gate()
    with pytest.warns(ThreadSafetyWarning, match="compiled autograd"):
        race(lambda: backward(gate), gate, torch.ones(1, requires_grad=True).sum().backward)
