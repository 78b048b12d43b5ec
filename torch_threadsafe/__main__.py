"""python -m torch_threadsafe {run,status,check}"""

import argparse
import os
import runpy
import sys
import threading

from . import PatchError, install

RACES_FOUND = 66  # as with Go's and LLVM's race detectors


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m torch_threadsafe",
        description="Makes PyTorch's compile stack safe to use from threads.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="install, then run a script or module unchanged",
        usage="%(prog)s [-h] [--strict] [--find-races] (SCRIPT | -m MODULE) [ARGUMENT ...]",
    )
    run.add_argument("--strict", action="store_true", help="stop if a patch does not recognise this torch")
    run.add_argument("--find-races", action="store_true", help="report races on the program's own state")
    run.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    run.add_argument("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    status = commands.add_parser("status", help="print versions and the state of every patch")
    status.add_argument("--json", action="store_true", help="as one JSON object")
    status.add_argument("--steps", action="store_true", help="also each step, and what it touches")
    status.add_argument("--strict", action="store_true", help="exit with 1 if a patch is unsupported")
    commands.add_parser("check", help="provoke the main races, without and with the patches")
    args = parser.parse_args(argv)

    if args.command == "run":
        program = args.program[1:] if args.program[:1] == ["--"] else args.program
        if not program:
            run.error("give a script, or -m and a module")
        if not args.module and not os.path.exists(program[0]):
            run.error(f"no such script: {program[0]!r}")
    try:
        install(strict=args.command == "run" and args.strict)
    except (ValueError, PatchError) as error:
        parser.exit(2, f"torch_threadsafe: {error}\n")

    if args.command == "run":
        if args.find_races:
            return _find_races(program, as_module=args.module)
        _run(program, as_module=args.module)
        return 0
    if args.command == "status":
        from ._report import print_report

        recognised = print_report(as_json=args.json, with_steps=args.steps)
        return int(args.strict and not recognised)
    from ._check.table import check

    return check()


def _run(program: list[str], as_module: bool) -> None:
    sys.argv = program
    if as_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:  # as `python script.py` does, in place of the working directory
        sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
    runpy.run_path(program[0], run_name="__main__")


def _find_races(program: list[str], as_module: bool) -> int:
    from ._finder.tracing import finding_races, print_race

    with finding_races(print_race) as races:
        try:
            _run(program, as_module)
        except SystemExit as end:
            if end.code:
                raise
        threading._shutdown()  # type: ignore[attr-defined]  # Its threads can outlive its last line.
    if races:
        print(f"torch_threadsafe: races found: {len(races)}", file=sys.stderr)
    return RACES_FOUND if races else 0


if __name__ == "__main__":
    sys.exit(main())
