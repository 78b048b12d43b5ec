"""Training data: files of conversations in, token ids with loss masks out.

readers (files -> JSON values) -> records (values -> conversations or ids)
    -> templating (conversations -> ids and masks) -> cache (on disk) -> dataset
    -> corpus (a run's training and held-out samples) -> schedule (each step's rows)
"""

from pathlib import Path

from dflash_train.data.cache import prepare
from dflash_train.data.dataset import Report, Sample, TokenDataset
from dflash_train.data.toy import synthetic

BUNDLED_TRAIN = Path(__file__).parent / "bundled" / "smollm2-train.jsonl"
BUNDLED_HELD_OUT = Path(__file__).parent / "bundled" / "smollm2-held-out.jsonl"

__all__ = ["BUNDLED_HELD_OUT", "BUNDLED_TRAIN", "Report", "Sample", "TokenDataset", "prepare", "synthetic"]
