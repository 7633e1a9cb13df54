"""Adding a case id to a suite file, and changing nothing else in it."""

import codecs
import fcntl
import os
import re
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import UsageError
from ...results.store import write_atomically
from ...spec.case import Case
from ...spec.files import at, listed, read_toml
from ...spec.suite import load_suite

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_KEY = re.compile(r"""^[ \t]*(?:cases|"cases"|'cases')[ \t]*=[ \t]*""", re.MULTILINE)
_SCALAR = re.compile(r"""("{3}|'{3}|"|')[^"']*\1""")
_REST_OF_LINE = re.compile(r"[ \t]*(?:#[^\n]*|\r)?\n(?P<indent>[ \t]*)")
_TABLE = re.compile(r"^(?:[ \t]*#[^\n]*\n)*[ \t]*\[", re.MULTILINE)


def add_case(path: Path, case: Case, *, rehearse: bool = False) -> bool:
    """Whether the suite lacked the case. With `rehearse`, only check that it could be added."""
    with at(f"--add-to {path}"):
        if path.suffix.lower() != ".toml":
            raise UsageError("is not a suite file. Name a FILE.toml.")
        try:
            target = Path(os.path.realpath(path))
            if not os.access(nearest := next(p for p in (target, *target.parents) if p.exists()), os.W_OK):
                raise UsageError(f"{nearest} is read-only. Name a file that you can write to.")
            if nearest != target and not nearest.is_dir():
                raise UsageError(f"{nearest} is not a folder. Check the path.")
            if rehearse and nearest != target:
                return True
            target.parent.mkdir(parents=True, exist_ok=True)
            with _locked(target.parent):
                return _add(path, target, case, rehearse)
        except OSError as error:
            raise UsageError(f"cannot be written: {error.strerror}.") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two shrinks that end together must both get their case in."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _add(path: Path, target: Path, case: Case, rehearse: bool) -> bool:
    if not target.exists():
        write_atomically(target, with_case("", case.id))
        return True
    read_toml(target)
    data = target.read_bytes()
    mark = next((mark for mark in _MARKS if data.startswith(mark)), b"")
    encoding = _MARKS.get(mark, "utf-8")
    edited = mark + with_case(data[len(mark) :].decode(encoding), case.id).encode(encoding)
    # Includes are relative to the name that the suite is run by, which may be a link.
    with _scratch(path.parent, edited) as copy:
        try:
            suite = load_suite(copy.name, copy.parent)
        except UsageError as error:
            raise UsageError(str(error).removeprefix(f"{copy}: ")) from None
    if sum(cases.count(case) for _, cases in suite.sweeps) > 1:
        return False
    if not rehearse:
        with _scratch(target.parent, edited) as copy:
            shutil.copymode(target, copy)
            copy.replace(target)
    return True


@contextmanager
def _scratch(folder: Path, data: bytes) -> Iterator[Path]:
    descriptor, name = tempfile.mkstemp(".tmp", ".difftest-", folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        yield folder / Path(name).name
    finally:
        Path(name).unlink(missing_ok=True)


def with_case(text: str, case_id: str) -> str:
    """The TOML text with the id first in `cases`. The parser decides which edit means that and no more."""
    table = tomllib.loads(text, parse_float=str)
    wanted = table | {"cases": [case_id, *listed("cases", table.get("cases", []), str)]}
    for edited in _edits(text, f'"{case_id}"'):
        with suppress(tomllib.TOMLDecodeError):
            if tomllib.loads(edited, parse_float=str) == wanted:
                return edited
    raise UsageError(f"its `cases` is written in a way that cannot be edited. Add {case_id} by hand.")


def _edits(text: str, item: str) -> Iterator[str]:
    newline = "\r\n" if "\r\n" in text else "\n"

    def insert(place: int, words: str) -> str:
        return text[:place] + words + text[place:]

    for key in _KEY.finditer(text):
        if scalar := _SCALAR.match(text, key.end()):
            yield f"{text[: key.end()]}[{item}, {scalar[0]}]{text[scalar.end() :]}"
        elif line := _REST_OF_LINE.match(text, key.end() + 1):
            yield insert(line.start("indent"), f"{line['indent'] or '    '}{item},{newline}")
        else:
            yield insert(key.end() + 1, item if text.startswith("[]", key.end()) else f"{item}, ")
    block = newline.join(["cases = [", f"    {item},", "]", ""])
    for table in _TABLE.finditer(text):
        yield insert(table.start(), block + newline)
    yield text + (newline if text and not text.endswith("\n") else "") + block
