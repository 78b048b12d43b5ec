"""Flags and output that `check-data`, `regenerate` and `eval` have in common."""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dflash_train.errors import UserError, printable

if TYPE_CHECKING:
    import torch


def at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    """An argparse type for a finite number with a lower bound."""

    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return value

    return number


def add_template_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, metavar="ID_OR_DIR", help="a Hugging Face id or a folder")
    parser.add_argument(
        "--template-arg",
        action="append",
        default=[],
        type=_assignment,
        metavar="NAME=VALUE",
        help="a variable for the chat template, such as enable_thinking=false; may be repeated",
    )


def add_skip_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--skip-bad-records", action="store_true", help="count and report bad records instead of stopping"
    )


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, help="cpu, cuda or cuda:N (default: cuda if there is one)")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on a GPU, float32 on a CPU"
    )


def device_and_dtype(args: argparse.Namespace) -> "tuple[torch.device, torch.dtype]":
    import torch

    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"--device {device}: this machine has {torch.cuda.device_count()} CUDA device(s)")
    return device, getattr(torch, args.dtype or ("bfloat16" if device.type == "cuda" else "float32"))


def tell(lines: Iterable[str]) -> None:
    """Writes to standard error, which leaves standard output to the result."""
    for line in lines:
        print(printable(line), file=sys.stderr)


@contextmanager
def progress_bar(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields a function that takes `completed`, `advance` or `description`. Silent unless on a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn

    columns: list[Any] = [SpinnerColumn(), "{task.description}"]
    if total is not None:
        columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(description, total=total)
        yield lambda **changes: progress.update(task, **changes)


@contextmanager
def out_of_memory(advice: str) -> Iterator[None]:
    import torch

    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"the device ran out of memory; {advice}") from error


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as enable_thinking=false, not {text!r}")
    try:
        # Python's spelling counts too: as a string, "False" would be true.
        return name, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return name, value


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device; use cpu, cuda or cuda:N")
    return text
