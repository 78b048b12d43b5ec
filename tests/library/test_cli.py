import json
import os
import subprocess
import sys

import pytest
import torch

from torch_threadsafe import __version__
from torch_threadsafe.__main__ import main
from torch_threadsafe._patch import PATCHES

PROGRAM = """
import sys, neighbour, torch_threadsafe
print(__name__, sys.argv[1:], torch_threadsafe.status()["tracing"].state)
sys.exit(3)
"""


def cli(*arguments, **options):
    command = [sys.executable, "-m", "torch_threadsafe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


@pytest.mark.parametrize("as_module", [False, True])
def test_run_installs_and_passes_arguments_and_exit_code(tmp_path, as_module):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    program = ["-m", "program"] if as_module else [tmp_path / "program.py"]
    done = cli("run", *program, "-m", "--help", "--", "x", cwd=tmp_path if as_module else None)
    assert (done.returncode, done.stdout) == (3, "__main__ ['-m', '--help', '--', 'x'] applied\n"), (
        done.stderr
    )


@pytest.mark.parametrize(
    ("arguments", "skip", "message"),
    [
        (["run"], "", "give a script"),
        (["run", "absent.py"], "", "no such script: 'absent.py'"),
        (["status"], "typo", "unknown patch 'typo' in TORCH_THREADSAFE_SKIP"),
    ],
)
def test_bad_input_names_its_cause(arguments, skip, message, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_THREADSAFE_SKIP", skip)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_status_reports_versions_and_every_patch():
    done = cli("status", "--json", env=os.environ | {"TORCH_THREADSAFE_SKIP": "stance"})
    report = json.loads(done.stdout)
    assert (report["versions"]["torch"], report["versions"]["torch_threadsafe"]) == (
        torch.__version__,
        __version__,
    )
    states = {patch["name"]: patch["state"] for patch in report["patches"]}
    assert list(states) == list(PATCHES)
    assert (states["stance"], states["config"]) == ("skipped", "applied")
    assert "unsupported" not in states.values()
    assert "ThreadSafetyWarning" not in done.stderr


def test_check_shows_stock_beside_patched_and_fails_if_a_race_remains():
    done = cli("check", env=os.environ | {"TORCH_THREADSAFE_SKIP": "forward_ad"})
    rows = {line[8:60].strip(): line[60:].split() for line in done.stdout.splitlines() if "/" in line[:5]}
    assert rows.pop("Two calls of jvp") == ["FAILS", "FAILS"]
    assert rows["Twelve first callers of one function"] == ["FAILS", "ok"]
    assert {patched for _, patched in rows.values()} == {"ok"}
    assert done.returncode == 1
