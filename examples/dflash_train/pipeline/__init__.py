"""A training run, from the outside in. Only this package knows about threads.

run (one invocation: checkpoints, signals, export) -> preflight (what can be refused early)
    -> steps (builds the parts, updates after each job) -> threads (targets feed drafters)
"""

from dflash_train.pipeline.threads import DRAFTER_REMEDIES, TARGET_REMEDIES, Pipeline
from dflash_train.pipeline.usage import Usage

__all__ = ["DRAFTER_REMEDIES", "TARGET_REMEDIES", "Pipeline", "Usage"]
