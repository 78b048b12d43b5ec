"""Tapping real architectures at a tiny size."""

import json
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dflash_train import cli
from dflash_train.config import TargetConfig
from dflash_train.drafter.replica import Features
from dflash_train.drafter.rows import Document, Padding, pack_row
from dflash_train.errors import UserError
from dflash_train.target.loading import decoder_layers, load_target, load_text_config
from dflash_train.target.packing import Packer
from dflash_train.target.tapping import TappedTarget, truncate
from tests.trainer.runs import losses, on_target, tiny_config, train

SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
}
GROUPED = {**SIZES, "num_key_value_heads": 1, "head_dim": 16}
HYBRID = {
    **GROUPED,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
FAMILIES = {
    "llama": {"model_type": "llama", **GROUPED},
    "qwen3": {"model_type": "qwen3", **GROUPED},
    "qwen3.5": {"model_type": "qwen3_5", "text_config": HYBRID},
    "mistral-sliding": {"model_type": "mistral", **GROUPED, "sliding_window": 8},
    "gemma3": {  # Sliding and full layers, and its own scale for attention.
        "model_type": "gemma3_text",
        **GROUPED,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
    },
    "gpt2": {"model_type": "gpt2", **SIZES, "bos_token_id": 0, "eos_token_id": 0},
}
TAPS = (3, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "packing"),
    [(f, p) for f in FAMILIES for p in ("false", "true") if (f, p) != ("qwen3.5", "true")],
)
def test_each_document_of_a_row_gets_the_states_it_would_get_alone(family, packing, device):
    run = tiny_config(f"runtime.target_packing={packing}")
    target, device = TargetConfig(random=FAMILIES[family]), torch.device(device)
    generator = np.random.default_rng(0)
    documents = [
        Document(generator.integers(0, 128, n), np.ones(n, bool), np.array([2])) for n in (21, 140, 5)
    ]
    row = pack_row(documents, 4, 7.0, Padding(tokens=64))
    features = Features(torch.full((256, 64), torch.nan), torch.full((3, 32), torch.nan))
    TappedTarget(truncate(load_target(target), TAPS), TAPS, device, run).fill(row, features)

    whole = load_target(target, device)
    expected = []
    for document in documents:
        states = whole(
            torch.tensor(document.input_ids, device=device)[None], output_hidden_states=True
        ).hidden_states
        expected.append(torch.cat([states[tap + 1][0] for tap in TAPS], dim=-1))
    expected.append(torch.zeros(row.tokens - 166, 64, device=device))
    torch.testing.assert_close(features.tapped[: row.tokens], torch.cat(expected).cpu(), atol=1e-4, rtol=1e-3)
    assert torch.equal(features.anchor_embeddings, whole.get_input_embeddings().weight.cpu()[row.anchor_ids])


def packed(fields):
    decoder = truncate(load_target(TargetConfig(random=fields)), TAPS)
    return TappedTarget(decoder, TAPS, torch.device("cpu"), tiny_config("runtime.target_packing=true"))


def test_a_packed_row_takes_one_pass():
    documents = [Document(np.arange(n), np.ones(n, bool), np.array([2])) for n in (21, 40, 5)]
    target, lengths = packed(FAMILIES["llama"]), []
    target._decoder.layers[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    target.fill(pack_row(documents, 4, 7.0, Padding()), Features(torch.zeros(66, 64), torch.zeros(3, 32)))
    assert lengths == [66]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (FAMILIES["qwen3.5"], "it has linear_attention layers"),
        ({"model_type": "bloom", "vocab_size": 128, "n_layer": 6}, "its attention cannot be replaced"),
        (
            FAMILIES["llama"]
            | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "rotary frequencies",
        ),
    ],
)
def test_a_target_that_cannot_be_packed_is_refused(fields, reason):
    with pytest.raises(UserError, match=f"{reason}.*runtime.target_packing"):
        packed(fields)


def test_a_leak_between_packed_documents_stops_the_run_before_it_starts(monkeypatch):
    mask = Packer._bounds
    monkeypatch.setattr(Packer, "_bounds", lambda self, at, window: mask(self, torch.arange(len(at)), window))
    with pytest.raises(UserError, match="other states than it gets alone"):
        packed(FAMILIES["llama"])


@pytest.mark.gpu
def test_by_default_a_small_target_is_packed_or_says_why_not(monkeypatch):
    def on_gpu():
        decoder = truncate(load_target(TargetConfig(random=FAMILIES["llama"])), TAPS)
        target = TappedTarget(
            decoder, TAPS, torch.device("cuda:0"), tiny_config("runtime.compile_mode=default")
        )
        features = Features(torch.zeros(66, 64), torch.zeros(3, 32))
        target.fill(row, features)
        return target, features.tapped

    documents = [Document(np.arange(n), np.ones(n, bool), np.array([2])) for n in (21, 40, 5)]
    row, mask = pack_row(documents, 4, 7.0, Padding()), Packer._bounds
    together, states = on_gpu()
    assert (together.computed_tokens(row), together.unpacked_because) == (256, None)
    monkeypatch.setattr(Packer, "_bounds", lambda self, at, window: mask(self, at + len(at), window))
    apart, expected = on_gpu()
    assert apart.computed_tokens(row) == 3 * 128
    assert "other states" in apart.unpacked_because
    torch.testing.assert_close(states, expected, atol=1e-4, rtol=1e-3)


