"""The ``dflash-train`` command."""

import argparse
import atexit
import gc
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from dflash_train.errors import UserError, printable


def _without_secrets(message: str) -> str:
    """A URL that was given in the wrong place is repeated without its password and its query."""
    message = re.sub(r"(\bhttps?:/+)\S*@", r"\1***@", message)
    return printable(re.sub(r"(\bhttps?:/[^\s?]*\?)\S+", r"\1***", message))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(_without_secrets(message))


class _Version(argparse.Action):
    """Imports the library, which holds the distribution's version, only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:  # type: ignore[override]
        import torch_threadsafe
        from dflash_train.display import show_result

        show_result(f"{parser.prog} {torch_threadsafe.__version__}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    from dflash_train.commands import check_data, evaluate, export, plan, regenerate, train

    parser = _Parser(
        prog="dflash-train", description="Train and evaluate DFlash speculative-decoding drafters."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (train, plan, check_data, regenerate, evaluate, export):
        command.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115 - it was closed, and stays so
    atexit.register(gc.freeze)  # Or Python would search all of torch for garbage as it exits, for seconds.
    try:
        args = _parser().parse_args(argv)
        return int(args.run(args))
    except (UserError, PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        print(f"error: {_without_secrets(str(error))}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f'error: {error}; install the trainer with `pip install ".[dflash]"`', file=sys.stderr)
        return 1
    except BrokenPipeError:  # As from `| head`.
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
