"""The update: AdamW or Muon over the drafters' devices, and the check that every device has received it."""

from dflash_train.optimiser.adamw import STATE_KINDS, ShardedAdamW, adamw_update, learning_rate, shards

__all__ = ["STATE_KINDS", "ShardedAdamW", "adamw_update", "learning_rate", "shards"]
