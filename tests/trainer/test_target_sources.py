"""Targets as servers take them: with code of their own, as a LoRA folder, or with another chat template."""

import json

import pytest
import torch

from dflash_train import cli
from dflash_train.config import TargetConfig
from dflash_train.target.loading import load_target
from tests.trainer.chat_models import CHATML, chat, make_target, save_target, write
from tests.trainer.runs import ONE_AND_ONE, train

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def statuses(tmp_path):
    """Those of every command that takes a target. `eval` is told only of the run."""
    data = write(tmp_path / "data.jsonl", [chat(f"{number}?", "Yes, it is") for number in range(10)])
    short = ["--device", "cpu", "--max-new-tokens", 4]

    def run(*flags):
        commands = [
            ["check-data", data, *flags],
            ["regenerate", data, "--output", tmp_path / "out.jsonl", "--limit", 1, *short, *flags],
            ["eval", "--run", tmp_path / "run", *short],
        ]
        trained = train(tmp_path / "run", "--data", data, *flags, *ONE_AND_ONE, steps=1)
        return {trained, *(cli.main(list(map(str, command))) for command in commands)}

    return run


def test_a_targets_own_code_runs_only_if_it_is_trusted(tmp_path, statuses, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    save_target(target := tmp_path / "target")
    write(target / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w').close()" + OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((target / "config.json").read_bytes()) | {"model_type": "own", "auto_map": classes}
    write(target / "config.json", json.dumps(config))
    assert statuses("--target", target) == {1}
    assert capsys.readouterr().err.count("--trust-remote-code runs that") == 3
    assert not (tmp_path / "ran").exists()
    assert statuses("--target", target, "--trust-remote-code") == {0}
    assert "vllm serve TARGET --trust-remote-code" in (tmp_path / "run/drafter/README.md").read_text()


def test_a_lora_folder_is_its_base_model_with_the_adapter_applied(tmp_path, statuses, capsys):
    peft = pytest.importorskip("peft")
    base, folder = load_target(TargetConfig(model=save_target(tmp_path / "base"))), tmp_path / "adapter"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained(folder)
    ids = torch.arange(9)[None]
    logits = load_target(TargetConfig(model=str(folder)))(ids).logits
    torch.testing.assert_close(logits, adapted(ids).logits, atol=1e-3, rtol=0)
    assert not torch.allclose(logits, make_target("llama")(ids).logits, atol=0.1)
    assert statuses("--target", folder) == {0}
    assert (
        cli.main(["train", "--resume", "--output", str(tmp_path / "run"), "--target", base.name_or_path]) == 1
    )
    assert "its weights are not those" in capsys.readouterr().err


def test_a_chat_template_replaces_the_targets_own(tmp_path, statuses, capsys):
    template = write(tmp_path / "mine.jinja", "\ufeffMine. " + CHATML)
    assert statuses("--target", save_target(tmp_path / "target"), "--chat-template", template) == {0}
    assert "context | Mine. <|im_start|>user" in capsys.readouterr().out
    assert "--chat-template mine.jinja" in (tmp_path / "run/drafter/README.md").read_text()
    write(template, "Changed. " + CHATML)
    assert cli.main(["train", "--resume", "--output", str(tmp_path / "run")]) == 1
    assert "the training data is not what" in capsys.readouterr().err
