"""The pytest plugin: `--torch-threadsafe` calls `install()`, and `--find-races` also turns the finder on.

It stands outside the package, whose import loads torch, so that without the flags it costs nothing.
"""

import sys
from collections.abc import Generator
from contextlib import ExitStack

import pytest

_RACES = pytest.StashKey[list[str]]()  # those that have not failed a test yet


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--torch-threadsafe",
        action="store_true",
        help="call torch_threadsafe.install() before collecting tests",
    )
    parser.addoption(
        "--find-races",
        action="store_true",
        help="the same, and fail each test in which threads race on a model's state",
    )


def _is_on(config: pytest.Config) -> bool:
    return bool(config.getoption("torch_threadsafe") or config.getoption("find_races"))


def pytest_configure(config: pytest.Config) -> None:
    races = config.stash[_RACES] = []
    if _is_on(config):
        import torch_threadsafe

        torch_threadsafe.install()
    if config.getoption("find_races"):
        from torch_threadsafe._finder.tracing import finding_races

        def report(text: str) -> None:
            races.append(text)
            print(f"torch_threadsafe: {text}", file=sys.stderr, flush=True)

        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(finding_races(report))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (races := item.config.stash[_RACES]) and report.passed:
        report.outcome, report.longrepr = "failed", "\n".join(races)
    races.clear()
    return report


def pytest_report_header(config: pytest.Config) -> str | None:
    if not _is_on(config):
        return None
    import torch_threadsafe

    finder = ", finding races" if config.getoption("find_races") else ""
    return f"torch_threadsafe {torch_threadsafe.__version__}: installed{finder}"
