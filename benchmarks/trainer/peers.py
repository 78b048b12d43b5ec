"""The same step in SpecForge and in speculators, driven through their own installed packages."""

import importlib.metadata
import importlib.util
import sys
from functools import partial
from unittest import mock

import torch
import transformers
from common import DEVICE, release_memory, serve, settings_for, time_step, wait_for_turn
from torch.nn.attention.flex_attention import create_block_mask

ON_GPU = DEVICE.type == "cuda"


def skip_initialisers(*packages):
    """Register packages without running their __init__, which import inference servers and data tools."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def sample(run, config):
    shape = 1, run.data.max_length
    return {
        "input_ids": torch.randint(config.vocab_size, shape, device=DEVICE),
        "hidden_states": torch.randn(*shape, config.tapped_size, device=DEVICE, dtype=torch.bfloat16),
        "loss_mask": torch.ones(shape, device=DEVICE),
    }


def specforge_step(run, config, layers):
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel
    from specforge.optimizer import BF16Optimizer

    fields = config.to_published("bfloat16") | {
        "num_hidden_layers": layers,
        "layer_types": list(config.layer_types[:layers]),
    }
    theirs = transformers.Qwen3Config(**fields)
    theirs._attn_implementation = backend = "flex_attention" if ON_GPU else "sdpa"
    with DEVICE:
        drafter = DFlashDraftModel(theirs).bfloat16()
        head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=torch.bfloat16)
        embedding = torch.nn.Embedding(config.vocab_size, config.hidden_size, dtype=torch.bfloat16)
    model = OnlineDFlashModel(
        drafter,
        head.requires_grad_(False),
        embedding.requires_grad_(False),
        config.mask_token_id,
        block_size=config.block_size,
        attention_backend=backend,
        num_anchors=run.train.anchors,
        loss_decay_gamma=7.0,
    )
    optimiser, batch = BF16Optimizer(drafter, lr=1e-4, max_grad_norm=1.0), sample(run, config)

    def step():
        model(**batch)[0].backward()
        optimiser.step()

    return step


def specforge(run, config):
    parts = "", ".core", ".modeling", ".modeling.draft", ".algorithms", ".algorithms.common"
    skip_initialisers(*(f"specforge{part}" for part in parts))
    specforge_step(run, config, layers=1)()  # Only flex_attention is compiled, so one layer serves.
    wait_for_turn()
    return time_step(specforge_step(run, config, config.num_hidden_layers))


def speculators(run, config):
    """Its own recipe (float32 weights under autocast, a compiled forward, a teacher head), with its AdamW."""
    sys.modules["speculators.train.data"] = mock.MagicMock()  # Its data loader imports a server's client.
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig

    layer = transformers.Qwen3Config(**config.to_published("float32"))
    layer._attn_implementation = "simple_flex_attention" if ON_GPU else "sdpa"
    with DEVICE:
        model = DFlashDraftModel(
            DFlashSpeculatorConfig(
                transformer_layer_config=layer,
                draft_vocab_size=config.vocab_size,
                block_size=config.block_size,
                aux_hidden_state_layer_ids=list(config.target_layer_ids),
                mask_token_id=config.mask_token_id,
            )
        )
    for table in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        torch.nn.init.normal_(table.weight, std=0.02)
    if ON_GPU:  # It compiles create_block_mask, and at these sizes ptxas runs for minutes.
        model._create_mask_fn = create_block_mask
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # Dynamo cannot trace its Triton loss on torch 2.11, so that runs outside the compiled graph.
    loss_config = {
        name: (torch.compiler.disable(loss), weight)
        for name, (loss, weight) in resolve_loss_config("ce", "fused" if ON_GPU else "eager").items()
    }
    batch = sample(run, config)
    batch |= {
        "verifier_last_hidden_states": batch["hidden_states"][..., : config.hidden_size].contiguous(),
        "document_ids": torch.zeros_like(batch["input_ids"]),
        "loss_config": loss_config,
        "max_anchors": run.train.anchors,
    }

    def backward():
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(**batch)[1]
        loss.backward()

    def step(optimiser):
        backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()

    backward()
    model.zero_grad()
    wait_for_turn()
    # Its trainer builds torch's default AdamW. One changed argument would speed it up, so time that too.
    result = time_step(partial(step, torch.optim.AdamW(trained, lr=1e-4)))
    release_memory()
    return result | {
        "with_fused_adamw": time_step(partial(step, torch.optim.AdamW(trained, lr=1e-4, fused=True)))
    }


def measure(peer, size):
    result = {"specforge": specforge, "speculators": speculators}[peer](*settings_for(size))
    return result | {"version": importlib.metadata.version(peer)}


if __name__ == "__main__":
    serve(measure)
