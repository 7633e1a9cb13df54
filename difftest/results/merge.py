"""Several stored runs as one. A merge never looks better than the runs that went into it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from .records import FAILING, UNCHECKED, ImplInfo, Result, Run

# Of two results for one case and implementation, the earlier here is kept.
_PRECEDENCE = ("crash", "timeout", "fail", "error", "known", "pass", *UNCHECKED)
_FLAKY = "the same case passed in another of the merged runs"

Identity = tuple[object, ...]


def worst_results(results: Iterable[Result]) -> dict[tuple[str, str], Result]:
    """One result for each case and implementation. A pass never replaces a failure."""
    kept: dict[tuple[str, str], Result] = {}
    for result in results:
        if (other := kept.setdefault((result.case, result.impl), result)) is not result:
            worse, better = sorted((other, result), key=lambda each: _PRECEDENCE.index(each.status))
            if worse.status in FAILING and better.status == "pass" and _FLAKY not in worse.notes:
                worse = replace(worse, notes=[*worse.notes, _FLAKY])
            kept[result.case, result.impl] = worse
    return kept


def merge(sources: Sequence[tuple[str, Run, Sequence[Result]]]) -> tuple[Run, list[Result]]:
    """Each source is a short name, a run and its results.

    Implementations that share a name but not a source, version, mode or machine become NAME@SOURCE.
    """
    names = _names(sources)
    parts: list[Run] = []
    results: list[Result] = []
    for _, run, stored in sources:
        renamed = {info.name: names[info.name, _identity(run, info)] for info in run.impls}
        for part in run.parts or [run]:
            parts.append(replace(part, impls=[replace(info, name=renamed[info.name]) for info in part.impls]))
        changed = any(old != new for old, new in renamed.items())
        results += [_rename(result, renamed) for result in stored] if changed else stored

    impls: dict[str, ImplInfo] = {}
    for info in (info for part in parts for info in part.impls):
        first = impls.setdefault(info.name, info)
        impls[info.name] = replace(first, named=first.named or info.named)
    keys = dict.fromkeys(key for part in parts for key in part.environment)
    run = Run(
        started=min(part.started for part in parts),
        device=_joined(part.device for part in parts),
        environment={key: _joined(part.environment.get(key, "none") for part in parts) for key in keys},
        impls=list(impls.values()),
        cases=list(dict.fromkeys(case for _, run, _ in sources for case in run.cases)),
        suites=list(dict.fromkeys(suite for part in parts for suite in part.suites)),
        ledgers=list(dict.fromkeys(ledger for part in parts for ledger in part.ledgers)),
        compile_only=all(part.compile_only for part in parts),
        parts=parts,
    )
    return run, list(worst_results(results).values())


def _joined(values: Iterable[str]) -> str:
    return " / ".join(dict.fromkeys(values))


def _identity(run: Run, info: ImplInfo) -> Identity:
    origin = run.origin(info.name)
    function = info.argument.rpartition(":")[2].rpartition("=")[2]
    machine = origin.device, origin.compile_only, *sorted(origin.environment.items())
    delay_seed = origin.delay_seed if info.mode == "emulated" else 0
    return function, info.version, info.fingerprint, info.mode, info.unavailable, machine, delay_seed


def _names(sources: Sequence[tuple[str, Run, Sequence[Result]]]) -> dict[tuple[str, Identity], str]:
    first_seen: dict[str, dict[Identity, str]] = defaultdict(dict)
    for source, run, _ in sources:
        for info in run.impls:
            first_seen[info.name].setdefault(_identity(run, info), source)
    names, taken = {}, set(first_seen)
    for name, identities in first_seen.items():
        for identity, source in identities.items():
            chosen, number = name, 1
            while len(identities) > 1 and chosen in taken:
                chosen = f"{name}@{source}" + (f".{number}" if number > 1 else "")
                number += 1
            taken.add(chosen)
            names[name, identity] = chosen
    return names


def _rename(result: Result, names: Mapping[str, str]) -> Result:
    differences = {names.get(other, other): figures for other, figures in result.differences.items()}
    return replace(result, impl=names[result.impl], differences=differences)
