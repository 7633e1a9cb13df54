"""The ledger of known failures. Its cases still run, and only the failure that it describes is excused."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from ..errors import UsageError, suggest
from ..spec.case import Case
from ..spec.files import at, check_keys, listed, read_toml
from ..spec.predicate import parse_predicate
from .records import FAILING, Result

CHECKS = ("form", "element", "bias", "lse", "max_logits", "contract", "dq", "dk", "dv", "dsinks")
_TEXT_KEYS = ("impl", "when", "reason", "versions", "device", "match", "backend", "link", "control")
_SM = re.compile(r"sm_?([1-9][0-9]?)([0-9])[af]?")


@dataclass(frozen=True)
class Scope:
    """An implementation, at some versions and on some devices."""

    impl: str
    versions: SpecifierSet
    device: str | None
    gpus: list[str]  # compute capabilities, such as "9.0" or "10.x"; empty for any

    def applies(self, impl: str, version: str | None, device: str, capability: str = "") -> bool:
        return impl == self.impl and self.covers_device(device, capability) and self.covers_version(version)

    def covers_device(self, device: str, capability: str) -> bool:
        names = {capability, f"{capability.partition('.')[0]}.x"}
        return self.device in (None, device) and (not self.gpus or not names.isdisjoint(self.gpus))

    def covers_version(self, version: str | None) -> bool:
        try:
            return not self.versions or self.versions.contains(Version(version or ""), prereleases=True)
        except InvalidVersion:
            return False

    def ends_before(self, version: str | None) -> bool:
        try:
            ends = [Version(each.version.removesuffix(".*")) for each in self.versions]
            return bool(ends) and not self.covers_version(version) and Version(version or "") >= max(ends)
        except InvalidVersion:
            return False


@dataclass(frozen=True)
class Entry(Scope):
    when: Callable[[Case], bool]
    reason: str
    statuses: list[str]
    checks: list[str]
    match: str
    control: Case | None  # a near case that passes, which shows that the adapter is not at fault
    sometimes: bool = False  # not all of its cases fail, so a pass is no news
    backend: str = ""  # text that the reported backend must contain

    def describes(self, result: Result) -> bool:
        return (
            result.status in self.statuses
            and any(self.match in text for text in (result.diagnosis, _first_wording(result.diagnosis)))
            and set(result.failed_checks) <= set(self.checks)
        )


def _first_wording(diagnosis: str) -> str:
    """The diagnosis in the words of the first release, which a user's `match` may quote."""
    return re.sub(r"\] got (\S+), expected ", r"] it gave \1 for ", diagnosis)


def read_ledger(path: Path, kind: str = "known") -> list[dict[str, Any]]:
    """The checked `known` or `tested` tables of a file, as plain data that can travel to a remote worker."""
    with at(path):
        table = read_toml(path)
        check_keys(table, ["known", "tested"])
        tables = []
        for number, entry in enumerate(listed(kind, table.get(kind, []), dict), 1):
            with at(f"{kind} {number}"):
                for name in listed("impl", entry.get("impl") or "", str):
                    tables.append(entry | {"impl": name})
                    (parse_entry if kind == "known" else parse_scope)(tables[-1])
        return tables


def parse_scope(table: dict[str, Any]) -> Scope:
    if (device := table.get("device")) not in (None, "cpu", "cuda"):
        raise UsageError(f"device = {device!r} is unknown. {suggest(device, ('cpu', 'cuda'))}")
    gpus = [_read_capability(text) for text in listed("gpu", table.get("gpu", []), str)]
    if "gpu" in table and (device == "cpu" or not gpus):
        raise UsageError("this gpu key matches no machine. Leave it out, or name a GPU and no CPU.")
    try:
        scope = Scope(table["impl"], SpecifierSet(table.get("versions", "")), device, gpus)
        scope.covers_version("1")  # Only a comparison reads the numbers.
    except ValueError:
        raise UsageError(
            f"versions = {table['versions']!r} is not a range. Write one like '>=2.9,<2.12'."
        ) from None
    return scope


def _read_capability(text: str) -> str:
    word = text.strip().lower()
    if not (match := re.fullmatch(r"([1-9][0-9]?)\.([0-9x])", word) or _SM.fullmatch(word)):
        raise UsageError(
            f"gpu = {text!r} is not a compute capability. Write one like '9.0' (H100, H200), "
            "'10.0' (B200), '10.x' or 'sm_90'."
        )
    return f"{match[1]}.{match[2]}"


def parse_entry(table: dict[str, Any]) -> Entry:
    check_keys(table, [*_TEXT_KEYS, "status", "checks", "sometimes", "gpu"])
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
    for key, values, choices in (("status", statuses, FAILING), ("checks", checks, CHECKS)):
        for value in set(values) - set(choices):
            raise UsageError(f"{key} = {value!r} is unknown. {suggest(value, choices)}")
    with at("when"):
        when = parse_predicate(table["when"])
    control = Case.parse(table["control"]) if "control" in table else None
    if control and when(control):
        raise UsageError("control is a case that `when` covers. Name a near case that passes.")
    reason = " ".join(table["reason"].split()) + (f" ({table['link']})" if "link" in table else "")
    return Entry(
        **vars(parse_scope(table)),
        when=when,
        reason=reason,
        statuses=statuses,
        checks=checks,
        match=table.get("match", ""),
        control=control,
        sometimes=table.get("sometimes", False),
        backend=table.get("backend", ""),
    )


def consult(entries: Sequence[Entry], case: Case, result: Result) -> Result:
    """The result, given the entries that apply to its implementation."""
    for entry in entries:
        if not entry.when(case) or entry.backend not in (result.backend or ""):
            continue
        if entry.describes(result):
            return replace(result, status="known", known_as=result.status, reason=entry.reason, output="")
        if result.status == "pass" and not entry.sometimes:
            return replace(result, fixed=entry.reason)
    return result
