"""``dflash-train``, where the second process of torchrun gets one weight slightly wrong in step 3."""

import os
import sys

from dflash_train import cli
from dflash_train.optimiser import ShardedAdamW

if __name__ == "__main__":
    step = ShardedAdamW.step

    def drifting(optimiser, *arguments):
        norm = step(optimiser, *arguments)
        if os.environ["RANK"] == "1" and optimiser.updates == 3:
            optimiser.state("weights")["norm"][0] += 1e-6
        return norm

    ShardedAdamW.step = drifting
    sys.exit(cli.main())
