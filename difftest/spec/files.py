"""Reading the TOML files of suites and known failures, and checking the paths that they name."""

import codecs
import os
import re
import stat
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from ..errors import UsageError, explain, shown, suggest

MAX_BYTES = 2**27  # room for a million ids
MAX_DEPTH = 16
MAX_WORD = 256  # A number of this length fits a float, even in hex.
MAX_NAME, MAX_PATH = 255, 4095  # bytes, on Linux
MAX_FOLDERS = 500  # `Path.mkdir` recurses once for each

# Each closing quote is optional, so that an unclosed string is scanned once.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]+|\\.|"(?!""))*"{0,5}|"(?:[^"\\\n]+|\\.)*"?|'
    r"'''(?:[^']+|'(?!''))*'{0,5}|'[^'\n]*'?|#[^\n]*",
    re.DOTALL,
)
_PAST_A_LIMIT = {
    rf"(?:\.[ \t\w-]+){{{MAX_DEPTH}}}": f"a key of more than {MAX_DEPTH} dotted parts",
    rf"\b\w{{{MAX_WORD + 1}}}": f"a number or key of more than {MAX_WORD} characters",
}


def shipped(name: str) -> Path:
    """A file of the `difftest.cases` package."""
    return Path(str(files("difftest.cases"))) / name


@contextmanager
def at(place: object) -> Iterator[None]:
    """Prefix any usage error with the place that it came from."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def file_mode(path: Path) -> int:
    """The path's `st_mode`, or 0 if nothing is there. Raises UsageError if nothing ever could be."""
    name = shown(str(path))
    if len(path.parts) > MAX_FOLDERS:
        raise UsageError(f"{name} is more than {MAX_FOLDERS} folders deep. Use a shorter path.")
    try:
        # The system reports a missing folder before a name that is too long.
        if len(bytes(path)) > MAX_PATH or max(map(len, bytes(path).split(b"/"))) > MAX_NAME:
            raise UsageError(
                f"{name}: File name too long. Use up to {MAX_NAME} bytes for a name, "
                f"and {MAX_PATH:,} for a path."
            )
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0
    except OSError as error:
        raise UsageError(f"{name}: {explain(error)}") from None
    except UsageError:
        raise
    except ValueError:
        raise UsageError(f"{name} has a character that no file name can hold. Remove it.") from None


def read_toml(path: Path) -> dict[str, Any]:
    data = _read_bytes(path)
    try:
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("is not UTF-8 text. Save it as UTF-8.") from None
    _check_limits(text)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise UsageError(f"is not valid TOML: {error}.") from None


def _read_bytes(path: Path) -> bytes:
    """Read a file or a pipe, as for `--ledger <(...)`, without waiting for a pipe's writer to appear."""
    pipe = stat.S_ISFIFO(file_mode(path))
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            os.set_blocking(file.fileno(), True)
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot be read: {explain(error)}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"is larger than the limit of {MAX_BYTES >> 20} MiB. Check the path, or split it.")
    if pipe and not data:
        raise UsageError("is a pipe that nothing has written to. Name a file.")
    return data


def _check_limits(text: str) -> None:
    """Refuse text that would exhaust tomllib."""
    # It recurses into brackets, takes any integer, and needs memory for the square of a key's parts.
    bare = _STRING_OR_COMMENT.sub(lambda match: "s" + "\n" * match[0].count("\n"), text)

    def refuse(match: re.Match[str], what: str) -> UsageError:
        line = bare.count("\n", 0, match.start()) + 1
        return UsageError(f"line {line} has {what}, which is the limit. Shorten it.")

    for pattern, what in _PAST_A_LIMIT.items():
        if match := re.search(pattern, bare):
            raise refuse(match, what)
    depth = 0
    for match in re.finditer(r"[][{}]", bare):
        if (depth := depth + (1 if match[0] in "[{" else -1)) > MAX_DEPTH:
            raise refuse(match, f"brackets nested more than {MAX_DEPTH} deep")


def check_keys(table: dict[str, Any], allowed: Collection[str]) -> None:
    for key in table:
        if key not in allowed:
            raise UsageError(f"unknown key {shown(key)}. {suggest(key, allowed)}")


def listed(key: str, value: Any, kind: type) -> list[Any]:
    """`value` as a list of `kind`. A scalar stands for a list of one."""
    values = value if isinstance(value, list) else [value]
    for item in values:
        if not isinstance(item, kind):
            what = "a table" if kind is dict else "text in quotes"
            raise UsageError(f"{key} = {shown(item)} has the wrong type. Use {what}.")
    return values
