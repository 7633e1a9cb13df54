"""Whether two runs can be compared, and which implementation is which."""

from collections.abc import Iterator

from ...results.records import ImplInfo, Run
from ...results.summary import Summary

Match = tuple[ImplInfo | None, ImplInfo | None]

_HARDWARE = ("gpu", "compute capability", "cpu")


def match_impls(base: Run, head: Run) -> list[Match]:
    """By name, or else by `--impl`: one that does not load cannot tell its name."""
    left = {info.name: info for info in base.impls}
    matched = {info.name: left.pop(info.name, None) for info in head.impls}
    for info in head.impls:
        twin = next((name for name, other in left.items() if other.argument == info.argument), None)
        if matched[info.name] is None and twin is not None:
            matched[info.name] = left.pop(twin)
    return [*((matched[info.name], info) for info in head.impls), *((info, None) for info in left.values())]


def obstacles(base: Summary, head: Summary) -> Iterator[str]:
    """The reasons to give no verdict, whatever the results are."""
    for side, summary in (("base", base), ("head", head)):
        for run in (summary.run, *summary.run.parts):
            yield from run.doubts
        if summary.gaps:
            yield (
                f"The {side}'s run is incomplete: {summary.gaps} missing. "
                "Complete it with `difftest run --resume`, or run it again."
            )
        if any(run.cut_short for run in summary.drawing):
            yield f"The {side}'s run was stopped before its time was up. Run it again."
    old, new = base.run, head.run
    if old.shard != new.shard:
        yield f"The base is shard {old.shard or '1/1'} and the head {new.shard or '1/1'}. Merge the shards."
    elif old.cases and new.cases and not set(old.cases) & set(new.cases):
        yield "The runs have no case in common. Run the same suite on both sides."
    pairs = [(before, after) for before, after in match_impls(old, new) if before and after]
    if old.impls and new.impls and not pairs:
        names = (", ".join(info.name for info in run.impls) for run in (old, new))
        yield (
            "The runs have no implementation in common: the base has {}, and the head {}. "
            "Give them one name with --impl NAME=FILE.py:FUNC.".format(*names)
        )
    for before, after in pairs:
        yield from _differences(old.origin(before.name), before, new.origin(after.name), after)


def remarks(base: Run, head: Run) -> Iterator[str]:
    """Differences that may be the very change under test."""
    for key in sorted((base.environment.keys() | head.environment.keys()) - set(_HARDWARE)):
        if (old := base.environment.get(key, "none")) != (new := head.environment.get(key, "none")):
            yield f"{key} is {old} in the base and {new} in the head."
    for before, after in match_impls(base, head) if not head.revision else ():
        sources = [info and (info.fingerprint, info.version) for info in (before, after)]
        if after and after.fingerprint and sources[0] == sources[1]:
            yield (
                f"Both runs loaded THE SAME Python source for {after.name}. Unless only a build or the "
                "machine changed, they tested one kernel: check PYTHONPATH and editable installs."
            )
    if base.timeout and head.timeout and base.timeout != head.timeout:
        yield f"--timeout is {base.timeout:g} in the base and {head.timeout:g} in the head."


def _differences(base: Run, before: ImplInfo, head: Run, after: ImplInfo) -> Iterator[str]:
    old, new = _machine(base), _machine(head)
    if old != new:
        yield f"The base ran on {old} and the head on {new}. Run both on one kind of machine."
    if before.unavailable or after.unavailable:
        return
    if {before.mode, after.mode} == {"", "emulated"}:
        yield (
            f"{after.name} is {before.mode or 'native'} in the base and {after.mode or 'native'} in the "
            "head. Run both on a GPU that runs them the same way."
        )
    elif before.mode == after.mode == "emulated" and base.delay_seed != head.delay_seed:
        yield f"--delay-seed is {base.delay_seed} in the base and {head.delay_seed} in the head. Use one."
    elif before.mode == after.mode == "emulated" and base.strict_hazards != head.strict_hazards:
        yield "Only one side ran with --strict-hazards. Give it to both, or to neither."


def _machine(run: Run) -> str:
    details = ", ".join(run.environment[key] for key in _HARDWARE if key in run.environment)
    return f"{run.device} ({details})" if details else run.device
