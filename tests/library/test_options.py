"""Compiler options: assignments, config.patch() and dynamic=."""

import contextlib
import pkgutil

import torch

import torch_threadsafe
from torch_threadsafe._check import races
from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Backend

from .support import INHERITS_CONTEXT, beside, cured_by, each_cured_by, isolated, overlap

X = torch.ones(3)


@cured_by("config.options", "a thread saw", where=not INHERITS_CONTEXT)
def test_config_in_threads():
    races.config_in_threads()


@cured_by("config.options", "stuck|missed")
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


BY_HAND = {
    "config.higher_order_ops": "torch._higher_order_ops.utils:setup_compilation_env",
    "config.cache_limit": "torch._dynamo.utils:disable_cache_limit",
}


@each_cured_by(BY_HAND, "leaked")
def test_options_that_torch_saves_and_restores_by_hand(step):
    def options():
        return torch._dynamo.config.recompile_limit, torch._dynamo.config.capture_scalar_outputs

    context, before = pkgutil.resolve_name(BY_HAND[step]), options()
    with context():
        assert options() != before
    assert beside(context, options) == before, "they leaked"
    overlap(context)
    assert options() == before


SUMMARIES = {
    "config.hash": lambda: torch._dynamo.config.get_hash(),
    "config.snapshot": lambda: torch._dynamo.config.save_config(),
}


@each_cured_by(SUMMARIES, "stale", where=not INHERITS_CONTEXT)
def test_summary_of_the_options_is_never_another_threads(step):
    summary = SUMMARIES[step]
    before = summary()

    @contextlib.contextmanager
    def patched():
        with torch._dynamo.config.patch(specialize_int=True):
            assert summary() != before, "it was stale"
            yield

    assert beside(patched, summary) == before, "it was stale"
    Worker(lambda: setattr(torch._dynamo.config, "specialize_int", True)).result()
    assert summary() != before, "it was stale"


@isolated(installed=False)
def test_options_from_before_an_install_on_another_thread_and_after_uninstall():
    config = torch._dynamo.config
    config.recompile_limit = 20
    config.reorderable_logging_functions.add(print)
    Worker(torch_threadsafe.install).result()
    assert config.recompile_limit == 20 and print in config.reorderable_logging_functions
    config.recompile_limit = 30
    limit = config.patch(recompile_limit=40)(lambda: config.recompile_limit)
    static = torch.compile(lambda x: x + 1, backend=(backend := Backend()), dynamic=False)
    torch_threadsafe.uninstall()
    assert (limit(), config.recompile_limit) == (40, 30)
    assert [static(torch.ones(size)).numel() for size in (2, 3, 4)] == [2, 3, 4] and backend.compiles == 3


@isolated(installed=False)
def test_dynamic_false_from_before_install_stays_in_its_call():
    gate = Gate()
    static = torch.compile(lambda x: x + 1, backend=Backend(running=gate), dynamic=False)
    torch_threadsafe.install()
    assert race(lambda: static(X), gate, lambda: torch._dynamo.config.automatic_dynamic_shapes)[1] is True
    static(X)
    torch._dynamo.config.automatic_dynamic_shapes = False
    assert Worker(lambda: torch._dynamo.config.automatic_dynamic_shapes).result() is False


@isolated()
def test_dynamic_false_stays_in_its_call():
    gate = Gate()
    static = torch.compile(lambda x: x + 1, backend=Backend(running=gate), dynamic=False)
    assert race(lambda: static(X), gate, lambda: torch._dynamo.config.automatic_dynamic_shapes)[1] is True
