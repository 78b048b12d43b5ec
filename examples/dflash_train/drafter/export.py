"""The published drafter folder: ``config.json`` and ``model.safetensors``."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash_train.drafter.config import DrafterConfig, unread_fields
from dflash_train.drafter.model import Drafter, from_published, to_published
from dflash_train.errors import UserError
from dflash_train.files import write_json


def save_drafter(
    folder: Path, config: DrafterConfig, weights: Mapping[str, Tensor], dtype: torch.dtype = torch.bfloat16
) -> None:
    """Write `weights`, which are named as `Drafter.named_parameters` names them."""
    tensors = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in to_published(weights).items()}
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config.to_published(str(dtype).removeprefix("torch.")))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def load_config(folder: Path, on_unread: Callable[[str], None] = lambda names: None) -> DrafterConfig:
    """`on_unread` gets the names of any fields that are lost here, and that a server might act on."""
    if (extra := folder / "mask_embedding.pt").exists():
        raise UserError(
            f"{extra} is not supported: vLLM would embed the mask with it, and dflash-train with the target"
        )
    path = folder / "config.json"
    try:
        published = json.loads(path.read_bytes())
        if not isinstance(published, dict):
            raise UserError("it does not hold a JSON object")
        config, unread = DrafterConfig.from_published(published), unread_fields(published)
    except (OSError, ValueError, TypeError, RecursionError, UserError) as error:
        raise UserError(f"cannot read the drafter's config {path}: {error}") from error
    if unread:
        on_unread(", ".join(unread))
    return config


def load_weights(folder: Path, config: DrafterConfig) -> dict[str, Tensor]:
    shards = sorted(folder.glob("model-*-of-*.safetensors"))
    path = folder / "model.safetensors"
    try:
        files = [path] if path.exists() or not shards else shards
        found = {name: tensor for file in files for name, tensor in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot read the drafter's weights {path}: {error}") from error
    expected = to_published(dict(Drafter(config).named_parameters()))
    for name in sorted(expected.keys() | found.keys()):
        if name not in found:
            raise UserError(f"{path} lacks the tensor {name}")
        if name not in expected:
            raise UserError(f"{path} holds {name}, which is no part of a DFlash drafter of this shape")
        if found[name].shape != expected[name].shape:
            raise UserError(
                f"{path}: {name} has shape {list(found[name].shape)}, "
                f"but config.json implies {list(expected[name].shape)}"
            )
    return from_published(config, found)


def load_drafter(
    folder: Path, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Drafter:
    config = load_config(folder)
    return Drafter(config, load_weights(folder, config)).to(device, dtype)
