"""What pytest's command line asks of difftest."""

import os
import re
from argparse import SUPPRESS
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from ..adapter.registry import split_alias
from ..errors import UsageError
from ..flags import OPTIONS, Request
from ..spec.files import MAX_NAME

_LOOKS_LIKE_A_SUITE = re.compile(rb"\[\s*(sweep|defaults)|^\W*(cases|include)\s*=", re.MULTILINE)
_SELECTING = ("suite", "impl", "case", "resume")


@contextmanager
def as_pytest_error(place: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(f"{place}: {error}" if place else str(error)) from None


def add_to_pytest(parser: pytest.Parser) -> None:
    group = parser.getgroup(
        "difftest", "difftest (--difftest-X may be written --X, unless another plugin has --X)"
    )
    group.addoption("--difftest-suite", action="append", metavar="SUITE", help="a shipped suite, or a file")
    for name, settings in OPTIONS.items():
        group.addoption(f"--difftest-{name}", **settings)
    # From `difftest run`, which loads no plugin or conftest file that could hook into a case.
    group.addoption("--difftest-bare", action="store_true", help=SUPPRESS)
    group.addoption("--difftest-terminal", action="store_true", help=SUPPRESS)
    parser.addini("difftest_suites", "suites that run with the tests when pytest is given no path", "args")
    parser.addini("difftest_impls", "the implementations to check when no --impl is given", "args")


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
    given["duration"] = given.pop("for")
    drawing = given["duration"] is not None or given["seed"] is not None
    selected = bool(suites or given["impl"] or given["case"] or given["resume"] or drawing)
    bare = config.args_source != config.ArgsSource.ARGS
    files = [] if bare else [arg for arg in config.args if _is_suite(arg, selected)]
    configured = config.getini("difftest_suites")
    impls = [_from_root(argument, config.rootpath) for argument in config.getini("difftest_impls")]
    no_path_typed = bare or not set(config.args) & set(map(str, config.invocation_params.args))
    if not (selected or files or (no_path_typed and (configured or impls))):
        return None
    if (files or selected) and not given["impl"] and _was_typed(config, "--impl"):
        raise pytest.UsageError(
            "this project has its own --impl, so difftest never saw it. Use --difftest-impl."
        )
    # What `addopts` selects runs beside the project's tests. What is typed runs in their place.
    typed = _was_typed(config, *_spellings(_SELECTING))
    explicit = bool(files or (selected and typed) or drawing)
    if explicit:
        config.args = [] if bare else [arg for arg in config.args if arg not in files]
    if not config.args and hasattr(config.option, "benchmark_disable"):
        config.option.benchmark_disable = True  # Or else pytest-benchmark warns of xdist, in each worker.
    if given["impl"] and not _was_typed(config, *_spellings(["impl"])):
        addopts = " ".join(config.getini("addopts"))
        given["impl"] = [_from_root(x, config.rootpath) if x in addopts else x for x in given["impl"]]
    elif not (given["impl"] or given["resume"]):
        given["impl"] = impls
    if getattr(config.option, "dist", None) == "each":
        raise pytest.UsageError("--dist each would give each case several results. Use another --dist.")
    if given["duration"] is not None:
        _check_drawing(config)
    if not (files or suites or given["case"] or given["resume"]):
        suites = [str(config.rootpath / name) if name.endswith(".toml") else name for name in configured]
    return Request([*suites, *files], **given, interactive=_has_terminal(config), explicit=explicit)


def hide_paths(config: pytest.Config) -> None:
    """Join our arguments to their flags. xdist refuses to send another machine a word that is a path here."""
    valued = [name for name, settings in OPTIONS.items() if settings.get("action") != "store_true"]
    flags = _spellings([*valued, "suite"])
    words: list[str] = []
    for word in map(str, config.invocation_params.args):
        if words and words[-1] in flags:
            words[-1] += f"={word}"
        elif word in config.option.file_or_dir and word not in config.args:
            words.append(f"--difftest-suite={word}")
        else:
            words.append(word)
    config.invocation_params = replace(config.invocation_params, args=tuple(words))


def _has_terminal(config: pytest.Config) -> bool:
    """Whether `-s` was given, and xdist is off. `difftest run` always turns pytest's own capture off."""
    if config.getoption("difftest_bare"):
        return bool(config.getoption("difftest_terminal"))
    alone = not (
        hasattr(config, "workerinput") or any(vars(config.option).get(key) for key in ("numprocesses", "tx"))
    )
    return alone and config.getoption("capture", None) == "no"


def _from_root(argument: str, root: Path) -> str:
    """An implementation in the project's configuration, with its file named from pytest's root folder."""
    with as_pytest_error("difftest_impls"):
        name, target = split_alias(argument, lambda file: os.path.isfile(root / file))
    file, _, function = target.rpartition(":")
    if not file.endswith(".py") or root == Path.cwd() or not os.path.isfile(root / file):
        return argument
    return f"{name}{'=' * bool(name)}{root / file}:{function}"


def _spellings(names: Iterable[str]) -> set[str]:
    return {f"--{prefix}{name}" for name in names for prefix in ("", "difftest-")}


def _was_typed(config: pytest.Config, *flags: str) -> bool:
    return any(arg.partition("=")[0] in flags for arg in config.invocation_params.args)


def _check_drawing(config: pytest.Config) -> None:
    """pytest selects among the items that it collected, and the cases of --for come later."""
    option = vars(config.option)
    for flag, given in {
        "-k": option.get("keyword"),
        "--lf": option.get("lf"),
        "--ff": option.get("failedfirst"),
        "--stepwise": option.get("stepwise") or option.get("stepwise_skip") or option.get("stepwise_reset"),
        "--deselect": any(node.startswith("difftest::") for node in option.get("deselect") or ()),
        "--collect-only": option.get("collectonly"),
        "--setup-only": option.get("setuponly") or option.get("setupplan"),
    }.items():
        if given:
            raise pytest.UsageError(
                f"{flag} needs a fixed list of cases, and --for draws them as it goes. Leave one out. "
                "To draw from fewer cases, name them with --case or in a suite file."
            )
    if config.args:
        raise pytest.UsageError(f"--for runs only suites, and {config.args[0]} is none. Run it separately.")
    if option["difftest_seed"] is None and _was_typed(config, "--seed"):
        raise pytest.UsageError(
            "this project has its own --seed, so difftest never saw it. Use --difftest-seed."
        )


def _is_suite(argument: str, selected: bool) -> bool:
    path = Path(argument)
    if path.suffix.lower() != ".toml":
        return False
    if selected or not os.path.isfile(path):
        return selected or len(os.fsencode(path.name)) > MAX_NAME  # pytest would not survive such a name.
    with path.open("rb") as file:
        start = file.read(2**20).replace(b"\0", b"")
    return path.name != "pyproject.toml" and bool(_LOOKS_LIKE_A_SUITE.search(start))
