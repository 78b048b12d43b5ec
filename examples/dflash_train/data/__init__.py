"""Training data: files of conversations in, token ids with loss masks out.

readers, tables (files -> JSON values) -> records, shapes, messages (values -> conversations, text or ids)
    -> templating, reasoning, template (conversations -> ids and masks) -> cache (on disk) -> dataset
    -> corpus (a run's training and held-out samples) -> schedule (each step's rows)

`rules` chooses between today's reading and `legacy`, that of release 0.1.
"""

from pathlib import Path

from dflash_train.data.cache import prepare
from dflash_train.data.dataset import Report, Sample, TokenDataset
from dflash_train.data.toy import synthetic

BUNDLED_TRAIN = Path(__file__).parent / "bundled" / "smollm2-train.jsonl"
BUNDLED_HELD_OUT = Path(__file__).parent / "bundled" / "smollm2-held-out.jsonl"

__all__ = ["BUNDLED_HELD_OUT", "BUNDLED_TRAIN", "Report", "Sample", "TokenDataset", "prepare", "synthetic"]
