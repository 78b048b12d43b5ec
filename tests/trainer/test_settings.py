"""Wrong settings are refused by name, and right ones land where they should."""

import itertools
import json
import math
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dflash_train import cli, config
from dflash_train.config import RunConfig, RuntimeConfig
from dflash_train.devices import place
from dflash_train.drafter import export
from dflash_train.drafter.config import DrafterConfig, default_taps
from dflash_train.drafter.model import weight_shapes
from dflash_train.errors import UserError
from dflash_train.output.folder import RunFolder
from tests.trainer.runs import DFLASH2, EAGER, NO_EXTRAS, ONE_AND_ONE, losses, on_target, train
from tests.trainer.test_drafter import REFERENCE


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--set", "train.learning_rte=1"], "train.learning_rte; did you mean train.learning_rate?"),
        (["--set", "trian.seed=1"], "unknown setting trian"),
        (["--set", "seed"], "TABLE.KEY=VALUE"),
        (["--set", "train.batch_size=0"], "train.batch_size must be at least 1"),
        (["--set", "train.batch_size=true"], "train.batch_size must be a whole number"),
        (["--set", "train.learning_rate=nan"], "train.learning_rate must be a finite number"),
        (["--set", "train.beta1=1"], "train.beta1 must be below 1"),
        (["--set", "runtime.dtype=half"], "runtime.dtype must be one of"),
        (["--target", "./nowhere"], "there is no folder"),
        (["--target", ""], "target.model is empty"),
        (["--set", 'target.random={model_type="llama", hidden_size="x"}'], "hidden_size"),
        (["--set", 'target.random={model_type="gpt2", n_positions=64}'], "lower data.max_length"),
        *[
            (["--set", f"{name}=1_000_000_000"], f"{name} must be at most")
            for name in ("drafter.block_size", "drafter.layers", "runtime.queue_depth", "train.batch_size")
        ],
        (["--set", "train.learning_rate=1e39"], "train.learning_rate must be at most 100"),
        (
            ["--set", "drafter.head_dim=4000000", "--set", "drafter.attention_heads=4000"],
            "lower drafter.layers",
        ),
        (
            ["--set", "runtime.row_tokens=4000000", "--set", "runtime.queue_depth=256"],
            "lower data.max_length",
        ),
        (["--set", "data.files=" + "[" * 600], "nested more than 32 deep"),
        (["--set", "runtime.attention=flex"], "runtime.attention is flex"),
        (["--set", "drafter.layer_types=['full_attention']"], "drafter.layer_types has 1 entries"),
        (["--set", "drafter.target_layer_ids=[1, 5]"], "drafter.target_layer_ids must lie in 0..4"),
        (["--set", "drafter.target_layer_ids=[3, 1, 1]"], "must rise, since the servers collect each layer"),
        (["--set", "drafter.target_layer_ids=[1, 1]"], "give [1], not [1, 1]"),
        (["--set", 'target.random={model_type="t5"}'], "t5, is not a causal language model"),
        (["--drafter-devices", "cpu:200"], "'cpu:200' is not a device"),
        (["--set", "drafter.mask_token_id=128"], "drafter.mask_token_id"),
        (["--set", "drafter.key_value_heads=3"], "drafter.key_value_heads"),
        (["--set", "train.dpace_alpha=0"], "train.dpace_alpha must be above 0"),
        (["--set", "train.distillation=1.5"], "train.distillation must be at most 1"),
        ([*DFLASH2, "--set", "drafter.conv_group_size=5"], "drafter.conv_group_size (5) must divide"),
        ([*DFLASH2, "--set", "drafter.conv_kernel_size=9"], "conv_kernel_size (9) is above the block size"),
        ([*DFLASH2, "--set", "drafter.selector_top_k=129"], "selector_top_k (129) is above the vocabulary"),
        (["--set", "runtime.fp8=true", "--set", "drafter.intermediate_size=40"], "multiple of 16"),
        (["--max-steps", "0"], "train.max_steps"),
        (["--seed", "-1"], "train.seed"),
        (["--drafter-devices", "cpu,gpu"], "runtime.drafter_devices: 'gpu' is not a device"),
        (["--target-devices", "cuda:999"], "runtime.target_devices: there is no device cuda:999"),
        (["--data", "no-such-[red]file\x1b.jsonl"], "no-such-[red]file\\x1b.jsonl"),
        (["--init-from", "no-such-folder"], "no-such-folder"),
        (["--init-from", REFERENCE / "full"], "made for a target whose hidden size is 32"),
    ],
)
def test_a_wrong_setting_is_refused_by_name_before_the_target_loads(
    flags, complaint, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(
        "dflash_train.training.steps.load_target", lambda *_: pytest.fail("the target was loaded")
    )
    assert train(tmp_path, *flags) == 1
    assert complaint in capsys.readouterr().err
    assert not RunFolder(tmp_path).holds_results()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("data.files = " + "[" * 600 + "]" * 600, "nested more than 32 deep"),
        ("target.random" + ".a" * 40 + " = 1", "nested more than 32 deep"),
        ("#" * 1_000_001, "more than 1,000,000 characters"),
    ],
    ids=["lists", "tables", "long"],
)
def test_an_absurd_config_file_is_an_error_of_one_line(tmp_path, capsys, text, complaint):
    (tmp_path / "mine.toml").write_text(text)
    assert cli.main(["train", "--config", str(tmp_path / "mine.toml")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


def test_a_config_file_builds_on_a_preset_and_yields_to_flags(tmp_path):
    record = {"input_ids": list(range(1, 30)), "loss_mask": [1] * 29}
    (tmp_path / "ids.jsonl").write_text(json.dumps(record))
    (tmp_path / "mine.toml").write_text(
        'preset = "tiny"\n[data]\nfiles = ["ids.jsonl"]\n[train]\nseed = 3\nmax_steps = 9'
    )
    flags = ["--config", str(tmp_path / "mine.toml"), "--output", str(tmp_path / "run"), "--max-steps", "1"]
    assert cli.main(["train", *flags, *EAGER, *ONE_AND_ONE, *NO_EXTRAS]) == 0
    run = RunFolder(tmp_path / "run").read_config()
    assert (run.train.seed, run.train.max_steps, run.train.anchors) == (3, 1, 24)
    assert run.data.files == (str(tmp_path / "ids.jsonl"),)


@pytest.mark.parametrize(
    ("gpus", "local", "targets", "drafters"),
    [
        (8, (0, 1), [0, 1, 2, 3, 4], [5, 6, 7]),
        (4, (0, 1), [0, 1, 0, 1, 0], [2, 3, 2]),
        (1, (0, 1), [0] * 5, [0] * 3),
        (0, (1, 2), [None] * 5, [None] * 3),
        (4, (1, 2), [2] * 5, [3] * 3),
    ],
)
def test_five_and_three_threads_spread_over_what_is_there(gpus, local, targets, drafters):
    placement = place(RuntimeConfig(), gpus, *local)
    assert [device.index for device in placement.targets] == targets
    assert [device.index for device in placement.drafters] == drafters


@pytest.mark.parametrize(
    ("preset", "sizes", "parameters"),
    [("qwen3-8b", (4096, 36, 151936), 1_048_626_432), ("qwen3.6-27b", (5120, 64, 248320), 1_730_213_120)],
)
def test_the_large_presets_are_the_published_drafters(preset, sizes, parameters):
    run = RunConfig.from_settings(
        config.merge(config.read_preset(preset, recipe=1), {"data": {"files": ["x"]}})
    )
    target = transformers.Qwen3Config(hidden_size=sizes[0], num_hidden_layers=sizes[1], vocab_size=sizes[2])
    drafter = DrafterConfig.for_target(run.drafter, target, None)
    assert sum(shape.numel() for shape in weight_shapes(drafter).values()) == parameters
    assert drafter.target_layer_ids == default_taps(5, sizes[1])


def test_the_exported_folder_has_the_published_names_and_fields(tmp_path):
    drafter = export.load_drafter(REFERENCE / "sliding")
    export.save_drafter(tmp_path / "out", drafter.config, dict(drafter.named_parameters()), torch.float32)
    folders = tmp_path / "out", REFERENCE / "sliding"
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in folders), atol=0, rtol=0
    )
    ours, theirs = (transformers.Qwen3Config.from_pretrained(folder).to_dict() for folder in folders)
    assert ours["dflash_config"].pop("block_size") == 16
    assert {key for key in theirs if ours[key] != theirs[key]} <= {"max_window_layers", "_name_or_path"}
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_theta"] == 1e6
    assert export.load_config(tmp_path / "out") == drafter.config


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tensors: tensors.pop("fc.weight"), "lacks the tensor fc.weight"),
        (lambda tensors: tensors.update(d2t=torch.ones(1)), "holds d2t"),
        (lambda tensors: tensors.update({"norm.weight": torch.ones(3)}), "norm.weight has shape [3]"),
    ],
)
def test_a_drafter_folder_that_does_not_match_its_config_is_refused(change, complaint, tmp_path):
    shutil.copy(REFERENCE / "full/config.json", tmp_path)
    tensors = load_file(REFERENCE / "full/model.safetensors")
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=re.escape(complaint)):
        export.load_drafter(tmp_path)


