"""What pytest's command line asks of difftest."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from ..flags import OPTIONS

_LOOKS_LIKE_A_SUITE = re.compile(rb"\[\s*(sweep|defaults)|^\W*(cases|include)\s*=", re.MULTILINE)


@dataclass
class Request:
    suites: list[str]
    impl: list[str]
    case: list[str]
    ledger: list[str]
    out: str | None = None
    device: str | None = None
    timeout: float | None = None
    compile_timeout: float | None = None
    shard: str | None = None
    compile_only: bool = False
    delay_seed: int | None = None
    resume: bool = False
    overwrite: bool = False
    explicit: bool = True  # False if the suites come from the project's `difftest_suites` alone


def add_to_pytest(parser: pytest.Parser) -> None:
    group = parser.getgroup(
        "difftest", "difftest (--difftest-X may be written --X, unless another plugin has --X)"
    )
    group.addoption("--difftest-suite", action="append", metavar="SUITE", help="a shipped suite, or a file")
    for name, settings in OPTIONS.items():
        group.addoption(f"--difftest-{name}", **settings)
    parser.addini("difftest_suites", "suites that run with the tests when pytest is given no path", "args")


def expand_short_flags(parser: pytest.Parser, args: list[str]) -> None:
    """Turn `--impl` into `--difftest-impl`. To register `--impl` would clash with a project's own."""
    flags = {f"--{name}" for name in (*OPTIONS, "suite")}
    if not any(arg.partition("=")[0] in flags for arg in args):
        return
    unclaimed = {arg.partition("=")[0] for arg in parser.parse_known_and_unknown_args(args)[1]} & flags
    args[:] = [f"--difftest-{arg[2:]}" if arg.partition("=")[0] in unclaimed else arg for arg in args]


def read_request(config: pytest.Config) -> Request | None:
    """None if this session has nothing to do with difftest. Takes the suite files out of `config.args`."""
    if config.option.help or config.option.version:
        return None
    given = {key: config.getoption(f"difftest_{key}") for key in (name.replace("-", "_") for name in OPTIONS)}
    suites = config.getoption("difftest_suite") or []
    selected = bool(suites or given["impl"] or given["case"] or given["resume"])
    bare = config.args_source != config.ArgsSource.ARGS
    files = [] if bare else [arg for arg in config.args if _is_suite(arg, selected)]
    configured = config.getini("difftest_suites") if bare else []
    if not (selected or files or configured):
        return None
    if (files or selected) and not given["impl"] and _impl_went_elsewhere(config):
        raise pytest.UsageError(
            "this project has its own --impl, so difftest never saw it. Use --difftest-impl."
        )
    if files or selected:
        config.args = [] if bare else [arg for arg in config.args if arg not in files]
    if not (files or suites or given["case"] or given["resume"]):
        suites = [str(config.rootpath / name) if name.endswith(".toml") else name for name in configured]
    given |= {key: given[key] or [] for key in ("impl", "case", "ledger")}
    return Request([*suites, *files], **given, explicit=selected or bool(files))


def _impl_went_elsewhere(config: pytest.Config) -> bool:
    return any(arg.partition("=")[0] == "--impl" for arg in config.invocation_params.args)


def _is_suite(argument: str, selected: bool) -> bool:
    path = Path(argument)
    if path.suffix.lower() != ".toml":
        return False
    if selected or not path.is_file():
        return selected
    return path.name != "pyproject.toml" and bool(
        _LOOKS_LIKE_A_SUITE.search(path.read_bytes().replace(b"\0", b""))
    )
