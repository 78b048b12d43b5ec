"""Which files a name stands for: itself, those in a folder, or those of a Hub data set."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from dflash_train import hub
from dflash_train.errors import UserError

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# A folder stands for its files of the first of these kinds that it has. The others are often notes.
_KINDS = (
    (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz", ".parquet"),
    (".csv", ".tsv", ".csv.gz", ".tsv.gz"),
    (".txt", ".txt.gz"),
)


def find_files(files: Files, *, saved_sets: bool = True) -> list[Path]:
    """The given files in order, with each folder or Hub data set replaced by its data files.

    With `saved_sets`, a folder from `save_to_disk` of `datasets` stands for its Arrow files.
    """
    found = []
    for name in [files] if isinstance(files, str | os.PathLike) else files:
        path = Path(name).expanduser()
        if isinstance(name, str) and hub.is_dataset_name(name):
            found += hub.dataset_files(name)
        elif path.is_dir():
            if not (kinds := _files_by_kind(path, saved_sets)):
                raise UserError(f"{path}: the folder has no data files (JSON, Parquet, CSV or text)")
            found += kinds[0]
        elif path.is_file():
            found.append(path)
        elif path.exists():
            raise UserError(f"{path}: not a regular file; save the stream to a file first")
        else:
            raise UserError(f"{path}: no such data file")
    if not found:
        raise UserError("no data files were given")
    return found


def notes_on_folders(names: Iterable[str | os.PathLike[str]]) -> list[str]:
    """A line for each given folder with files that could be data, but that `find_files` leaves out."""
    folders = [path for name in names if (path := Path(name).expanduser()).is_dir()]
    return [
        f"Passed over {len(others):,} CSV or text file(s), such as {others[0]}. To read them, name them."
        for folder in folders
        if (others := [file for kind in _files_by_kind(folder, True)[1:] for file in kind])
    ]


def _files_by_kind(folder: Path, saved_sets: bool) -> list[list[Path]]:
    visible = [
        file
        for file in sorted(folder.rglob("*"))
        if not file.is_dir() and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    ]
    marked = {file.parent for file in visible if saved_sets and _marks_saved_set(file)}
    saved = [file for root in marked if marked.isdisjoint(root.parents) for file in _saved_files(root)]
    loose = [file for file in visible if marked.isdisjoint(file.parents)]
    first, *others = ([file for file in loose if file.name.lower().endswith(kind)] for kind in _KINDS)
    return list(filter(None, [sorted(first + saved), *others]))


def _marks_saved_set(file: Path) -> bool:
    return file.name == "dataset_dict.json" or (
        file.name == "state.json" and file.with_name("dataset_info.json").exists()
    )


def _saved_files(folder: Path) -> list[Path]:
    """Of several splits, those of `train`."""
    try:
        if (listing := folder / "dataset_dict.json").exists():
            splits = json.loads(listing.read_bytes())["splits"]
            if "train" not in splits and len(splits) != 1:
                raise UserError(f"{folder} has no split 'train'; name the folder of one of {splits}")
            folder /= "train" if "train" in splits else splits[0]
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"{folder}: not a whole data set from save_to_disk ({error!r})") from error