def reference_with(folder, layers, table, name, value):
    shutil.copytree(REFERENCE / layers, folder)
    published = json.loads((folder / "config.json").read_text())
    (published.setdefault(table, {}) if table else published)[name] = value
    (folder / "config.json").write_text(json.dumps(published))
    return folder


@pytest.mark.parametrize(
    ("table", "name", "refused", "harmless"),
    [
        (None, "is_causal", True, False),
        ("dflash_config", "causal", True, False),
        ("dflash_config", "use_swa", True, False),
        ("dflash_config", "swa_window_size", 64, None),
        ("dflash_config", "sample_from_anchor", True, False),
        (None, "sample_from_anchor", True, False),
        ("dflash_config", "input_embedding_scale", 8.0, 1.0),
        ("dflash_config", "output_multiplier", 0.5, 1.0),
        ("dflash_config", "final_logit_softcapping", 30.0, None),
        (None, "partial_rotary_factor", 0.5, 1.0),
        ("rope_parameters", "partial_rotary_factor", 0.5, 1.0),
        ("rope_scaling", "type", "yarn", "default"),
        ("rope_scaling", "rope_type", "yarn", "default"),
    ],
)
def test_a_field_that_would_make_it_another_model_is_refused(
    table, name, refused, harmless, tmp_path, capsys
):
    folder = reference_with(tmp_path / "refused", "full", table, name, refused)
    assert train(tmp_path / "run", "--init-from", folder) == 1
    assert f"{name} is {refused!r}" in capsys.readouterr().err
    folder = reference_with(tmp_path / "harmless", "full", table, name, harmless)
    assert export.load_config(folder) == export.load_config(REFERENCE / "full")


