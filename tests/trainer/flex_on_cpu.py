"""``dflash-train``, with flex_attention allowed to train on a CPU. Prints what the run used.

Inductor has no CPU kernel for flex_attention's backward pass, so torch refuses it up front. The aot_eager
backend computes it correctly, and goes through all of Dynamo and AOTAutograd on the way.
"""

import json
import sys

import torch
from torch.nn.attention import flex_attention

from dflash_train import cli
from dflash_train.drafter import masks, replica

if __name__ == "__main__":
    flex_attention._validate_device = lambda *tensors: None
    replica.flex_trains_on = lambda device: True
    shapes = set()

    def create_block_mask(mask_mod, batch, heads, queries, keys, **options):
        shapes.add((queries, keys))
        return flex_attention.create_block_mask(mask_mod, batch, heads, queries, keys, **options)

    masks.create_block_mask = create_block_mask
    status = cli.main()
    print(
        json.dumps(
            {"mask_shapes": len(shapes), "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}
        )
    )
    sys.exit(status)
