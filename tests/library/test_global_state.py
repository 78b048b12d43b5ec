"""Races on process-wide settings and the flags of tracing modes."""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import torch_threadsafe
from torch_threadsafe._check.harness import Gate, race
from torch_threadsafe._check.races import Backend, Net, compile_held_in_backend

from .support import as_on_stock, beside, cured_by, each_cured_by, isolated, older_thread, overlap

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


@cured_by("limits.compiled_autograd", "was compiled|within another")
def test_compiled_autograd_beside_other_threads():
    def gradient(pause=int):
        x = torch.ones(3, requires_grad=True)
        x.register_hook(lambda gradient: (pause(), gradient)[1])
        x.sin().sum().backward()
        return x.grad

    def compiled(before=int, during=int):
        def compiler(graph):
            graphs.append(graph)
            return graph

        with torch._dynamo.compiled_autograd._enable(compiler):
            before()
            return gradient(during)

    gate, graphs = Gate(), []
    held = gate.hold(lambda: compiled(before=gate))
    assert torch.equal(gradient(), X.cos()) and not graphs, "the plain pass was compiled"
    assert not torch._dynamo.compiled_autograd.compiled_autograd_enabled
    gate.open()
    assert torch.equal(held.result(), X.cos()) and len(graphs) == 1
    for first in (gradient, lambda gate: compiled(during=gate)):
        for second in (gradient, compiled):
            gate = Gate()
            results = race(functools.partial(first, gate), gate, second, may_wait=True)
            assert all(torch.equal(result, X.cos()) for result in results)


@as_on_stock
def test_compiled_autograd_round_a_compiled_model():
    model, backend = Net(), Backend()
    expected = torch.autograd.grad(model(X).sum(), model.first.weight)[0]
    loss = torch.compile(model, backend="aot_eager")(X).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True)):
        loss.backward()
    model(X).sum().backward()
    assert backend.runs == 1 and torch.allclose(model.first.weight.grad, 2 * expected)


def attribute(owner, name):
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


BY_HAND = {
    "settings.use_deterministic_algorithms": [
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True)
    ],
    "settings.set_float32_matmul_precision": [
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium")
    ],
    "settings.matmul_flags": [
        (*attribute(torch.backends.cuda.matmul, "allow_tf32"), True),
        (*attribute(torch.backends.mkldnn.conv, "fp32_precision"), "bf16"),
    ],
    "settings.backend_flags": [
        (*attribute(torch.backends.mkldnn, "enabled"), False),
        (*attribute(torch.backends.cudnn, "benchmark"), True),
        (*attribute(torch.backends, "fp32_precision"), "tf32"),
    ],
}


@each_cured_by(BY_HAND, "it stuck")
def test_a_flag_that_is_restored_by_hand_does_not_stick(step):
    @contextlib.contextmanager
    def by_hand(read, write, value):
        previous = read()
        write(value)
        yield
        write(previous)

    for read, write, value in BY_HAND[step]:
        before = read()
        overlap(functools.partial(by_hand, read, write, value))
        assert read() == before, "it stuck"


@as_on_stock
def test_a_flag_that_was_not_read_is_simply_assigned():
    cudnn, elsewhere = torch.backends.cudnn, older_thread()
    cudnn.benchmark = True
    elsewhere(lambda: setattr(cudnn, "benchmark", True))
    cudnn.benchmark = False
    assert not cudnn.benchmark


@as_on_stock
def test_compiled_code_reads_the_flags():
    def flags(x):
        backends, deterministic = torch.backends, torch.are_deterministic_algorithms_enabled()
        return x + backends.cudnn.benchmark + backends.cuda.matmul.allow_tf32 + deterministic

    compiled = torch.compile(flags, backend="eager", fullgraph=True)
    assert torch.equal(compiled(X), X)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    torch.use_deterministic_algorithms(True)
    assert torch.equal(compiled(X), X + 3)
