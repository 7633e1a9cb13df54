"""The ledger of known failures. Its cases still run, and only the failure that it describes is excused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from ..case.files import at, check_keys, listed, read_toml
from ..case.model import Case
from ..case.predicate import parse_predicate
from ..errors import UsageError, suggest
from .records import FAILING, Result

CHECKS = ("form", "element", "bias", "lse", "contract", "dq", "dk", "dv", "dsinks")
_TEXT_KEYS = ("impl", "when", "reason", "versions", "device", "match", "link", "control")


@dataclass(frozen=True)
class Entry:
    impl: str
    when: Callable[[Case], bool]
    reason: str
    versions: SpecifierSet
    device: str | None
    statuses: list[str]
    checks: list[str]
    match: str
    control: Case | None  # a near case that passes, which shows that the adapter is not at fault
    sometimes: bool = False  # not all of its cases fail, so a pass is no news

    def applies(self, impl: str, version: str | None, device: str) -> bool:
        if impl != self.impl or self.device not in (None, device):
            return False
        try:
            return not self.versions or self.versions.contains(Version(version or ""), prereleases=True)
        except InvalidVersion:
            return False

    def describes(self, result: Result) -> bool:
        return (
            result.status in self.statuses
            and self.match in result.diagnosis
            and set(result.failed_checks) <= set(self.checks)
        )


def read_ledger(path: Path) -> list[dict[str, Any]]:
    """The checked tables of a ledger file, as plain data that can travel to a remote worker."""
    with at(path):
        table = read_toml(path)
        check_keys(table, ["known"])
        tables = []
        for number, entry in enumerate(listed("known", table.get("known", []), dict), 1):
            with at(f"known {number}"):
                for name in listed("impl", entry.get("impl") or "", str):
                    tables.append(entry | {"impl": name})
                    parse_entry(tables[-1])
        return tables


def parse_entry(table: dict[str, Any]) -> Entry:
    check_keys(table, [*_TEXT_KEYS, "status", "checks", "sometimes"])
    if not isinstance(table.get("sometimes", False), bool):
        raise UsageError(f"sometimes = {table['sometimes']!r} has the wrong type. Use true or false.")
    for key in _TEXT_KEYS:
        if not isinstance(table.get(key, ""), str):
            raise UsageError(f"{key} = {table[key]!r} has the wrong type. Use text in quotes.")
    for key in ("impl", "when", "reason"):
        if not table.get(key, "").strip():
            raise UsageError(f"{key} is missing. Every entry needs impl, when and reason.")
    statuses = listed("status", table.get("status", "fail"), str)
    checks = listed("checks", table.get("checks", list(CHECKS)), str)
    devices = [table["device"]] if "device" in table else []
    for key, values, choices in (
        ("status", statuses, FAILING),
        ("checks", checks, CHECKS),
        ("device", devices, ("cpu", "cuda")),
    ):
        for value in set(values) - set(choices):
            raise UsageError(f"{key} = {value!r} is unknown. {suggest(value, choices)}")
    try:
        versions = SpecifierSet(table.get("versions", ""))
    except InvalidSpecifier:
        raise UsageError(
            f"versions = {table['versions']!r} is not a range. Write one like '>=2.9,<2.12'."
        ) from None
    with at("when"):
        when = parse_predicate(table["when"])
    control = Case.parse(table["control"]) if "control" in table else None
    if control and when(control):
        raise UsageError("control is a case that `when` covers. Name a near case that passes.")
    reason = " ".join(table["reason"].split()) + (f" ({table['link']})" if "link" in table else "")
    return Entry(
        table["impl"],
        when,
        reason,
        versions,
        table.get("device"),
        statuses,
        checks,
        table.get("match", ""),
        control,
        table.get("sometimes", False),
    )


def consult(entries: Sequence[Entry], case: Case, result: Result) -> Result:
    """The result, given the entries that apply to its implementation."""
    for entry in entries:
        if not entry.when(case):
            continue
        if entry.describes(result):
            return replace(result, status="known", reason=entry.reason, output="")
        if result.status == "pass" and not entry.sometimes:
            return replace(result, fixed=entry.reason)
    return result
