"""Telling one target from another by its content, wherever it is kept and however it is sharded."""

import hashlib
import json
import zlib
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers import PretrainedConfig
from transformers.utils import cached_file

from dflash_train.config import TargetConfig
from dflash_train.errors import UserError
from dflash_train.files import file_checksum
from dflash_train.target.loading import adapter_settings, base_model, load_config

# Fields of a config that change no state of the model.
_INCIDENTAL = {
    "_name_or_path", "_commit_hash", "transformers_version", "architectures", "auto_map", "dtype",
    "torch_dtype", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id",
}  # fmt: skip
_ADAPTER_SCALES = ("lora_alpha", "alpha_pattern", "use_rslora")


class Identity(NamedTuple):
    """What is not known is None."""

    weights: str | None = None
    #: As the target's own file has it, so that a new transformers does not make it another.
    config: dict[str, Any] | None = None


def identify(target: TargetConfig, *, with_weights: bool = True) -> Identity:
    if target.model is None:
        return Identity()
    config = _essential(PretrainedConfig.get_config_dict(base_model(target))[0])
    return Identity(weights_digest(target) if with_weights else None, config)


def difference(earlier: Identity, now: Identity, target: TargetConfig) -> str | None:
    """How `target`, which is `now`, is known to differ from an `earlier` one."""
    if earlier.weights and now.weights and earlier.weights != now.weights:
        return "its weights are not those that it had"
    if not (earlier.config and now.config) or earlier.config == now.config:
        return None
    before, after = earlier.config, now.config
    if before.get("model_type") == after.get("model_type"):  # Saving it again may have spelt it another way.
        kind = type(load_config(target))
        before, after = (_essential(kind.from_dict(deepcopy(config)).to_dict()) for config in (before, after))
    changed = sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))
    return f"its config has another {', '.join(changed)}" if changed else None


def _essential(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _essential(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _INCIDENTAL
    }


def weights_digest(target: TargetConfig) -> str | None:
    """Reads every weight once. None for a random target, and for one that loading will refuse anyway."""
    if target.model is None:
        return None
    adapter = adapter_settings(target)
    checksums: dict[str, Any] = {name: adapter.get(name) for name in _ADAPTER_SCALES} if adapter else {}
    try:
        for path in [*_weight_files(base_model(target)), *Path(target.model).glob("adapter_model.*")]:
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
