"""Checks a run's exported drafter against the DFlash authors' own package, in float32 on the CPU.

    pip install --no-deps --target /tmp/authors dflash
    PYTHONPATH=/tmp/authors python benchmarks/data/authors_loader.py RUN_DIR

Their loader must take the folder with no tensor missing or left over. On the run's held-out samples, their
model must give our hidden states, and their decode loop our tokens in the same rounds. Exits 1 otherwise.
"""

import argparse
import sys
import time
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import dflash.model as authors
import torch

from dflash_train.corpus import load_corpus
from dflash_train.drafter.export import load_drafter
from dflash_train.evaluate.evaluation import Prompt
from dflash_train.evaluate.speculative import TargetSession, decode_speculatively
from dflash_train.output.folder import RunFolder
from dflash_train.target.loading import frozen_tables, load_target, load_tokenizer

TOLERANCE = 1e-4


def hidden_state_difference(target, ours, theirs, ids):
    """For a block anchored at the last of `ids`. Each side taps the target in its own way."""
    config, context = ours.config, ids[:-1]
    block = frozen_tables(target)[0][[ids[-1]] + [config.mask_token_id] * (config.block_size - 1)]
    _, tapped = TargetSession(target, config.target_layer_ids).feed(context, picks=1)
    our_states = ours.draft(block, ours.project_context(torch.cat(tapped, dim=-1)))

    states = target(torch.tensor([context]), output_hidden_states=True).hidden_states
    their_states = theirs(
        target_hidden=authors.extract_context_feature(states, theirs.target_layer_ids),
        noise_embedding=block[None],
        position_ids=torch.arange(len(context) + len(block))[None],
    )
    return (our_states - their_states[0]).abs().max().item()


def same_decoding(target, ours, theirs, prompt, limit):
    result = decode_speculatively(target, ours, prompt, limit, ())
    with mock.patch.object(authors, "_cuda_time", time.perf_counter):  # Their clock needs a GPU.
        peer = authors.dflash_generate(theirs, target, torch.tensor([prompt]), limit, None, return_stats=True)
    print(f"  rounds, ours:   {result.rounds}\n  rounds, theirs: {peer.acceptance_lengths}")
    # They shorten the drafter's block near the limit, which changes its drafts there.
    whole = sum(sum(result.rounds[:n]) + ours.config.block_size < limit for n in range(len(result.rounds)))
    same_rounds = result.rounds[:whole] == peer.acceptance_lengths[:whole]
    return same_rounds and result.tokens == peer.output_ids[0, len(prompt) :].tolist()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--new-tokens", type=int, default=48)
    args = parser.parse_args()

    folder = RunFolder(args.run)
    config = folder.read_config()
    target, ours = load_target(config.target), load_drafter(folder.drafter)
    model = authors.DFlash2DraftModel if ours.config.dflash2 else authors.DFlashDraftModel
    theirs, loading = model.from_pretrained(folder.drafter, dtype=torch.float32, output_loading_info=True)
    faults = {kind: names for kind, names in loading.items() if names}
    print(f"dflash {version('dflash')}, transformers {version('transformers')}, torch {torch.__version__}")
    print(f"tensors missing, unexpected or misshapen: {faults or 'none'}")

    held_out = load_corpus(config, load_tokenizer(config.target), ours.config.vocab_size).held_out
    differences, agreements = [], []
    for index in range(min(args.samples, len(held_out))):
        ids, mask = (part.tolist() for part in held_out[index])
        prompt = Prompt.of_sample(ids, mask).ids
        differences += [
            hidden_state_difference(target, ours, theirs, ids[:end]) for end in (len(prompt) + 1, len(ids))
        ]
        agreements.append(same_decoding(target, ours, theirs, prompt, args.new_tokens))
    print(f"largest difference in hidden states: {max(differences):.1e} (tolerance {TOLERANCE:.0e})")
    print(f"same tokens and rounds: {sum(agreements)} of {len(agreements)} prompts")
    return int(bool(faults) or max(differences) > TOLERANCE or not all(agreements))


if __name__ == "__main__":
    sys.exit(main())
