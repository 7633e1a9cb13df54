"""Matches known failures to the implementations and the machine of a run."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from ..adapter.registry import registered
from ..errors import UsageError
from ..results.known_failures import parse_scope
from .discovery import Subject


def shipped_tables(subject: Subject, kind: str) -> list[dict[str, Any]]:
    """Return the `known` or `tested` tables that the adapter ships, under its name in this run."""
    return [table | {"impl": subject.info.name} for table in subject.known.get(kind, [])]


def untested(subject: Subject, own: Sequence[dict[str, Any]], device: str, capability: str) -> str:
    """Say how its version or GPU goes beyond its shipped known failures, or the user's `own`."""
    info = subject.info
    tested = [parse_scope(table) for table in shipped_tables(subject, "tested")]
    here = [scope for scope in tested if scope.covers_device(device, capability)]
    ranged = [parse_scope(table) for table in own if table["impl"] == info.name and table.get("versions")]
    scopes, gaps = [*(here or tested), *ranged], []
    if scopes and all(scope.ends_before(info.version) for scope in scopes):
        gaps.append(
            f"is newer than the ledger knows ({' or '.join(sorted({str(s.versions) for s in scopes}))})"
        )
    if tested and capability and not here:
        gaps.append(f"was never run on compute capability {capability}")
    return " and ".join(gaps)


def check_names(tables: Sequence[dict[str, Any]], subjects: Sequence[Subject], *, strict: bool) -> list[str]:
    """The names in a user's ledger that this run lacks. If `strict`, one that is misspelt is a UsageError.

    One ledger may serve kernels that run separately, so a name that is merely absent is no error.
    """
    present = {subject.info.name: subject for subject in subjects}
    valid = {*present, *dict(registered())}
    absent = sorted({table["impl"] for table in tables} - present.keys())
    for name in absent:
        if name.partition("+")[0] in valid:
            continue
        meant = [other for other, each in present.items() if name in (each.spec.argument, each.spec.target)]
        meant += [other for other in sorted(valid) if _is_misspelling(name, other)]
        if strict and meant and not _is_defined(name, subjects):
            raise UsageError(
                f"--ledger: impl = {name!r} names no implementation. Did you mean {meant[0]!r}? "
                "If it is another kernel, move its entries to a ledger of their own."
            )
    return absent


def _is_misspelling(name: str, other: str) -> bool:
    """Whether they differ only in case and separators, or slightly in one word of four or more letters."""
    ours, theirs = (re.findall(r"[a-z]+|[0-9]+", text.lower()) for text in (name, other))
    if ours and "".join(ours) == "".join(theirs):
        return True
    differing = [(a, b) for a, b in zip(ours, theirs, strict=False) if a != b]
    if len(ours) != len(theirs) or len(differing) != 1:
        return False
    a, b = sorted(differing[0], key=len)
    return b.isalpha() and 4 <= len(b) <= len(a) + 1 and SequenceMatcher(None, a, b).ratio() >= 0.75


def _is_defined(name: str, subjects: Sequence[Subject]) -> bool:
    """Whether a kernel's source has a function, variable or declared name that is spelt so."""
    word = re.escape(name)
    pattern = re.compile(rf"^(def {word}\(|{word} *=)|name *= *[\"']{word}[\"']", re.MULTILINE)
    files = (Path(file) for subject in subjects for file in subject.files)
    return any(pattern.search(file.read_text(errors="replace")) for file in files if file.is_file())
