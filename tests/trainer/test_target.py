"""Tapping real architectures at a tiny size."""

import numpy as np
import pytest
import torch
import transformers

from dflash_train.config import TargetConfig
from dflash_train.drafter.replica import Features
from dflash_train.drafter.rows import Document, Padding, pack_row
from dflash_train.target.loading import decoder_layers, load_target, load_text_config
from dflash_train.target.tapping import TappedTarget, truncate
from tests.trainer.runs import losses, tiny_config, train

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
    "gpt2": {"model_type": "gpt2", **SIZES, "bos_token_id": 0, "eos_token_id": 0},
}
TAPS = (3, 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_document_of_a_row_gets_the_states_it_would_get_alone(family, device):
    target, device = TargetConfig(random=FAMILIES[family]), torch.device(device)
    generator = np.random.default_rng(0)
    documents = [
        Document(generator.integers(0, 128, n), np.ones(n, bool), np.array([2])) for n in (21, 140, 5)
    ]
    row = pack_row(documents, 4, 7.0, Padding(tokens=64))
    features = Features(torch.full((256, 64), torch.nan), torch.full((3, 32), torch.nan))
    TappedTarget(truncate(load_target(target), TAPS), TAPS, device, tiny_config()).fill(row, features)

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