def test_layers_after_the_last_tap_are_neither_kept_nor_run():
    model, ran = load_target(TargetConfig(random=FAMILIES["llama"])), []
    decoder = truncate(model, TAPS)
    for index, layer in enumerate(decoder_layers(model)):
        layer.register_forward_pre_hook(lambda *_, index=index: ran.append(index))
    TappedTarget(decoder, TAPS, torch.device("cpu"), tiny_config()).states(torch.arange(5))
    assert ran == [0, 1, 2, 3]
    assert not list(decoder_layers(model)[4:].parameters())


def test_trains_against_a_saved_hybrid_with_a_vision_tower(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    saved = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=HYBRID, vision_config=vision)
    )
    saved.save_pretrained(tmp_path / "target")
    target = TargetConfig(model=str(tmp_path / "target"))
    assert "linear_attention" in load_text_config(target).layer_types
    assert torch.equal(load_target(target).get_input_embeddings().weight, saved.get_input_embeddings().weight)
    assert train(tmp_path / "run", "--target", tmp_path / "target", steps=3) == 0
    assert len(losses(tmp_path / "run")) == 3


def test_a_target_with_missing_weights_is_refused(tmp_path, capsys):
    model = load_target(TargetConfig(random=FAMILIES["llama"]))
    model.save_pretrained(
        tmp_path / "target", state_dict={k: v for k, v in model.state_dict().items() if ".2." not in k}
    )
    assert train(tmp_path / "run", "--target", tmp_path / "target") == 1
    assert "tensors are missing" in capsys.readouterr().err


def saved_as_fp8(folder, quantization_config):
    """As ModelOpt saves a model: FP8 weights, each beside its scale."""
    load_target(TargetConfig(random=FAMILIES["llama"])).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[f"{name}_scale"] = scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | quantization_config))
    return folder


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quantization_config": {"quant_method": "modelopt"}}, "does not know its quant_method, 'modelopt'"),
        ({}, "42 scales would be dropped, among them model.layers.0.mlp.down_proj.weight_scale"),
    ],
)
def test_a_target_whose_scales_would_be_dropped_is_refused(config, complaint, tmp_path, capsys):
    assert train(tmp_path / "run", "--target", saved_as_fp8(tmp_path / "target", config)) == 1
    assert complaint in capsys.readouterr().err


def test_a_target_that_needs_a_missing_package_says_which(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "transformers.quantizers.quantizer_finegrained_fp8.is_accelerate_available", lambda: False
    )
    target = saved_as_fp8(tmp_path / "target", {"quantization_config": {"quant_method": "fp8"}})
    assert train(tmp_path / "run", "--target", target) == 1
    assert re.search("error: cannot load the weights.*accelerate", capsys.readouterr().err)


IMAGE_TEXT = {
    "mistral3": {
        "text_config": {"model_type": "mistral", **GROUPED},
        "vision_config": {"model_type": "pixtral", **SIZES, "num_hidden_layers": 1, "head_dim": 16},
    },
    "qwen3_vl": {
        "text_config": {
            **GROUPED,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
        },
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
            "deepstack_visual_indexes": [],
        },
    },
}


@pytest.mark.parametrize("family", IMAGE_TEXT)
def test_a_target_with_only_an_image_and_text_class_trains_and_decodes(family, tmp_path, capsys):
    config = transformers.AutoConfig.for_model(family, **IMAGE_TEXT[family])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "target")
    assert train(tmp_path / "run", "--target", tmp_path / "target", steps=2) == 0
    command = ["eval", "--run", str(tmp_path / "run"), "--device", "cpu", "--max-prompts", "1"]
    assert cli.main([*command, "--max-new-tokens", "8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["matches_greedy"]


@pytest.mark.parametrize(
    ("family", "servers"),
    [("gpt2", ["vLLM", "SGLang"]), ("glm4", ["vLLM", "SGLang"]), ("qwen2", ["SGLang"]), ("llama", [])],
)
def test_a_target_that_a_server_cannot_tap_gets_a_warning_before_it_loads(family, servers, tmp_path, capsys):
    assert train(tmp_path, *on_target(family, **GROUPED, pad_token_id=0), steps=1) == 0
    assert re.findall("vLLM|SGLang", capsys.readouterr().err.partition("Setting up the target")[0]) == servers


@pytest.mark.parametrize("family", ["qwen4_text", "qwen4_moe_text", "deepseek_v4", "gemma3n_text"])
def test_a_target_with_several_residual_streams_is_refused_by_name(family, tmp_path, capsys):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    assert train(tmp_path, "--set", f'target.random={{model_type="{family}"}}') == 1
    assert re.search(f"error: {family} has .* several residual streams", capsys.readouterr().err)


def test_several_streams_are_also_refused_where_the_config_does_not_show_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dflash_train.training.preflight.check_tappable", lambda config: None)
    small = {"vocab_size_per_layer_input": 128, "num_kv_shared_layers": 0, "laurel_rank": 8}
    assert train(tmp_path, *on_target("gemma3n_text", **GROUPED, **small)) == 1
    assert re.search("error: Gemma3nTextDecoderLayer gives .* residual streams", capsys.readouterr().err)
