"""`plan`, beside what was measured on a GPU, and the layouts that `train` refuses."""

import json
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from benchmarks.trainer.common import TARGETS, settings_for
from dflash_train import cli
from dflash_train.config import RunConfig, RuntimeConfig, TargetConfig
from dflash_train.devices import place
from dflash_train.drafter.config import DrafterConfig
from dflash_train.errors import UserError
from dflash_train.plan.costs import Costs, Load
from dflash_train.plan.layouts import together
from dflash_train.target.loading import load_target, load_text_config
from dflash_train.target.sizes import size_of
from dflash_train.target.stages import bytes_of
from dflash_train.target.tapping import truncate
from dflash_train.training import preflight
from tests.trainer.chat_models import save_target, write
from tests.trainer.runs import ONE_AND_ONE, on_target, records, train
from tests.trainer.test_target import FAMILIES

GIB = 2**30
ROW, STEP = Load(3072, 512), Load(51_759, 15_381)
SMOLLM2 = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOLLM2 |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}


@cache
def sized(name):
    return size_of(TargetConfig(random=TARGETS[name]))


def costs_of(name, **tables):
    return Costs(*settings_for(name, **tables), sized(name))


def smollm2(shape, recipe=(), row_anchors=1408):
    """The settings that were measured, whatever the preset's are."""
    settings = {
        "target": {"random": SMOLLM2},
        "data": {"builtin": "synthetic", "max_length": 512},
        "drafter": {"layers": 4, "intermediate_size": 2048, **shape},
        "train": {"anchors": 64, **dict(recipe)},
        "runtime": {"row_tokens": 3072, "row_anchors": row_anchors},
    }
    run = RunConfig.from_settings(settings)
    drafter = DrafterConfig.for_target(run.drafter, load_text_config(run.target), None)
    return Costs(run, drafter, size_of(run.target))


def test_the_estimates_are_near_the_measurements_of_the_docs():
    eight, large = costs_of("8b", train={"batch_size": 3}), costs_of("27b")
    upgraded = costs_of("8b", drafter={"architecture": "dflash2"}, train={"optimiser": "muon"})
    small, gsm8k = smollm2({"block_size": 8, "target_layer_ids": [1, 8, 14, 20, 28]}), Load(8241, 3815)
    wide = smollm2(
        {"architecture": "dflash2", "key_value_heads": 9, "target_layer_ids": list(range(10))},
        {"distillation": 0.5},
        row_anchors=704,
    )
    threads = together(eight, three := Load(STEP.tokens * 3 / 32, STEP.anchors * 3 / 32))

    def seconds(costs, load):
        return costs.drafter_seconds(load) + costs.update_seconds()

    def peak(costs):
        return (costs.resident_bytes(1) + costs.row_bytes()) / GIB

    pairs = {
        "8B step": (seconds(eight, ROW), 0.1289),
        "8B step, memory": (peak(eight), 21.7),
        "8B row, recipe 2": (upgraded.drafter_seconds(ROW), 0.137),
        "8B row, recipe 2, memory": (peak(upgraded), 26.3),
        "8B Muon": (upgraded.update_seconds(), 0.210),
        "8B threads": (threads.step_seconds, three.tokens / 10_226),
        "8B threads, memory": (threads.fullest / GIB, 59.66),
        "27B step": (seconds(large, ROW), 0.2122),
        "27B step, memory": (peak(large), 33.9),
        "27B target": (large.target_seconds(STEP), STEP.tokens / 9_731),
        "27B drafter": (seconds(large, STEP), STEP.tokens / 8_584),
        "SmolLM2": (together(small, gsm8k).step_seconds, gsm8k.tokens / 311_800),
        "SmolLM2, DFlash 2, memory": (together(wide, gsm8k).fullest / GIB, 8.54),
    }
    errors = {name: estimate / measured - 1 for name, (estimate, measured) in pairs.items()}
    print(*(f"{name}: {error:+.1%}" for name, error in errors.items()), sep="\n")
    assert max(map(abs, errors.values())) < 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_that_are_counted_are_at_most_those_that_are_kept(family):
    target = TargetConfig(random=FAMILIES[family])
    kept = bytes_of(truncate(load_target(target), [3]))
    assert 0.5 * kept < 4 * size_of(target).kept(4) <= kept


