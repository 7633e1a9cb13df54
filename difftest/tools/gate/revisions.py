"""Runs two revisions, each with its own kernels, suites and ledgers."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...adapter.pin import CODE
from ...errors import UsageError
from ...report.page import write_run
from ...results.known_failures import read_ledger
from ...results.records import Stored
from ...results.store import RUN_FILES
from ...runner.process import Limits
from ...spec.auto import AUTO
from ...spec.case import Case
from ...spec.files import at
from ...spec.suite import load_suite
from ...text import first_few, plural, printable
from ...triage.groups import GroupedSummary
from .git import Repository
from .side import Side
from .timing import RevisionTimer

SIDES = ("base", "head")


@dataclass(frozen=True)
class Order:
    impls: Sequence[str]
    suites: Sequence[str]
    cases: Sequence[str]
    benches: Sequence[str]
    ledgers: Sequence[str]
    device: str | None
    limits: Limits
    options: Sequence[str]  # more words for `difftest run`


@dataclass
class _Share:
    """The part of an order that one revision holds."""

    impls: list[str]
    suites: list[str]
    ledgers: list[str]
    cases: list[str]
    timed: list[str]


def uncommitted_note(repository: Repository) -> Iterator[str]:
    if files := repository.uncommitted((*CODE, ".toml")):
        yield f"Your checkout has uncommitted changes, which are not tested: {first_few(files, 5)}."


def run_revisions(
    revisions: Sequence[str], order: Order, out: Path, notes: list[str]
) -> tuple[Stored, Stored]:
    """Stores them in `out`/base and `out`/head. What a reader should know is added to `notes`."""
    repository = Repository.here()
    commits = [repository.commit(revision) for revision in revisions]
    notes += uncommitted_note(repository)
    if commits[0] == commits[1]:
        if any(uncommitted_note(repository)):
            raise UsageError(
                "the base and the head are one commit, and your changes are in neither. Commit them."
            )
        notes.append("The base and the head are the same commit.")
    with repository.scratch() as scratch, ExitStack() as stack:
        old, new = (
            repository.check_out(commit, scratch / name / "tree" / repository.root.name)
            for name, commit in zip(SIDES, commits, strict=True)
        )
        base, head = Side("base", repository, old, new.files), Side("head", repository, new, old.files)
        notes += _absent_submodules(base, head)
        _check_committed(order, base, head)
        shares = {side: _share(side, order, notes) for side in (base, head)}
        auto = _auto_cases(shares, order, notes) if AUTO in order.suites else []
        if not (shares[head].cases or auto):
            raise UsageError("the head has none of the suites, so it would check nothing. Restore them.")
        timer = RevisionTimer(order.device, order.limits, stack)
        for side, share in shares.items():
            if order.benches and share.impls:
                timer.load(side, share.impls, share.ledgers)
        sweeps = _sweep(shares, [*shares[head].cases, *auto], order, out)
        if order.benches:
            timer.run({base: [*shares[base].timed, *shares[head].timed], head: shares[head].timed}, sweeps)
            for side, (run, results) in sweeps.items():
                side.attest(run)
                write_run(GroupedSummary(run, results), out / side.name)
        if added := set(shares[head].cases) - set(shares[base].cases):
            notes.append(f"The head's suites add {plural(len(added), 'case')}, which the base ran too.")
    return sweeps[base], sweeps[head]


def _sweep(shares: dict[Side, _Share], wanted: Sequence[str], order: Order, out: Path) -> dict[Side, Stored]:
    """The head goes first, since it is the likelier to be refused. Until it has run, `out` is left alone."""
    sweeps: dict[Side, Stored] = {}
    for side, share in reversed(shares.items()):
        if not share.impls:
            continue
        print(printable(f"running the {side.name}: {side.title}"), flush=True)
        run, results = side.run(_words(share, wanted, order, side.home / "added.toml"))
        if not sweeps:
            for path in (out / name / file for name in SIDES for file in RUN_FILES):
                path.unlink(missing_ok=True)
        sweeps[side] = replace(run, suites=share.suites + [AUTO] * (AUTO in order.suites)), results
        write_run(GroupedSummary(*sweeps[side]), out / side.name)
    for side in shares.keys() - sweeps.keys():
        ((run, _),) = sweeps.values()
        sweeps[side] = replace(run, impls=[], revision=side.tree.commit, doubts=[]), []
        write_run(GroupedSummary(*sweeps[side]), out / side.name)
    return sweeps


def _auto_cases(shares: dict[Side, _Share], order: Order, notes: list[str]) -> list[str]:
    """Those of both revisions, so that a head which supports less is seen to check less."""
    cases, errors = [], []
    for side, share in shares.items():
        try:
            cases += side.auto_cases(share.impls, order.device) if share.impls else []
        except UsageError as error:
            errors.append(f"In the {side.name}: {error}")
    if not cases:
        raise UsageError(" ".join(errors))
    notes += errors
    return cases


def _absent_submodules(base: Side, head: Side) -> Iterator[str]:
    for path in sorted(base.tree.absent.keys() | head.tree.absent.keys()):
        if base.tree.absent.get(path) != head.tree.absent.get(path):
            raise UsageError(
                f"the submodule {path} differs between the revisions, and your checkout lacks a commit of it."
                " Run `git submodule update --init --recursive`, and fetch in it."
            )
        yield f"The submodule {path} is not in your checkout, so it is empty on both sides."


def _check_committed(order: Order, base: Side, head: Side) -> None:
    named: list[tuple[str, Sequence[str], Callable[[Side, str], str | None]]] = [
        ("--impl", order.impls, Side.impl),
        ("--suite", order.suites, Side.suite),
        ("--bench", order.benches, Side.suite),
        ("--ledger", order.ledgers, Side.place),
    ]
    for flag, values, find in named:
        for value in values:
            if find(base, value) is None and find(head, value) is None:
                if find is Side.suite:
                    load_suite(value)  # It knows best what is wrong with a misspelt name.
                raise UsageError(f"{flag} {value}: neither revision has that file. Check it, or commit it.")


def _share(side: Side, order: Order, notes: list[str]) -> _Share:
    def readable(names: Iterable[str | None], read: Callable[[str], Any]) -> Iterator[tuple[str, Any]]:
        for name in filter(None, names):
            try:
                with at(f"in the {side.name}"):
                    yield name, read(name)
            except UsageError as error:
                message = str(error).replace(f"{side.tree.root}/", "")
                if side.name == "head":
                    raise UsageError(message) from None
                notes.append(f"A file was left out, {message}")  # The head may be what mends it.

    def case_ids(suite: str) -> list[str]:
        return [case.id for case in load_suite(suite, side.cwd).cases]

    impls, cases = list(filter(None, map(side.impl, order.impls))), [Case.parse(x).id for x in order.cases]
    suites = list(readable((side.suite(name) for name in order.suites if name != AUTO), case_ids))
    cases += [case for _, ids in suites for case in ids]
    timed = [case for _, ids in readable(map(side.suite, order.benches), case_ids) for case in ids]
    ledgers = readable(map(side.place, order.ledgers), lambda name: read_ledger(side.cwd / name))
    return _Share(impls, [name for name, _ in suites], [name for name, _ in ledgers], cases, timed)


def _words(share: _Share, wanted: Sequence[str], order: Order, extra: Path) -> list[str]:
    """The base also runs the cases that the head adds: if it fails them too, that is nothing new."""
    suites = list(share.suites)
    if added := sorted(set(wanted) - set(share.cases)):
        extra.write_text(f"cases = {json.dumps(added)}\n")
        suites.append(str(extra))
    words = [*suites, *order.options]
    for flag, values in (("impl", share.impls), ("case", order.cases), ("ledger", share.ledgers)):
        words += [f"--{flag}={value}" for value in values]
    return words
