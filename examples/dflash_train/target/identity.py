"""Telling one target's weights from another's, wherever they are kept and however they are sharded."""

import hashlib
import json
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from dflash_train.config import TargetConfig
from dflash_train.errors import UserError
from dflash_train.files import file_checksum


def weights_digest(target: TargetConfig) -> str | None:
    """Reads every weight once. None for a random target, and for one that loading will refuse anyway."""
    if target.model is None:
        return None
    checksums = {}
    try:
        for path in _weight_files(target.model):
            if path.suffix != ".safetensors":
                checksums[path.name] = file_checksum(path)
                continue
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 - it is no mapping
                    checksums[name] = zlib.crc32(
                        file.get_tensor(name).flatten().view(torch.uint8).numpy().data
                    )
    except (OSError, ValueError, LookupError, SafetensorError) as error:
        raise UserError(f"cannot load the weights of the target {target.model}: {error}") from error
    return (
        hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:32] if checksums else None
    )


def _weight_files(model: str) -> list[Path]:
    """Those that `from_pretrained` would read. They are downloaded if need be."""

    def find(name: str) -> str | None:
        found: str | None = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
        return found

    for name in ("model.safetensors", "pytorch_model.bin"):
        if whole := find(name):
            return [Path(whole)]
        if index := find(f"{name}.index.json"):
            shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
            return [Path(find(shard) or Path(index).with_name(shard)) for shard in sorted(shards)]
    return []
