"""Reading the TOML files that people write: suites and ledgers."""

import codecs
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from ..errors import UsageError, suggest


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


def read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError("is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"is not valid TOML: {error}.") from None


def check_keys(table: dict[str, Any], allowed: Collection[str]) -> None:
    for key in table:
        if key not in allowed:
            raise UsageError(f"unknown key {key!r}. {suggest(key, allowed)}")


def listed(key: str, value: Any, kind: type) -> list[Any]:
    """`value` as a list of `kind`. A scalar stands for a list of one."""
    values = value if isinstance(value, list) else [value]
    for item in values:
        if not isinstance(item, kind):
            what = "a table" if kind is dict else "text in quotes"
            raise UsageError(f"{key} = {item!r} has the wrong type. Use {what}.")
    return values