@pytest.mark.parametrize(
    ("table", "name", "value"),
    [(None, "is_causal", True), ("dflash_config", "causal", False), ("dflash_config", "is_causal", False)],
)
def test_a_causality_that_we_or_some_server_would_not_follow_is_refused(table, name, value, tmp_path):
    with pytest.raises(UserError, match="it must be left out"):
        export.load_config(reference_with(tmp_path / "mixed", "sliding", table, name, value))


@pytest.mark.parametrize(
    ("table", "name", "value"),
    [
        (None, "is_neox_style", False),
        (None, "logit_scale", 0.5),
        (None, "no_rope_layers", [1, 0]),
        ("dflash_config", "attention_value_scale", 2.0),
        ("rope_parameters", "anything", 0),
    ],
)
def test_a_field_that_fine_tuning_would_drop_is_refused(table, name, value, tmp_path, capsys):
    folder = reference_with(tmp_path / "drafter", "full", table, name, value)
    assert train(tmp_path / "run", "--init-from", folder) == 1
    assert f"{name}, which the trainer does not implement" in capsys.readouterr().err


def test_a_mask_embedding_of_its_own_is_refused(tmp_path):
    folder = shutil.copytree(REFERENCE / "full", tmp_path / "drafter")
    torch.save(torch.ones(32), folder / "mask_embedding.pt")
    with pytest.raises(UserError, match=r"mask_embedding\.pt is not supported"):
        export.load_config(folder)


def test_the_default_taps_always_rise():
    assert default_taps(5, 6) == (1, 2, 3)
    for count, depth in itertools.product(range(1, 12), range(2, 40)):
        taps = default_taps(count, depth)
        assert list(taps) == sorted(set(taps)) and taps[-1] < depth - 1
        assert len(taps) == count or depth < count + 3


def test_a_run_with_template_arguments_says_how_to_serve_it(tmp_path, capsys):
    assert train(tmp_path, "--set", "data.template_args={enable_thinking=false}", *ONE_AND_ONE, steps=1) == 0
    assert """--default-chat-template-kwargs '{"enable_thinking": false}'""" in capsys.readouterr().err


def test_the_output_scale_is_where_the_final_norm_starts(tmp_path):
    assert train(tmp_path, "--set", "drafter.initial_output_scale=0.25", *ONE_AND_ONE, steps=1) == 0
    norm = load_file(tmp_path / "drafter/model.safetensors")["norm.weight"]
    assert norm.tolist() == pytest.approx([0.25] * len(norm), abs=0.01)


def test_the_first_loss_is_near_that_of_a_uniform_guess_even_for_a_head_with_long_rows(tmp_path):
    flags = [*on_target("llama", intermediate_size=128, initializer_range=0.5), *ONE_AND_ONE]
    assert train(tmp_path / "default", *flags, steps=1) == 0
    assert train(tmp_path / "unscaled", *flags, "--set", "drafter.initial_output_scale=1", steps=1) == 0
    assert (
        abs(losses(tmp_path / "default")[0] - math.log(128))
        < 1
        < losses(tmp_path / "unscaled")[0] - math.log(128)
    )


@pytest.mark.parametrize(("family", "width", "expected"), [("olmoe", 16, 192), ("llama", 160, 160)])
def test_the_drafters_mlp_is_as_wide_as_the_targets_but_not_as_narrow_as_an_expert(family, width, expected):
    target = transformers.AutoConfig.for_model(family, hidden_size=64, intermediate_size=width)
    assert DrafterConfig.for_target(config.ShapeConfig(), target, None).intermediate_size == expected


@pytest.mark.parametrize("name", config.preset_names())
def test_every_preset_is_valid(name):
    run = RunConfig.from_settings(config.merge(config.read_preset(name), {"data": {"files": ["x"]}}))
    assert run.train.batch_size >= 3  # so that each drafter can have a row
