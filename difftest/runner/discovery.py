"""Before a sweep: ask a worker what the machine has, and what each implementation is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..adapter.registry import Spec
from ..errors import UsageError
from ..results.failures import Code
from ..results.records import ImplInfo
from .fork_server import ForkServer
from .process import Limits, Worker, WorkerLost, Workers


@dataclass
class Subject:
    """An implementation under test."""

    spec: Spec
    info: ImplInfo
    files: list[str]
    buildable: bool = False  # with no GPU

    @property
    def source(self) -> dict[str, Any]:
        """What a worker needs to load it, and to notice an edit."""
        return {"spec": vars(self.spec), "files": self.files, "expected": self.info.fingerprint}

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"spec": asdict(self.spec), "info": self.info.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Subject":
        return cls(Spec(**data["spec"]), ImplInfo.from_json(data["info"]), data["files"], data["buildable"])


@dataclass
class Discovery:
    device: str
    environment: dict[str, str]
    gpu_free: list[int]
    subjects: list[Subject]
    sms: int = 0  # of the first GPU

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"subjects": [subject.to_json() for subject in self.subjects]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Discovery":
        subjects = list(map(Subject.from_json, data["subjects"]))
        return cls(data["device"], data["environment"], data["gpu_free"], subjects, data["sms"])


def discover(
    specs: Sequence[Spec],
    device: str | None,
    limits: Limits,
    compile_only: bool = False,
    fork_server: ForkServer | None = None,
    *,
    environment: Mapping[str, str] | None = None,
    lenient: bool = False,
) -> Discovery:
    """In workers that end with it."""
    with closing(Workers(limits, environment or {}, fork_server)) as workers:
        found = describe_machine(workers, device)
        found.subjects = inspect_all(workers, specs, found.device, compile_only, lenient=lenient)
    return found


def describe_machine(workers: Workers, device: str | None) -> Discovery:
    machine = _ask(workers[""], "machine", device=device)
    if "usage" in machine:
        raise UsageError(machine["usage"])
    return Discovery(machine["device"], machine["environment"], machine["free"], [], machine.get("sms", 0))


def inspect_all(
    workers: Workers, specs: Sequence[Spec], device: str, compile_only: bool, *, lenient: bool
) -> list[Subject]:
    """If `lenient`, an implementation that does not load is unavailable, even though it was named.

    The workers that are left have loaded what they will run, and nothing that broke while it loaded.
    """
    subjects, spoiled = [], set()
    # For each process, the users' sources that it holds, and whether each may affect another's imports.
    held: dict[str, dict[str, bool]] = defaultdict(dict)

    def inspect(spec: Spec) -> dict[str, Any]:
        worker = workers[spec.process]
        return _ask(worker, "inspect", spec=asdict(spec), device=device, compile_only=compile_only)

    for spec in specs:
        source = spec.target.rpartition(":")[0]
        others = [] if spec.built_in else [x for other, x in held[spec.process].items() if other != source]
        reply = {} if any(others) or source in held else inspect(spec)
        if others and reply.get("affects_imports"):
            workers[spec.process].close()
            reply = {}
        if not reply:
            reply = inspect(spec := replace(spec, process=source))
        if not spec.built_in:
            held[spec.process][source] = reply.get("affects_imports", False)
        subjects.append(_subject(spec, reply, lenient))
        if "usage" in reply:
            spoiled.add(spec.process)
    _check_names(subjects)
    useful = {subject.spec.process for subject in subjects if not subject.info.unavailable} - spoiled
    for process in workers.started.keys() - useful:
        workers.started[process].close()
    return subjects


def _ask(worker: Worker, method: str, **arguments: Any) -> dict[str, Any]:
    try:
        return worker.ask(method, **arguments)
    except WorkerLost as lost:
        last = lost.output.strip().rpartition("\n")[2] if lost.failure.code == Code.EXITED else ""
        return {"usage": f"while loading, {lost}. {last}".strip()}


def _subject(spec: Spec, reply: dict[str, Any], lenient: bool) -> Subject:
    if "usage" not in reply:
        return Subject(spec, ImplInfo.from_json(reply["info"]), reply["files"], reply.get("buildable", False))
    if spec.named and not lenient:
        raise UsageError(f"--impl {spec.argument}: {reply['usage']}")
    # Someone else's broken package must not stop a sweep that did not ask for it.
    info = ImplInfo(spec.name or spec.argument, spec.argument, spec.named, unavailable=reply["usage"])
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
