"""Data sets on the Hugging Face Hub, named as OWNER/NAME[:CONFIG][@SPLIT]."""

import re
from pathlib import Path

from dflash_train.errors import UserError

_NAME = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[\w.+-]+))?(@(?P<split>[\w.]+))?")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|gz|parquet|arrow|csv|tsv|txt)", re.IGNORECASE)


def is_dataset_name(text: str, folder: Path = Path()) -> bool:
    """Whether `text` names a data set. What could be a path from `folder`, even a mistyped one, does not."""
    owner = text.partition("/")[0]
    return bool(_NAME.fullmatch(text)) and not _FILE_NAME.fullmatch(text) and not (folder / owner).exists()


def dataset_files(text: str) -> list[Path]:
    """The Arrow files in which `datasets` keeps the split. It downloads them if need be."""
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{text}: no such data file. To read it from the Hugging Face Hub, run `pip install datasets`"
        ) from None
    parts = _NAME.fullmatch(text)
    assert parts is not None
    try:
        dataset = datasets.load_dataset(parts["path"], parts["name"], split=parts["split"] or "train")
    except Exception as error:  # From the network, the Hub or any of the formats' libraries.
        raise UserError(
            f"{text}: no such data file, and it cannot be loaded from the Hub as OWNER/NAME[:CONFIG][@SPLIT] "
            f"({error})"
        ) from error
    return [Path(file["filename"]) for file in dataset.cache_files]
