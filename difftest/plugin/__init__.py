"""The pytest plugin. It stays out of the way unless a suite or an implementation is named."""

from collections.abc import Generator

import pytest

from . import options


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to_pytest(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> Generator[None, None, None]:
    yield
    options.expand_short_flags(parser, args)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    # Before xdist's own hook, which asks how many workers to start.
    if (request := options.read_request(config)) is not None:
        from .activate import activate

        activate(config, request)
    return (yield)
