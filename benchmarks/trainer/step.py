"""One drafter step of ours: masks, forward, backward, clipping and the update.

A full row under recipe 1, checked against plain fp32; or, as `batch`, ragged samples under the newest recipe.
"""

import dataclasses

import numpy as np
import torch
from common import (
    DEVICE,
    first_step,
    print_profile,
    release_memory,
    serve,
    settings_for,
    time_step,
    wait_for_turn,
)

import torch_threadsafe
from dflash_train.config import NEWEST_RECIPE
from dflash_train.devices import compute_dtype, own_stream
from dflash_train.devices.processes import World
from dflash_train.drafter.model import initial_weights
from dflash_train.drafter.objective import Totals
from dflash_train.drafter.replica import Borrowed, Features, Replica
from dflash_train.drafter.rows import Document, draw_anchors
from dflash_train.optimiser import ShardedAdamW

# bfloat16 keeps 8 bits, and a gradient has passed through some dozens of roundings.
GRADIENT_TOLERANCE, LOSS_TOLERANCE = 0.05, 1e-3
# FP8 keeps 3 or 4.
FP8_SLACK = 8
VARIANTS = {
    None: {},
    "fp8": {"runtime": {"fp8": True}},
    "graphs": {"runtime": {"drafter_graphs": True}},
    "flex": {"runtime": {"attention": "flex"}},
    "batch": {"recipe": NEWEST_RECIPE},
}


class Drafting:
    """A replica and its optimiser, as the trainer builds them, with random tapped states."""

    def __init__(self, run, config):
        self.run, self.config = run, config
        dtype = compute_dtype(run.runtime, [DEVICE])
        self.optimiser = ShardedAdamW(run, initial_weights(config, 0, DEVICE), [DEVICE], dtype, World())
        head = torch.randn(config.vocab_size, config.hidden_size, device=DEVICE, dtype=dtype).mul_(0.02)
        self.borrowed = Borrowed(head, head[0].clone())
        self.replica = Replica(run, config, self.optimiser.weights[DEVICE], self.borrowed)
        self.features = self.replica.new_features()
        self.features.tapped.normal_()
        self.features.anchor_embeddings.normal_(std=0.02)
        self._generator = np.random.default_rng(0)

    def document(self, length, anchors):
        trained = np.ones(length, bool)
        input_ids = self._generator.integers(0, self.config.vocab_size, length)
        return Document(input_ids, trained, draw_anchors(trained, anchors, self._generator))

    def add_row(self):
        row = self.replica.pack([self.document(self.run.data.max_length, self.run.train.anchors)])
        self.replica.add_row(row, self.features, train=True)

    def step(self):
        self.add_row()
        update(self.optimiser, self.replica)


def update(optimiser, replica):
    optimiser.step([replica.gradients()], replica.totals[0], replica.totals[1], 1e-4)
    replica.reset()


def check_against_plain(drafting):
    """A full row and a short packed one, again in float32, uncompiled and with the dense mask."""
    run, tuned = drafting.run, drafting.replica
    plain_runtime = dataclasses.replace(run.runtime, compile_mode="none", attention="dense", fp8=False)
    weights = {name: weight.float() for name, weight in drafting.optimiser.weights[DEVICE].items()}
    borrowed = Borrowed(*(tensor.float() for tensor in drafting.borrowed))
    plain = Replica(dataclasses.replace(run, runtime=plain_runtime), drafting.config, weights, borrowed)
    tapped, embeddings = (tensor.float() for tensor in drafting.features)
    length, anchors = run.data.max_length, run.train.anchors
    for sizes in ([(length, anchors)], [(length // 5, anchors // 5), (length // 7, anchors // 7)]):
        documents = [drafting.document(*size) for size in sizes]
        tuned.add_row(tuned.pack(documents), drafting.features, train=True)
        token = block = 0
        for document in documents:  # Alone, and a few blocks at a time: the dense scores are large.
            for some in np.array_split(document.anchors, 1 + len(document.anchors) // 64):
                row = plain.pack([document._replace(anchors=some)])
                plain.add_row(row, Features(tapped[token:], embeddings.roll(-block, 0)), train=True)
                block += len(some)
            token += len(document.input_ids)
    ours, theirs = (Totals.of(replica.totals.tolist()).loss for replica in (tuned, plain))
    gradients = tuned.gradients()
    errors = {
        name: float((gradients[name] - exact).norm() / exact.norm())
        for name, exact in plain.gradients().items()
    }
    loss_error, slack = abs(ours / theirs - 1), FP8_SLACK if run.runtime.fp8 else 1
    return {
        "loss_error": loss_error,
        "gradient_error": max(errors.values()),
        "agrees": loss_error < slack * LOSS_TOLERANCE
        and all(error < slack * GRADIENT_TOLERANCE for error in errors.values()),
    }


def time_products(drafting):
    """The matrix products of a step and nothing else, on random values."""
    run, weights = drafting.run, drafting.optimiser.weights[DEVICE]
    head, tokens = drafting.borrowed.head, run.data.max_length
    slots = run.train.anchors * drafting.config.block_size
    # Each matrix, the rows that pass it, and whether they and it need a gradient.
    uses = [(head, slots - run.train.anchors, True, False), (weights["fc"], tokens, False, True)]
    for name, weight in weights.items():
        if name.endswith("_proj"):
            uses.append((weight, slots + tokens * name.endswith("kv_proj"), True, True))
    states = [head.new_empty(rows, weight.shape[1]).normal_() for weight, rows, *_ in uses]

    def products():
        for inputs, (weight, _, to_inputs, to_weight) in zip(states, uses, strict=True):
            outputs = inputs @ weight.T
            if to_inputs:
                outputs @ weight
            if to_weight:
                outputs.T @ inputs

    return time_step(products)["ms"]


def rehearse(run, config):
    """Compile with a single layer, which needs little memory and serves for all of them."""
    Drafting(run, dataclasses.replace(config, layer_types=config.layer_types[:1])).step()


def time_batch(drafting):
    """The rows are packed beforehand, as the target threads would have them."""
    schedule, job = first_step(drafting.run, drafting.config)
    replica = drafting.replica
    rows = [replica.pack(schedule.documents(job, plan)) for plan in job.rows]

    def step(rows=rows):
        for row in rows:
            replica.add_row(row, drafting.features, train=True)
        update(drafting.optimiser, replica)

    step([rows[0], rows[-1]])
    anchors = sum(plan.anchors for plan in job.rows)
    return time_step(step, 0, 2) | {
        "update_ms": time_step(lambda: update(drafting.optimiser, replica), 0, 1)["ms"],
        "recipe": NEWEST_RECIPE,
        "samples": drafting.run.train.batch_size,
        "tokens": job.tokens,
        "rows": len(rows),
        "slots": anchors * drafting.config.block_size,
        "updates": 1,
    }


def measure(size, variant=None):
    torch_threadsafe.install()
    run, config = settings_for(size, **VARIANTS[variant])
    rehearse(run, config)
    wait_for_turn()
    with own_stream(DEVICE):
        drafting = Drafting(run, config)
        if variant == "batch":
            return time_batch(drafting)
        result = time_step(drafting.step)
        print_profile(drafting.step)
        result["row_ms"] = time_step(drafting.add_row, 1, 3)["ms"]
        drafting.replica.reset()
        if variant is None:
            result["products_ms"] = time_products(drafting)
        release_memory()
        return result | check_against_plain(drafting)


if __name__ == "__main__":
    serve(measure)
