"""A trainer for DFlash speculative-decoding drafters: target threads feed drafter threads in one process."""

from dflash_train import _moved

_moved.keep_importable()
