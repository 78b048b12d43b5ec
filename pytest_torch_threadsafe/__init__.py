"""The pytest plugin: `pytest --torch-threadsafe` runs the tests after `torch_threadsafe.install()`.

It stands outside the package, whose import loads torch, so that without the flag it costs nothing.
"""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--torch-threadsafe",
        action="store_true",
        help="call torch_threadsafe.install() before collecting tests",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("torch_threadsafe"):
        import torch_threadsafe

        torch_threadsafe.install()


def pytest_report_header(config: pytest.Config) -> str | None:
    if not config.getoption("torch_threadsafe"):
        return None
    import torch_threadsafe

    return f"torch_threadsafe {torch_threadsafe.__version__}: installed"
