"""The ``dflash-train`` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from dflash_train.commands import check_data, evaluate, regenerate, train
from dflash_train.errors import UserError, printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="dflash-train", description="Train and evaluate DFlash speculative-decoding drafters."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (train, check_data, regenerate, evaluate):
        command.add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
