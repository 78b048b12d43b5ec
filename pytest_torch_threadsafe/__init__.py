"""The pytest plugin: `--torch-threadsafe` calls `install()`, and `--find-races` also turns the finder on.

It stands outside the package, whose import loads torch, so that without the flags it costs nothing.
"""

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


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """The finder follows only the locks that are made after it has begun, so it precedes conftest.py."""
    if early_config.known_args_namespace.find_races:
        _find_races(early_config)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("find_races") and _RACES not in config.stash:  # A conftest.py has loaded the plugin.
        _find_races(config)
    elif config.getoption("torch_threadsafe"):
        import torch_threadsafe

        torch_threadsafe.install()


def _find_races(config: pytest.Config) -> None:
    from torch_threadsafe import install
    from torch_threadsafe._finder.tracing import finding_races, print_race

    install()
    config.add_cleanup((stack := ExitStack()).close)
    config.stash[_RACES] = stack.enter_context(finding_races(print_race))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if (races := item.config.stash.get(_RACES, [])) and report.passed:
        report.outcome, report.longrepr = "failed", "\n".join(races)
    races.clear()
    return report


def pytest_report_header(config: pytest.Config) -> str | None:
    if not (config.getoption("torch_threadsafe") or config.getoption("find_races")):
        return None
    import torch_threadsafe

    finder = ", finding races" if config.getoption("find_races") else ""
    return f"torch_threadsafe {torch_threadsafe.__version__}: installed{finder}"
