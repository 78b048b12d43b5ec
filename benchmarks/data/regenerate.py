"""The speed of `regenerate`'s engine beside transformers' `generate_batch`, in one run.

    python benchmarks/data/regenerate.py prompts.jsonl --target T

Both answer the same prompts greedily, in turn, with the same number under way. Set-up is timed too, and each
side's best round counts. Exits 1 unless the engine is clearly faster.
"""

import argparse
import sys
import time
from itertools import islice
from pathlib import Path

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from dflash_train.commands import options
from dflash_train.config import TargetConfig
from dflash_train.data.chat.templating import ChatFormat
from dflash_train.data.rules import Rules
from dflash_train.inference.limits import context_length, stop_tokens
from dflash_train.inference.line import Request
from dflash_train.inference.pool import Pool
from dflash_train.regenerate.answers import Prompter
from dflash_train.regenerate.local import local_engine
from dflash_train.target.loading import load_target, load_tokenizer

LEAST_RATIO = 1.25


def ours(model, prompter, prompts, stops, batch_size):
    def task(prompt):
        return (yield Request(prompt, prompter.max_new_tokens, stops))

    pool = Pool([local_engine(model, prompter, batch_size, print)])
    return [answer for batch in pool.run(map(task, prompts)) for answer in batch]


def generate_batch(model, prompter, prompts, stops, batch_size):
    limit = prompter.max_new_tokens
    generation = GenerationConfig(max_new_tokens=limit, eos_token_id=sorted(stops), do_sample=False)
    # Pages of the engine's size, and enough of them. By default it would claim most of the host's memory.
    pages = batch_size * (2 + (limit + max(map(len, prompts))) // 64)
    batching = ContinuousBatchingConfig(page_size=64, num_blocks=pages, max_requests_per_batch=batch_size)
    return [
        answer.generated_tokens for answer in model.generate_batch(prompts, generation, batching).values()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--target", required=True)
    parser.add_argument("--limit", type=int, default=4096, help="prompts")
    parser.add_argument("--batch-size", type=int, default=2048)
    parser.add_argument("--max-new-tokens", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=2)
    options.add_device_arguments(parser)
    args = parser.parse_args()

    target, rules = TargetConfig(model=args.target), Rules()
    model, tokenizer = load_target(target, *options.device_and_dtype(args)), load_tokenizer(target)
    prompter = Prompter(ChatFormat(tokenizer), context_length(model.config), args.max_new_tokens)
    entries = islice(rules.read(args.prompts), args.limit)
    prompts = [prompter.check(rules.conversation(entry.value)) for entry in entries]
    stops = stop_tokens(model, tokenizer, prompter.chat)

    # On a CPU, the process's own time leaves out what other programs take.
    clock = time.perf_counter if model.device.type == "cuda" else time.process_time
    rates, answers = {ours: 0.0, generate_batch: 0.0}, {}
    for side in [*rates] * args.rounds:
        model = load_target(target, model.device, model.dtype)  # Each side changes its attention.
        torch.cuda.empty_cache()
        start = clock()
        answers[side] = side(model, prompter, prompts, stops, args.batch_size)
        rate = sum(map(len, answers[side])) / (clock() - start)
        rates[side] = max(rates[side], rate)
        print(f"{side.__name__}: {rate:,.1f} tokens/s", flush=True)
    same = sum(answer in answers[generate_batch] for answer in answers[ours])
    ratio = rates[ours] / rates[generate_batch]
    print(f"{same} of {len(prompts)} answers are the same; ratio {ratio:.2f} (at least {LEAST_RATIO})")
    return int(ratio < LEAST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
