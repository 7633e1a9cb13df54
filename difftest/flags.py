"""The options that pytest and the commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .errors import UsageError, shown

_UNITS = {"h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(rf"(?:([0-9]{{1,9}}(?:\.[0-9]{{1,9}})?){unit})?" for unit in _UNITS))


def read_duration(text: str) -> float:
    """In seconds. A bare number is refused: it could as well mean minutes, or cases."""
    match = _DURATION.fullmatch(text)
    numbers = match.groups("0") if match else ()
    seconds = sum(float(number) * size for number, size in zip(numbers, _UNITS.values(), strict=False))
    if not seconds:
        raise UsageError(
            f"--for {shown(text)}: use a time above zero with its unit, such as 90s, 10m or 1h30m."
        )
    return seconds


def _is_whole(text: str, most: int) -> bool:
    return text.isdecimal() and len(text) < 100 and int(text) <= most


def check_workers(text: str | None) -> None:
    if text is not None and text != "auto" and not _is_whole(text, 1024):
        raise UsageError(f"-n {text}: use auto, or a number of workers up to 1024.")


def _seed(text: str) -> int:
    if not _is_whole(text, 2**31 - 1):
        raise ArgumentTypeError("use a whole number from 0 to 2^31 - 1")
    return int(text)


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ArgumentTypeError(f"{shown(text)} is not valid; use a number of seconds, such as 90") from None


_LIST = {"action": "append", "default": []}
OPTIONS: dict[str, dict[str, Any]] = {
    "impl": {
        **_LIST,
        "metavar": "[NAME=]IMPL",
        "help": "the kernel: FILE.py:FUNC, MODULE:FUNC, or a name from `difftest impls`; may be repeated. "
        "NAME= renames it in the results. Where it is optional, the default is all that can run here",
    },
    "case": {
        **_LIST,
        "metavar": "ID",
        "help": "a case to run; with no suite, only these run; may be repeated",
    },
    "out": {"metavar": "DIR", "help": "where the results go (default: a new folder in reports/)"},
    "device": {
        "choices": ("cpu", "cuda"),
        "help": "where kernels run (default: cuda if the machine has a GPU, unless "
        "CUDA_VISIBLE_DEVICES is empty)",
    },
    "timeout": {
        "type": _seconds,
        "metavar": "SECONDS",
        "help": "time allowed for one call of a kernel (default: 60)",
    },
    "compile-timeout": {
        "type": _seconds,
        "metavar": "SECONDS",
        "help": "time allowed for compiling within a call, for loading a kernel, and for checking a result "
        "(default: 600)",
    },
    "shard": {"metavar": "I/N", "help": "run every N-th case, from the I-th; I counts from 1"},
    "for": {
        "metavar": "DURATION",
        "help": "run for this long, such as 90s, 10m or 1h30m: the suite's cases, shuffled, and then new "
        "combinations and seeds drawn from its sweeps. The clock starts with the first case, no case runs "
        "twice, and those in flight finish",
    },
    "seed": {
        "type": _seed,
        "metavar": "N",
        "help": "chooses the cases of --for (default: a fresh seed, which is printed) and of the suite auto "
        "(default: 0). One seed gives one sequence with any -n, and its shards share no case",
    },
    "ledger": {**_LIST, "metavar": "FILE", "help": "a file of known failures (xfail); may be repeated"},
    "compile-only": {
        "action": "store_true",
        "help": "build kernels that declare arch, and fill the cache; run nothing, and use no GPU",
    },
    "delay-seed": {
        "type": _seed,
        "metavar": "N",
        "help": "delay the warps and MMAs of emulated kernels at random, from this seed, to expose a missing "
        "wait (default: 0, off)",
    },
    "emulate": {
        "action": "store_true",
        "help": "on Blackwell, also run each sm_100a kernel emulated, for its hazards",
    },
    "strict-hazards": {
        "action": "store_true",
        "help": "fail an emulated kernel on a hazard that is otherwise a warning",
    },
    "save-tensors": {
        "action": "store_true",
        "help": "save each wrong result's inputs, output, reference and bound as safetensors",
    },
    "resume": {
        "action": "store_true",
        "help": "run what is missing from the run in --out, or from the latest in reports/",
    },
    "overwrite": {"action": "store_true", "help": "replace the results that are in --out"},
}


# Those that say how to call a kernel, which every command that runs one takes.
CALL_OPTIONS = ("device", "timeout", "compile-timeout", "delay-seed", "strict-hazards")


def add_options(parser: ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{name}", **OPTIONS[name])


def add_suites(parser: ArgumentParser, default: str) -> None:
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"a shipped suite or FILE.toml (default: {default})"
    )


def as_words(arguments: Namespace, names: Iterable[str], prefix: str = "--") -> Iterator[str]:
    """Yield those of these options that were given, for another command line."""
    for name in names:
        value = getattr(arguments, name.replace("-", "_"))
        if value is True:
            yield prefix + name
        elif value is not None and value is not False:
            yield from (f"{prefix}{name}={item}" for item in (value if isinstance(value, list) else [value]))


@dataclass
class Request:
    """What a user asks of a sweep."""

    suites: list[str]
    impl: list[str]
    case: list[str]
    ledger: list[str]
    out: str | None = None
    device: str | None = None
    timeout: float | None = None
    compile_timeout: float | None = None
    shard: str | None = None
    duration: str | None = None  # --for
    seed: int | None = None
    compile_only: bool = False
    delay_seed: int | None = None
    emulate: bool = False
    strict_hazards: bool = False
    resume: bool = False
    overwrite: bool = False
    save_tensors: bool = False
    interactive: bool = False  # -s
    explicit: bool = True  # False if only the project's configuration asks for a sweep
