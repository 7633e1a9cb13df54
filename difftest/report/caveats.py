"""What a run did not check, and what else limits its verdict. The terminal and the page show the same."""

from collections import Counter
from collections.abc import Iterator

from ..results.failures import Code, Failure
from ..results.records import FAILING
from ..text import clip, plural
from ..triage.groups import GroupedSummary


def not_checked(summary: GroupedSummary) -> Iterator[str]:
    """Everything but the results that were skipped or are missing, which have tables of their own."""
    run = summary.run
    if summary.other_shards and not summary.missing_shards:
        yield f"the other shards: this is shard {run.shard}, and `difftest report` merges them"
    if count := summary.deselected:
        yield f"{plural(count, 'case')} that -k, --lf or another option of pytest deselected"
    no_lse, too_big, known_errors = Counter[str](), Counter[str](), Counter[str]()
    unchecked, undisturbed = Counter[tuple[str, str]](), Counter[str]()
    for result in summary.results:
        if result.status == "pass":
            no_lse[result.impl] += "lse" not in result.ratios
            undisturbed[result.undisturbed] += bool(result.undisturbed)
            for reason in result.unchecked:
                unchecked[result.impl, reason] += 1
        elif result.status == "unsupported":
            too_big[result.impl] += result.code == Code.TOO_BIG
        elif result.status == "known":
            known_errors[result.impl] += not result.checked
    for info in run.impls:
        for name, keyword in info.misspelt.items():
            yield f"`{clip(name, 100)}` of {info.name}, which is never passed. Did you mean `{keyword}`?"
    for name, count in (+no_lse).items():
        yield f"the LSE of {name}, in {plural(count, 'case')}: it returned no LSE"
    for (name, reason), count in unchecked.items():
        yield f"an invariance of {name}, in {plural(count, 'case')}: {clip(reason, 300)}"
    for reason, count in (+undisturbed).items():
        yield f"dirty shared memory and repeats under load, in {plural(count, 'result')}: {clip(reason, 300)}"
    for name, count in (+known_errors).items():
        yield f"{plural(count, 'case')} of {name}, in which it is known to raise, crash or hang"
    for name, count in (+too_big).items():
        yield f"{plural(count, 'case')} of {name}, too big for this machine's memory"


def warnings(summary: GroupedSummary) -> Iterator[str]:
    changed = Counter((result.impl, name) for result in summary.results for name in result.changed)
    for info in summary.run.impls:
        if info.changed:
            yield f"loading {info.name} changed {_clipped(info.changed)}, which applied to its calls alone"
        if names := [name for impl, name in changed if impl == info.name]:
            yield f"{info.name} left {_clipped(names)} changed after a call; difftest restored that"
        if info.untested and any(summary.counts[info.name][status] for status in FAILING):
            yield f"{info.name} {info.version} {info.untested}, so the ledger may lack these failures"
    yield from _hazard_warnings(summary)
    if names := summary.run.absent_from_run:
        yield f"the ledger has entries for {_clipped(names)}, which this run does not have"


def _hazard_warnings(summary: GroupedSummary) -> Iterator[str]:
    cases: dict[tuple[str, str], dict[str, Failure]] = {}
    for result in summary.results:
        for warning in result.warnings:
            cases.setdefault((result.impl, warning.gist), {}).setdefault(result.case, warning)
    for (name, _), found in sorted(cases.items()):
        case, text = min(found), clip(str(found[min(found)]).replace("\n", ", "), 500)
        count = plural(len(found), "case")
        yield f"{name} has a hazard that a B200 tolerates, in {count} such as {case}: {text}"


def _clipped(names: list[str]) -> str:
    return clip(", ".join(names), 300)
