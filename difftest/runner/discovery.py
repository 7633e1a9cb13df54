"""Before a sweep: ask a worker what the machine has, and what each implementation is."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..adapter import variants
from ..adapter.registry import Spec
from ..errors import UsageError
from ..results.failures import Code
from ..results.records import ImplInfo
from ..text import last_line
from .process import Worker, WorkerLost, Workers


@dataclass
class Subject:
    """An implementation under test."""

    spec: Spec
    info: ImplInfo
    files: list[str]
    buildable: bool = False  # with no GPU
    options: list[str] = field(default_factory=list)  # of its variants
    known: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # its own known and tested tables

    @property
    def source(self) -> dict[str, Any]:
        """What a worker needs to load it, and to notice an edit."""
        return {"spec": vars(self.spec), "files": self.files, "expected": self.info.fingerprint}


@dataclass
class Discovery:
    device: str
    environment: dict[str, str]
    gpu_free: list[int]
    subjects: list[Subject] = field(default_factory=list)
    sms: int = 0  # of the first GPU

    def to_json(self) -> dict[str, Any]:
        subjects = [asdict(subject) | {"info": subject.info.to_json()} for subject in self.subjects]
        return vars(self) | {"subjects": subjects}


def describe_machine(workers: Workers, device: str | None) -> Discovery:
    machine = _ask(workers[""], "machine", device=device)
    if "usage" in machine:
        raise UsageError(machine["usage"])
    return Discovery(**machine)


def inspect_all(
    workers: Workers,
    specs: Sequence[Spec],
    device: str,
    compile_only: bool,
    *,
    lenient: bool,
    emulate: bool = False,
) -> list[Subject]:
    """Load each spec in a worker that suits it, and return a subject for each variant that it stands for.

    If `lenient`, an implementation that does not load is unavailable, even though it was named.
    With `emulate`, one that would run natively on Blackwell is followed by its emulated form.
    The workers that are left have loaded what they will run, and nothing that broke while it loaded.
    """
    subjects: dict[Spec, Subject] = {}
    waiting, broken = deque(specs), set()
    # For each process, the users' sources that it holds, and whether each may affect another's imports.
    held: dict[str, dict[str, bool]] = defaultdict(dict)

    def inspect(spec: Spec) -> dict[str, Any]:
        return _ask(
            workers[spec.process], "inspect", spec=vars(spec), device=device, compile_only=compile_only
        )

    while waiting:
        if (spec := (asked := waiting.popleft())) in subjects:
            continue
        source = spec.target.rpartition(":")[0]
        others = [] if spec.built_in else [x for other, x in held[spec.process].items() if other != source]
        reply = {} if any(others) or source in held else inspect(spec)
        # One that needs its own process may fail to import beside another, before it can say so.
        if others and (reply.get("affects_imports") or "usage" in reply):
            workers[spec.process].close()
            reply = {}
        if not reply:
            reply = inspect(spec := replace(spec, process=source))
        if reply.get("own_process"):
            if not spec.built_in:  # Importing it may have changed that process.
                workers[spec.process].close()
            reply = inspect(spec := replace(spec, process=spec.own_process))
        if not spec.built_in:
            held[spec.process][source] = reply.get("affects_imports", False)
        if "usage" in reply:
            broken.add(spec.process)
        elif "options" in reply:
            asked, *rest = map(asked.as_variant, variants.expand("", asked.variant, reply["options"]))
            waiting.extendleft(reversed(rest))
        if emulate and reply.get("native_blackwell"):
            waiting.appendleft(replace(asked, emulate=True))
        subjects.setdefault(asked, _subject(replace(asked, process=spec.process), reply, lenient))
    found = list(subjects.values())
    _check_names(found)
    useful = {subject.spec.process for subject in found if not subject.info.unavailable} - broken
    for process in workers.started.keys() - useful:
        workers.started[process].close()
    return found


def _ask(worker: Worker, method: str, **arguments: Any) -> dict[str, Any]:
    try:
        return worker.ask(method, **arguments)
    except WorkerLost as lost:
        last = last_line(lost.output) if lost.failure.code == Code.EXITED else ""
        return {"usage": f"while loading, {lost}. {last}".strip()}


def _subject(spec: Spec, reply: dict[str, Any], lenient: bool) -> Subject:
    if "usage" not in reply:
        info = ImplInfo.from_json(reply["info"])
        info.name = (spec.name or info.name + spec.variant) + spec.suffix
        info.argument = spec.argument + spec.suffix
        declared = {key: reply[key] for key in reply.keys() & {"buildable", "options", "known"}}
        return Subject(spec, info, reply["files"], **declared)
    # In a gate, one revision of a user's adapter may lack an option that the other has.
    if (spec.named and not lenient) or (reply.get("unknown_variant") and (spec.built_in or not lenient)):
        place = f"{spec.suite}: variants" if spec.suite else f"--impl {spec.argument}"
        raise UsageError(f"{place}: {reply['usage']}")
    # Someone else's broken package must not stop a sweep that did not ask for it.
    name, argument = (spec.name or spec.argument) + spec.suffix, spec.argument + spec.suffix
    info = ImplInfo(name, argument, spec.named, unavailable=reply["usage"])
    return Subject(spec, info, [])


def _check_names(subjects: list[Subject]) -> None:
    seen: dict[str, Spec] = {}
    for subject in subjects:
        first = seen.setdefault(subject.info.name, subject.spec)
        if first is not subject.spec:
            raise UsageError(
                f"two implementations are named {subject.info.name!r}: {first.target} and "
                f"{subject.spec.target}. Rename one: --impl NAME={subject.spec.target}."
            )
