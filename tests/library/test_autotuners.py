"""Triton's and Inductor's autotuners, on stand-in kernels that need no GPU."""

import torch

import torch_threadsafe
from torch_threadsafe._check import races
from torch_threadsafe._check.harness import Gate, race
from torch_threadsafe._check.races import HostKernel

from .support import cured_by, isolated, needs_triton


@needs_triton
@cured_by("triton_autotuner", "not a mapping")
def test_cached_launch_does_not_wait_for_or_disturb_tuning():
    races.triton_tuning_beside_launch()


@needs_triton
@cured_by("triton_autotuner", "not a mapping|KeyError|own")
def test_restore_value_and_reset_to_zero_act_on_the_callers_tensors():
    gates = Gate(), Gate()

    def bump(kept, zeroed, n, BLOCK):
        kept += 1
        zeroed += 1
        gates[n]()

    kernel = HostKernel(bump).tuned(restore_value=["kept"], reset_to_zero=["zeroed"])
    a, b = torch.tensor([0.0, 5.0]), torch.tensor([100.0, 5.0])
    race(lambda: kernel.run(*a, 0), gates[0], lambda: kernel.run(*b, 1), gates[1], may_wait=True)
    assert (a.tolist(), b.tolist()) == ([1, 1], [101, 1]), "not their own data"


def launches_of_two_first_calls(make_tuner):
    gate, launches = Gate(), []
    kernel = make_tuner(HostKernel(lambda n, BLOCK: (gate(), launches.append(BLOCK))))
    race(lambda: kernel.run(1), gate, lambda: kernel.run(1), may_wait=True)
    return len(launches)


@needs_triton
@isolated(installed=False)
def test_one_tuning_per_key_for_earlier_tuners_and_for_subclasses():
    from triton.runtime.autotuner import Autotuner

    def subclassed(kernel):
        class Careful(Autotuner):
            def run(self, *args, **kwargs):
                self.nargs = "mine"
                if (1,) not in self.cache:  # as flash-linear-attention looks before it calls up
                    assert self.nargs == "mine"
                return super().run(*args, **kwargs)

        tuner = kernel.tuned()
        tuner.__class__ = Careful
        return tuner

    def installing_after(make_tuner):
        return lambda kernel: (torch_threadsafe.uninstall(), make_tuner(kernel), torch_threadsafe.install())[
            1
        ]

    for make_tuner in (installing_after(HostKernel.tuned), installing_after(subclassed), subclassed):
        assert launches_of_two_first_calls(make_tuner) == 2 + 2  # two configurations timed, two real launches


@needs_triton
@cured_by("triton_autotuner", "not a mapping")
def test_warmup_beside_tuning():
    gate = Gate()
    kernel = HostKernel(lambda n, BLOCK: gate()).tuned()
    assert race(lambda: kernel.run(1), gate, lambda: kernel.warmup(2))[1] == [None, None]


@cured_by("inductor_autotuner", "tuned 2 times")
def test_first_launch_of_an_inductor_kernel():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    gate, tunings = Gate(), []

    class Tuned(Exception):
        pass

    class Kernel(CachingAutotuner):
        def __init__(self):
            self.launchers = ["slow", "fast"]

        def benchmark_all_configs(self):
            tunings.append(1)
            gate()
            self.launchers = ["fast"]
            raise Tuned  # what follows needs real launchers

    def launch():
        try:
            kernel.autotune_to_one_config()
        except Tuned:
            assert kernel.launchers == ["fast"]

    kernel = Kernel()
    race(launch, gate, launch, may_wait=True)
    assert len(tunings) == 1, f"tuned {len(tunings)} times"
