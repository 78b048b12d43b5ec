"""A run's greedy acceptance length on its held-out samples, without decoding.

    python benchmarks/trainer/acceptance.py RUN [held-out files to take in their place]

Where an answer is the target's own greedy one, decoding would write it again. So one pass drafts from every
position at once, and the rounds follow from the drafts. That gives nearly `dflash-train eval`'s figure,
in a small part of its time.
"""

import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from common import DEVICE

from dflash_train.corpus import load_corpus
from dflash_train.devices import compute_dtype
from dflash_train.drafter import export
from dflash_train.drafter.replica import Borrowed, Replica
from dflash_train.drafter.rows import Document, draw_anchors
from dflash_train.output.folder import RunFolder
from dflash_train.target.loading import frozen_tables, load_target, load_tokenizer
from dflash_train.target.tapping import TappedTarget, truncate

PLAIN = {"compile_mode": "none", "attention": "dense", "fp8": False}
PLAIN |= dict.fromkeys(["target_graphs", "target_packing", "drafter_graphs"], False)


def right_slots(target, replica, head, document):
    """For each anchor, how many slots in a row are drafted as the document has them."""
    row, features = replica.pack([document]), replica.new_features()
    target.fill(row, features)
    hidden = replica.block_hidden(row, features).unflatten(0, (len(row.anchors), -1))[:, 1:].flatten(0, 1)
    logits = hidden @ head.T
    chosen = logits.argmax(-1)
    if selector := replica.drafter.candidate_selector:
        before, labels = (torch.from_numpy(ids.ravel()).to(DEVICE) for ids in (row.predecessors, row.labels))
        _, chosen = selector.score(hidden, head, before, logits.topk(selector.top_k).indices, labels)
    right = (chosen.cpu().numpy().reshape(row.labels.shape) == row.labels) & (row.weights > 0)
    return dict(zip(document.anchors, right.cumprod(1).sum(1), strict=False))  # The rest is padding.


def mean_round(right):
    rounds = drafted_to = 0
    for anchor, slots in right.items():  # Rising, with a gap between two answers.
        if anchor >= drafted_to:
            rounds, drafted_to = rounds + 1, anchor + slots + 1
    return len(right) / rounds


@torch.no_grad()
def acceptance_length(path, *files):
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length.
    folder = RunFolder(Path(path))
    run, config = folder.read_config(), export.load_config(folder.drafter)
    run = replace(
        run,
        data=replace(run.data, held_out_files=files or run.data.held_out_files),
        train=replace(run.train, anchors=run.data.max_length, distillation=0),
        runtime=replace(run.runtime, **PLAIN),
    )
    dtype, taps = compute_dtype(run.runtime, [DEVICE]), config.target_layer_ids
    model = load_target(run.target, DEVICE, dtype)
    embedding, head = frozen_tables(model)
    target = TappedTarget(truncate(model, taps), taps, DEVICE, run)
    weights = {name: w.to(DEVICE, dtype) for name, w in export.load_weights(folder.drafter, config).items()}
    replica = Replica(run, config, weights, Borrowed(head, embedding[config.mask_token_id]))
    samples, means = load_corpus(run, load_tokenizer(run.target), config.vocab_size).held_out, []
    for index in range(len(samples)):
        ids, mask = (tensor.numpy() for tensor in samples[index])
        document = Document(ids, mask, draw_anchors(mask, len(mask), np.random.default_rng(0)))  # all of them
        means.append(mean_round(right_slots(target, replica, head, document)))
    return statistics.fmean(means)


if __name__ == "__main__":
    print(f"{acceptance_length(*sys.argv[1:]):.3f}")
