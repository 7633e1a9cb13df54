"""The options that pytest and `difftest run` share, and what a command line asks for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest

OPTIONS: dict[str, dict[str, Any]] = {
    "impl": {
        "action": "append",
        "metavar": "[NAME=]IMPL",
        "help": "a name from `difftest impls`, FILE.py:FUNC or MODULE:FUNC; may be repeated "
        "(default: all that can run here)",
    },
    "case": {"action": "append", "metavar": "ID", "help": "run the case with this id; may be repeated"},
    "out": {"metavar": "DIR", "help": "where the results go (default: a new folder in reports/)"},
    "device": {"choices": ("cpu", "cuda"), "help": "default: cuda if torch sees a GPU"},
    "timeout": {"type": float, "metavar": "SECONDS", "help": "for one call of a kernel (default: 60)"},
    "compile-timeout": {
        "type": float,
        "metavar": "SECONDS",
        "help": "for compiling within a call, and for loading and judging (default: 600)",
    },
    "shard": {"metavar": "I/N", "help": "run the I-th of N parts, counting from 1"},
    "ledger": {"action": "append", "metavar": "FILE", "help": "your own known failures; may be repeated"},
    "resume": {"action": "store_true", "help": "complete the run in --out, or the latest in reports/"},
    "overwrite": {"action": "store_true", "help": "replace the results that are in --out"},
}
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
    if files or selected:
        config.args = [] if bare else [arg for arg in config.args if arg not in files]
    if not (files or suites or given["case"] or given["resume"]):
        suites = [str(config.rootpath / name) if name.endswith(".toml") else name for name in configured]
    given |= {key: given[key] or [] for key in ("impl", "case", "ledger")}
    return Request([*suites, *files], **given, explicit=selected or bool(files))


def _is_suite(argument: str, selected: bool) -> bool:
    path = Path(argument)
    if path.suffix.lower() != ".toml":
        return False
    if selected or not path.is_file():
        return selected
    return path.name != "pyproject.toml" and bool(
        _LOOKS_LIKE_A_SUITE.search(path.read_bytes().replace(b"\0", b""))
    )
