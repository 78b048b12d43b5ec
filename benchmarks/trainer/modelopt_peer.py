"""Train ModelOpt's DFlash 2 recipe for a fixed time, and write a folder that `dflash-train eval` scores.

The model, loss, optimiser and exporter are those of the installed package, set up by its dflash2.yaml.
The package holds no training script, so the loop is here. Samples are tokenised as `dflash-train train`
tokenises them, without a cache. The defaults suit SmolLM2-135M.
"""

# ruff: noqa: E402
import time

STARTED = time.monotonic()  # The imports count, as they do for any command.

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import modelopt
import modelopt.torch.speculative
import numpy as np
import torch
import transformers
from modelopt.recipe import load_recipe
from modelopt.torch.speculative.plugins.master_weight_adamw import MasterWeightAdamW

from dflash_train.config import ShapeConfig
from dflash_train.data import cache
from dflash_train.drafter.config import DrafterConfig

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
UNTRAINED = -100
SECONDS_TO_EXPORT_AND_EXIT = 3


def elapsed():
    return time.monotonic() - STARTED


def build(args, recipe, tokenizer):
    """The target with ModelOpt's drafter attached. Heads and the mask token are chosen as for ours."""
    model = transformers.AutoModelForCausalLM.from_pretrained(args.target, dtype=getattr(torch, args.dtype))
    model.config.use_cache = False
    ours = DrafterConfig.for_target(ShapeConfig(), model.config, tokenizer)
    settings = recipe.dflash.model_dump() | {
        "dflash_block_size": args.block_size,
        "dflash_num_anchors": args.anchors,
        "dflash_mask_token_id": ours.mask_token_id,
        "dflash_use_torch_compile": args.compile,
        "dflash_use_flex_attention": args.compile and DEVICE.type == "cuda",  # No backward pass on a CPU.
    }
    settings["dflash_architecture_config"] |= {
        "num_hidden_layers": args.layers,
        "intermediate_size": args.intermediate_size,
        **{name: getattr(ours, name) for name in ("num_attention_heads", "num_key_value_heads", "head_dim")},
    }
    modelopt.torch.speculative.convert(model.to(DEVICE), [("dflash", settings)])
    # Its settings allow only as many taps as layers, though nothing but this matrix depends on them.
    model.target_layer_ids = args.taps
    width = ours.hidden_size
    fusion = torch.nn.Linear(len(args.taps) * width, width, bias=False, device=DEVICE, dtype=model.dtype)
    torch.nn.init.normal_(fusion.weight, std=model.dflash_config.initializer_range)
    model.dflash_module.fc = fusion
    return model.train()


def batches(args, samples):
    """Shuffled epochs without end. Padding follows the text, so a causal target needs no mask for it."""
    generator = np.random.default_rng(args.seed)
    longest = max(len(sample.input_ids) for sample in samples)
    order = itertools.chain.from_iterable(generator.permutation(len(samples)) for _ in itertools.count())
    while True:
        chosen = [samples[index] for index in itertools.islice(order, args.batch_size)]
        # Compiled, it takes one shape. It draws no anchor from the last block, so that is padding too.
        needed = longest if args.compile else max(len(sample.input_ids) for sample in chosen)
        length = (-(-needed // args.block_size) + 1) * args.block_size
        input_ids = torch.zeros(len(chosen), length, dtype=torch.int64)
        labels = torch.full_like(input_ids, UNTRAINED)
        for row, (ids, trained) in enumerate(chosen):
            input_ids[row, : len(ids)] = ids
            labels[row, : len(ids)] = ids.where(trained, UNTRAINED)
        yield {"input_ids": input_ids.to(DEVICE), "labels": labels.to(DEVICE)}


def train(args, training, model, samples):
    """The recipe's linear warm-up and decay, over the time that is left after the first step."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = MasterWeightAdamW(trained, lr=0.0, weight_decay=training.weight_decay)
    end, warm_up = args.seconds - SECONDS_TO_EXPORT_AND_EXIT, training.warmup_ratio
    for step, batch in enumerate(batches(args, samples), 1):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=args.dtype == "bfloat16"):
            output = model(**batch)
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, training.max_grad_norm, error_if_nonfinite=True)
        optimiser.step()
        optimiser.zero_grad()
        now = elapsed()
        if step == 1:
            begun = now
        last = now + (now - begun) / step >= end
        if step == 1 or step % training.logging_steps == 0 or last:
            loss, accuracy = output.loss.item(), output.train_acc[0][0]
            print(f"{now:6.1f} s  step {step}  loss {loss:.3f}  accuracy {accuracy:.3f}", flush=True)
        if last:
            break
        share = (now - begun) / (end - begun)
        height = min(share / warm_up, (1 - share) / (1 - warm_up))
        optimiser.param_groups[0]["lr"] = args.learning_rate * height
    return {"steps": step, "epochs": step * args.batch_size / len(samples), "first_step_at": begun}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", required=True)
    parser.add_argument("--data", required=True, help="conversations, in any form that dflash-train reads")
    parser.add_argument("--output", required=True, type=Path)
    parser.add_argument("--seconds", type=float, default=210, help="for the whole command")
    parser.add_argument("--learning-rate", type=float, default=1.2e-3, help="its 8B recipe has 6e-4")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--anchors", type=int, default=64, help="a sample")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--intermediate-size", type=int, default=2048)
    parser.add_argument("--taps", type=int, nargs="+", default=[1, 8, 14, 20, 28])
    parser.add_argument("--block-size", type=int, default=16)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--compile",
        action="store_true",
        help="its torch.compile and flex_attention, which its recipe advises against for very short answers",
    )
    return parser.parse_args()


def main():
    args = parse_arguments()
    torch.manual_seed(args.seed)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for each length of batch.
    recipe = load_recipe("general/speculative_decoding/dflash2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.target)
    model = build(args, recipe, tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        sizes = {"max_length": args.max_length, "vocab_size": model.config.vocab_size}
        dataset = cache.prepare([args.data], tokenizer, cache_dir=scratch, **sizes)
        samples = [dataset[index] for index in range(len(dataset))]
    result = train(args, recipe.training, model, samples)
    model.get_exporter().export(args.output)
    result |= {"seconds": elapsed(), "peak_gib": torch.cuda.max_memory_allocated() / 2**30}
    print(json.dumps({"modelopt": modelopt.__version__, **result}))


if __name__ == "__main__":
    main()
