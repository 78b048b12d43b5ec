"""Profilers and FlopCounterMode beside other threads."""

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Net

from .support import as_on_stock, cured_by, isolated

X = torch.ones(1, 3)


def profiled(operator, pause=int, **options):
    with profile(activities=[ProfilerActivity.CPU], **options) as profiler:
        operator(X), pause(), operator(X)
    return [event.name for event in profiler.events() if event.name in ("aten::sin", "aten::cos")]


@cured_by("measuring.profilers", "Error|died")
def test_two_profilers():
    first, second = Gate(), Gate()
    both = lambda: profiled(torch.sin, first), first, lambda: profiled(torch.cos, second), second
    assert race(*both, may_wait=True) == (["aten::sin"] * 2, ["aten::cos"] * 2)


@isolated()
def test_a_profiler_that_skips_steps_holds_nobody_up():
    def idle():
        with profile(activities=[ProfilerActivity.CPU], schedule=schedule(wait=2, warmup=1, active=1)) as own:
            for step in range(6):
                own.step()
                gate() if step == 3 else None

    gate = Gate()
    assert race(idle, gate, lambda: profiled(torch.cos))[1] == ["aten::cos"] * 2


@cured_by("measuring.module_trackers", "another thread's module")
def test_flop_counter_beside_another_model():
    def count(pause):
        with FlopCounterMode(display=False) as counter:
            Net(pause)(X)
        return counter.get_flop_counts()

    first, second = Gate(), Gate()
    other = nn.Sequential(Net(second))
    assert race(lambda: count(first), first, lambda: other(X), second)[0] == count(int), (
        "it counted another thread's module"
    )


@as_on_stock
def test_a_tracker_sees_the_work_that_it_hands_over():
    seen = []
    with ModuleTracker() as tracker:
        Worker(lambda: Net(lambda: seen.append(set(tracker.parents)))(X)).result()
    assert seen == [{"Global", "Net"}]
