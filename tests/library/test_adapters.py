"""The adapters for accelerate, diffusers, PEFT and Fabric, against the real packages.

They import their package in each test's process, which takes seconds, so each test tries much.
"""

import contextlib
import copy
import importlib
import sys
import tempfile

import torch
from torch import nn

from torch_threadsafe._check.harness import Gate, Worker, race
from torch_threadsafe._check.races import Backend

from .support import beside, cured_by, needs, older_thread, overlap, together, watching_the_real_default

HALF, SINGLE = torch.bfloat16, torch.float32


def weight():
    return nn.Linear(2, 2).weight


def empties_only_its_own_weights(block):
    def build(index):
        for _ in range(100):
            with block() if index else contextlib.nullcontext():
                assert weight().is_meta == bool(index)

    original = vars(nn.Module)["register_parameter"]
    assert not beside(block, weight).is_meta, "another thread got meta weights"
    with block():
        assert weight().is_meta and Worker(weight).result().is_meta
        with block():
            pass
        assert weight().is_meta
    overlap(block)
    sys.setswitchinterval(1e-5)
    together(build, 3)
    assert nn.Module.register_parameter is vars(nn.Module)["register_parameter"] is original


@needs("accelerate")
@cured_by("hand_swaps.accelerate", "meta weights")
def test_accelerates_empty_weights():
    from accelerate import init_empty_weights

    empties_only_its_own_weights(init_empty_weights)


@needs("peft")
@cured_by("hand_swaps.peft", "meta weights")
def test_pefts_empty_weights():
    from peft import LoraConfig, PeftModel, get_peft_model
    from peft.utils.integrations import init_empty_weights, skip_init_on_device

    empties_only_its_own_weights(init_empty_weights)

    def with_buffers():
        return init_empty_weights(include_buffers=True)

    compiled = torch.compile(lambda: torch.zeros(1), backend=(backend := Backend()))
    assert not compiled().is_meta and not beside(with_buffers, compiled).is_meta and backend.compiles == 1
    with with_buffers():
        assert torch.zeros(1).is_meta and nn.BatchNorm1d(2).running_var.is_meta

    def build_in_block():
        with init_empty_weights():
            return weight(), skip_init_on_device(weight)()

    gate = Gate()
    _, weights = race(skip_init_on_device(gate), gate, build_in_block)
    assert [each.is_meta for each in weights] == [True, False]

    base, folder, gate = nn.Sequential(nn.Linear(4, 4)), tempfile.TemporaryDirectory(), Gate()
    get_peft_model(copy.deepcopy(base), LoraConfig(target_modules=["0"])).save_pretrained(folder.name)
    nn.modules.module.register_module_parameter_registration_hook(lambda *_: gate())
    loaded, other = race(
        lambda: PeftModel.from_pretrained(base, folder.name, low_cpu_mem_usage=True), gate, weight
    )
    assert not any(each.is_meta for each in (*loaded.parameters(), other))


@needs("diffusers", "accelerate")
@cured_by("hand_swaps.diffusers_dtype hand_swaps.diffusers_init", "another thread")
def test_diffusers_load():
    from diffusers import AutoencoderKL

    def load():
        return AutoencoderKL.from_pretrained(folder.name, torch_dtype=HALF).state_dict()

    def initialised():
        return nn.init.constant_(torch.zeros(1), 1) is not None, weight().dtype, weight().is_meta

    folder, waiting = tempfile.TemporaryDirectory(), []
    AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).save_pretrained(folder.name)
    alone = load()
    nn.modules.module.register_module_parameter_registration_hook(
        lambda *_: waiting.pop(0)() if waiting else None
    )
    with watching_the_real_default() as shown:
        waiting.append(gate := Gate())
        loaded, seen = race(load, gate, initialised)
        assert seen == (True, SINGLE, False), f"another thread saw {seen}"
        waiting += (gates := [Gate(), Gate()])
        for copy_ in (loaded, *race(load, gates[0], load, gates[1])):
            torch.testing.assert_close(copy_, alone, atol=0, rtol=0)
    assert initialised() == (True, SINGLE, False) and not shown


def fabrics_precision(package):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.linspace(0, 1, 2) + torch.arange(2) / 3

    def step(prepare):
        torch.manual_seed(0)
        with fabric.init_module():
            model = Model(2, 2)
        model = fabric.setup(prepare(model))
        fabric.backward((output := model(torch.ones(2))).sum())
        return output, model.weight.grad

    fabric = importlib.import_module(package).Fabric(accelerator="cpu", devices=1, precision="bf16-true")
    ways = (lambda model: model), (lambda model: torch.compile(model, backend="eager"))
    alone = list(map(step, ways))
    older_thread()
    assert beside(fabric.init_module, weight).dtype is SINGLE, "another thread got its dtype"
    torch.testing.assert_close(list(map(step, ways)), alone, atol=0, rtol=0)
    overlap(fabric.init_module)
    assert alone[0][1].dtype is HALF and weight().dtype is SINGLE


@needs("lightning_fabric")
@cured_by("hand_swaps.fabric", "another thread")
def test_fabrics_precision():
    fabrics_precision("lightning_fabric")


@needs("lightning")
@cured_by("hand_swaps.lightning", "another thread")
def test_fabrics_precision_as_part_of_lightning():
    fabrics_precision("lightning.fabric")
