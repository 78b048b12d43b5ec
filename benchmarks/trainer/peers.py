"""The same step in SpecForge and in speculators, driven through their own installed packages."""

import importlib.metadata
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from common import DEVICE, first_step, serve, settings_for, time_step, wait_for_turn
from torch.nn.attention.flex_attention import create_block_mask

from dflash_train.config import NEWEST_RECIPE

ON_GPU = DEVICE.type == "cuda"


def skip_initialisers(*packages):
    """Register packages without running their __init__, which import inference servers and data tools."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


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
    optimiser, shape = BF16Optimizer(drafter, lr=1e-4, max_grad_norm=1.0), (1, run.data.max_length)
    batch = {
        "input_ids": torch.randint(config.vocab_size, shape, device=DEVICE),
        "hidden_states": torch.randn(*shape, config.tapped_size, device=DEVICE, dtype=torch.bfloat16),
        "loss_mask": torch.ones(shape, device=DEVICE),
    }

    def step():
        model(**batch)[0].backward()
        optimiser.step()

    return step


def specforge(size):
    run, config = settings_for(size)
    parts = "", ".core", ".modeling", ".modeling.draft", ".algorithms", ".algorithms.common"
    skip_initialisers(*(f"specforge{part}" for part in parts))
    specforge_step(run, config, layers=1)()  # Only flex_attention is compiled, so one layer serves.
    wait_for_turn()
    return time_step(specforge_step(run, config, config.num_hidden_layers))


def speculators_model(defaults, config):
    """Its DFlash drafter with our widths and taps. The weights are float32, and it runs under autocast."""
    from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig

    kinds = [
        "full_attention" if index in defaults.full_attention_indices else "sliding_attention"
        for index in range(defaults.num_layers)
    ]
    depth = {"num_hidden_layers": len(kinds), "layer_types": kinds}
    window = {"use_sliding_window": True, "sliding_window": defaults.sliding_window}
    layer = transformers.Qwen3Config(**config.to_published("float32") | depth | window)
    layer._attn_implementation = defaults.draft_attn_impl if ON_GPU else "sdpa"
    with DEVICE:
        model = DFlashDraftModel(
            DFlashSpeculatorConfig(
                transformer_layer_config=layer,
                draft_vocab_size=config.vocab_size,
                block_size=defaults.block_size,
                aux_hidden_state_layer_ids=list(config.target_layer_ids),
                mask_token_id=config.mask_token_id,
                sliding_window_non_causal=defaults.sliding_window_non_causal,
            )
        )
    for table in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        torch.nn.init.normal_(table.weight, std=0.02)
    if ON_GPU:  # It compiles create_block_mask, and at these sizes ptxas runs for minutes.
        model._create_mask_fn = create_block_mask
    return model


def speculators_rows(documents, length, config):
    """`documents` in the rows that its sampler makes of them. All rows share their random states."""
    from speculators.train.distributed_batch_sampler import MultipackDistributedBatchSamplerV2

    states = torch.randn(1, length, config.tapped_size, device=DEVICE, dtype=torch.bfloat16)
    last = states[..., : config.hidden_size].contiguous()
    lengths = [len(document.input_ids) for document in documents]
    for chosen in MultipackDistributedBatchSamplerV2(length, lengths, num_replicas=1, rank=0):
        columns = {
            "input_ids": [documents[index].input_ids for index in chosen],
            "loss_mask": [documents[index].loss_mask for index in chosen],
            "position_ids": [range(lengths[index]) for index in chosen],
            "document_ids": [[place] * lengths[index] for place, index in enumerate(chosen)],
        }
        row = {"hidden_states": states, "verifier_last_hidden_states": last}
        for name, parts in columns.items():
            joined = torch.cat([torch.as_tensor(part).long() for part in parts])
            filler = -1 if name == "document_ids" else 0
            row[name] = F.pad(joined, (0, length - len(joined)), value=filler)[None].to(DEVICE)
        yield row


def speculators(size, variant=None):
    """The samples of our first step, under the defaults of `--speculator-type dflash`.

    Those draw a fixed number of anchors from a long row, and update after every row. `matched` gives it our
    work instead: rows of our length, as many slots in all as we train, and one update.
    """
    for name in ("speculators.train.data", "speculators.data_generation.vllm_client"):
        sys.modules[name] = mock.MagicMock()  # They import a server's client.
    from speculators.train.config.schema import TrainConfig
    from speculators.train.optimizers import build_optimizers

    defaults = SimpleNamespace(**TrainConfig(speculator_type="dflash").flatten())
    run, config = settings_for(size, NEWEST_RECIPE)
    schedule, job = first_step(run, config)
    documents = [document for plan in job.rows for document in schedule.documents(job, plan)]
    matched = variant == "matched"
    rows = list(speculators_rows(documents, run.row_tokens if matched else defaults.total_seq_len, config))
    if matched:  # Rounded down to whole tiles of 128 slots.
        slots = sum(plan.anchors for plan in job.rows) * config.block_size // len(rows)
        defaults.max_anchors = max(1, slots // 128) * 128 // defaults.block_size
    if not ON_GPU:
        defaults.loss_implementation = "eager"
    model = speculators_model(defaults, config)
    options = model.get_trainer_kwargs(**vars(defaults))[0]
    # Dynamo cannot trace its Triton loss on torch 2.11, so that runs outside the compiled graph.
    options["loss_config"] = {
        name: (torch.compiler.disable(loss), weight)
        for name, (loss, weight) in options["loss_config"].items()
    }
    optimisers = build_optimizers(model, defaults)

    def backward(row):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(**row, **options)[1]
        loss.backward()

    def step(rows=rows):
        for group in [rows] if matched else [[row] for row in rows]:
            for row in group:
                backward(row)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimiser in optimisers:
                optimiser.step()
                optimiser.zero_grad()

    def build_masks():
        for row in rows:
            model._build_attention_mask(row["loss_mask"], defaults.max_anchors, row["document_ids"], DEVICE)

    # Its metrics compile again when the number of trained slots first changes.
    for trained in (rows[0]["loss_mask"], rows[0]["loss_mask"] * (rows[0]["position_ids"] % 2)):
        backward(rows[0] | {"loss_mask": trained})
        model.zero_grad()
    wait_for_turn()
    step(rows[:1])
    return time_step(step, 0, 2 if matched else 1) | {
        "masks_ms": time_step(build_masks, 0, 1)["ms"],
        "rows": len(rows),
        "slots": len(rows) * defaults.max_anchors * defaults.block_size,
        "updates": 1 if matched else len(rows),
    }


def measure(peer, *arguments):
    result = {"specforge": specforge, "speculators": speculators}[peer](*arguments)
    return result | {"version": importlib.metadata.version(peer)}


if __name__ == "__main__":
    serve(measure)
