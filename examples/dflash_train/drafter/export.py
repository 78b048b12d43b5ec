"""The published drafter folder: ``config.json`` and ``model.safetensors``."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash_train.drafter.config import DrafterConfig
from dflash_train.drafter.model import Drafter, from_published, to_published
from dflash_train.errors import UserError
from dflash_train.files import atomic_folder, write_json


def save_drafter(
    folder: Path,
    config: DrafterConfig,
    weights: Mapping[str, Tensor],
    dtype: torch.dtype = torch.bfloat16,
    extras: Mapping[str, str] | None = None,
) -> None:
    """Write `weights` (named as `Drafter.named_parameters` names them), replacing `folder` as a whole.

    `extras` are the texts of other files for it, by name.
    """
    tensors = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in to_published(weights).items()}
    with atomic_folder(folder) as staging:
        write_json(staging / "config.json", config.to_published(str(dtype).removeprefix("torch.")))
        save_file(tensors, staging / "model.safetensors", metadata={"format": "pt"})
        for name, text in (extras or {}).items():
            (staging / name).write_text(text, "utf-8", "backslashreplace")


def load_config(folder: Path) -> DrafterConfig:
    if (extra := folder / "mask_embedding.pt").exists():
        raise UserError(
            f"{extra} is not supported: vLLM would embed the mask with it, and dflash-train with the target"
        )
    path = folder / "config.json"
    try:
        published = json.loads(path.read_bytes())
        if not isinstance(published, dict):
            raise UserError("it does not hold a JSON object")
        return DrafterConfig.from_published(published)
    except (OSError, ValueError, UserError) as error:
        raise UserError(f"cannot read the drafter's config {path}: {error}") from error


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
