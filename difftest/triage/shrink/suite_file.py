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
from typing import cast

import tomlkit
from tomlkit.items import Array, String

from ...errors import UsageError
from ...results.store import write_atomically
from ...spec.case import Case
from ...spec.files import at, listed, read_toml
from ...spec.suite import load_suite

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_OPENING_COMMENT = re.compile(r"(#.*\n)+\r?\n")


def add_case(path: Path, case: Case, *, dry_run: bool = False) -> bool:
    """Adds the case, and returns whether the suite lacked it. A dry run only checks that it could."""
    with at(f"--add-to {path}"):
        if path.suffix.lower() != ".toml":
            raise UsageError("is not a suite file. Name a FILE.toml.")
        try:
            target = Path(os.path.realpath(path))
            if not os.access(nearest := next(p for p in (target, *target.parents) if p.exists()), os.W_OK):
                raise UsageError(f"{nearest} is read-only. Name a file that you can write to.")
            if nearest != target and not nearest.is_dir():
                raise UsageError(f"{nearest} is not a folder. Check the path.")
            if dry_run and nearest != target:
                return True
            target.parent.mkdir(parents=True, exist_ok=True)
            with _locked(target.parent):
                return _add(path, target, case, dry_run)
        except OSError as error:
            raise UsageError(f"cannot be written: {error.strerror}.") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder itself, which leaves no lock file: two shrinks may end together."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _add(path: Path, target: Path, case: Case, dry_run: bool) -> bool:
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
    if not dry_run:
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
    """Returns the TOML text with the id first in `cases`."""
    document = tomlkit.parse(text)
    old = listed("cases", document.unwrap().get("cases", []), str)
    if "cases" not in document:
        # Not where tomlkit would put it, which is between the first table and the comment above it.
        start = opening.end() if (opening := _OPENING_COMMENT.match(text)) else 0
        document = tomlkit.parse(f"{text[:start]}cases = [\n]\n{text[start:]}")
    elif isinstance(document["cases"], str):
        document["cases"] = tomlkit.array(f"[{cast(String, document['cases']).as_string()}]")
    cast(Array, document["cases"]).insert(0, case_id)
    # tomlkit ends the lines that it adds with LF.
    edited = re.sub(r"\r?\n", "\r\n", document.as_string()) if "\r\n" in text else document.as_string()
    wanted = tomllib.loads(text, parse_float=str) | {"cases": [case_id, *old]}
    with suppress(tomllib.TOMLDecodeError):
        if tomllib.loads(edited, parse_float=str) == wanted:
            return edited
    raise UsageError(f"its `cases` is written in a way that cannot be edited. Add {case_id} by hand.")
