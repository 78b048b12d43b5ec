"""Flags and output that the commands have in common."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dflash_train.config import TargetConfig, merge, shallow
from dflash_train.errors import UserError
from dflash_train.output.folder import RunFolder

if TYPE_CHECKING:
    import torch


def at_least(least: float, kind: Callable[[str], float] = int, most: float = 10**9) -> Callable[[str], float]:
    """An argparse type for a number within bounds."""

    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            bound = f"at most {most:,}" if value > most else f"at least {least}"
            raise argparse.ArgumentTypeError(f"must be {bound}, not {text}")
        return value

    return number


def add_target_arguments(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Without a `default` to speak of, the target must be given."""
    described = "a Hugging Face id, or the folder of a model or a LoRA adapter"
    described += f" (default: {default})" if default else ""
    parser.add_argument("--target", required=not default, metavar="ID_OR_DIR", help=described)
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that comes with the target"
    )
    parser.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja template, in place of the target's own"
    )
    add_template_arg(parser)


def target_settings(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags of `add_target_arguments` change in the table ``target``."""
    given = {
        "model": args.target,
        "trust_remote_code": args.trust_remote_code or None,
        "chat_template": args.chat_template,
    }
    return {key: value for key, value in given.items() if value is not None}


def target_of(args: argparse.Namespace, known: TargetConfig | None = None) -> TargetConfig:
    base = {"target": asdict(known)} if known else {}
    return TargetConfig(**merge(base, {"target": target_settings(args)}).get("target", {}))


def add_weights_argument(parser: argparse.ArgumentParser, **details: Any) -> None:
    parser.add_argument("--round-weights", action="store_true", help="count any weight but 0 as 1", **details)


def output_folder(text: str) -> Path:
    if text != text.encode(errors="replace").decode():
        raise UserError(f"--output {text!a} is not valid UTF-8, so safetensors could not write there")
    return Path(text)


def add_template_arg(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--template-arg",
        action="append",
        default=[],
        type=_assignment,
        metavar="NAME=VALUE",
        help="a variable for the chat template, such as enable_thinking=false; may be repeated",
    )


def add_column_arguments(parser: argparse.ArgumentParser) -> None:
    for part in ("question", "answer"):
        parser.add_argument(
            f"--{part}-column",
            metavar="KEY",
            help=f"the column or key of the {part}, if it is not a usual one",
        )


def add_run_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--run", dest="folder", type=Path, metavar="DIR", help="the output folder of `train`")
    parser.add_argument(
        "--checkpoint",
        metavar="STEP",
        help=f"a step, `latest`, `best`, or a checkpoint's folder (default: {default})",
    )


def run_and_checkpoint(args: argparse.Namespace) -> tuple[RunFolder, str | None]:
    """A checkpoint's folder, under either flag, also names its run."""
    for path in map(Path, filter(None, (args.checkpoint, args.folder))):
        if (path / "state.json").is_file():
            named = args.folder if args.folder not in (None, path) else None
            return RunFolder(named or path.resolve().parent.parent), str(path)
    if args.folder is None:
        raise UserError("give --run DIR, the output folder of `train`")
    return RunFolder(args.folder), args.checkpoint


def add_skip_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--skip-bad-records", action="store_true", help="count and report bad records instead of stopping"
    )


def add_device_arguments(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    if several:
        parser.add_argument(
            "--device",
            type=lambda text: ",".join(_device(name.strip()) for name in text.split(",")),
            metavar="LIST",
            help="such as cpu or cuda:0,cuda:1; each gets a copy of the target (default: every GPU)",
        )
    else:
        parser.add_argument(
            "--device", type=_device, help="cpu, cuda or cuda:N (default: cuda if there is one)"
        )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU, float32 on a CPU"
    )


def devices_and_dtype(args: argparse.Namespace) -> "tuple[list[torch.device], torch.dtype]":
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = args.device.split(",") if args.device else [f"cuda:{index}" for index in range(gpus)] or ["cpu"]
    devices = [torch.device(name) for name in names]
    for device in devices:
        if device.type == "cuda" and (device.index or 0) >= gpus:
            raise UserError(f"--device {device}: this machine has {gpus} CUDA device(s)")
    on_gpus = all(device.type == "cuda" for device in devices)
    return devices, getattr(torch, args.dtype or ("bfloat16" if on_gpus else "float32"))


def device_and_dtype(args: argparse.Namespace) -> "tuple[torch.device, torch.dtype]":
    import torch

    (device, *_), dtype = devices_and_dtype(args)
    return device if args.device else torch.device(device.type), dtype


def quiet_loading() -> None:
    """transformers' progress bars would fill a log file."""
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as enable_thinking=false, not {text!r}")
    try:
        # Python's spelling counts too: as a string, "False" would be true.
        return name, shallow(json.loads, value.lower() if value.lower() in ("true", "false") else value)
    except json.JSONDecodeError:
        return name, value
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{name}: {error}") from None


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device; use cpu, cuda or cuda:N")
    return text