def test_a_token_passes_only_the_chosen_experts():
    experts = {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    }
    size = size_of(TargetConfig(random=FAMILIES["qwen3"] | experts))
    assert size.layers[0] - size.active[0] == (8 - 2) * 3 * 32 * 16


def plan(capsys, *flags, gpus=1, memory=80):
    capsys.readouterr()
    assert cli.main(["plan", "--gpus", str(gpus), "--gpu-memory", str(memory), *map(str, flags)]) == 0
    shown = capsys.readouterr().out
    return json.loads(shown) if "--json" in flags else shown


def test_a_target_that_one_gpu_cannot_hold_is_split_or_does_not_fit(capsys):
    fields = dict(TARGETS["27b"])
    flags = ["--preset", "qwen3.6-27b", *on_target(fields.pop("model_type"), **fields)]
    found = plan(capsys, *flags, "--json", gpus=8, memory=48)
    assert (found["fits"], found["gpus_per_target"], found["hours"]) == (True, 2, None)
    assert found["target_devices"] == "cuda:0+cuda:1,cuda:2+cuda:3"
    devices = {key: tuple(found[key].split(",")) for key in ("target_devices", "drafter_devices")}
    assert len(place(RuntimeConfig(**devices), 8).gpus) == 8
    assert plan(capsys, *flags, gpus=2, memory=48).startswith("fits:           no\nGPUs a target:  2\n")


def test_a_plan_needs_no_weights_and_has_the_steps_and_the_disk_of_the_run(tmp_path, capsys):
    target = save_target(tmp_path / "target", "llama")
    samples = [{"input_ids": list(range(n, n + 30)), "loss_mask": [1] * 30} for n in range(12)]
    flags = ["--target", target, "--data", write(tmp_path / "data.jsonl", samples)]
    flags += ["--keep-checkpoints", 1, "--set", "output.keep_best=false"]
    run = tmp_path / "run"
    assert train(run, *flags, *ONE_AND_ONE, steps=2) == 0
    (tmp_path / "target/model.safetensors").unlink()
    found = plan(capsys, "--preset", "tiny", *flags, "--set", "train.epochs=1", "--json")
    assert found["steps"] == 2
    assert found["hours"] * 3600 * found["tokens_per_second"] == pytest.approx(
        sum(record["tokens"] for record in records(run))
    )
    saved, exported = (
        sum(path.stat().st_size for path in (run / name).rglob("*.safetensors"))
        for name in ("checkpoints", "drafter")
    )
    assert found["disk_gib"] * GIB == pytest.approx(2 * saved + exported, rel=0.02)
    assert "time:           give --data" in plan(capsys, "--target", target)


@pytest.mark.parametrize(
    ("targets", "gib", "quantised", "complaint"),
    [
        ("cuda:1", 13, False, "the target needs at least 13.4 GiB on cuda:1, which has 13.0"),
        ("cuda:1", 14, False, None),
        ("cuda:0", 24, False, "the target and the drafters need at least 25.7 GiB on cuda:0"),
        ("cuda:1+cuda:2", 13, False, None),
        ("cuda:1+cpu", 13, False, None),
        ("cuda:1", 13, True, None),
    ],
)
def test_train_refuses_only_what_the_weights_alone_rule_out(targets, gib, quantised, complaint, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * GIB)
    )
    fields = TARGETS["8b"] | ({"quantization_config": {"quant_method": "fp8"}} if quantised else {})
    runtime = {"target_devices": [targets], "drafter_devices": ["cuda:0"]}
    run, drafter = settings_for("8b", target={"random": fields}, runtime=runtime)
    try:
        refusal = preflight._check_memory(run, drafter, place(run.runtime, 3))
    except UserError as error:
        refusal = str(error)[: len(complaint or "")]
    assert refusal == complaint
