"""What a run stores: a `Run` in run.json, and a `Result` on each line of results.jsonl."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Self, TypedDict

import msgspec
from msgspec import Meta

from .failures import Failure

FORMAT = 1

UNEXPLAINED = "unexplained"  # the cause of a wrong result that no diagnosis fits
NOT_SEARCHED = "unexplained: among so many failures, this one got no full search. Replay it for a diagnosis"
FAILING = ("fail", "error", "crash", "timeout")
UNCHECKED = ("inconclusive", "compiled", "unsupported", "unavailable")
STATUSES = ("pass", *FAILING, "known", *UNCHECKED)

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Size = Annotated[float, Meta(ge=0, lt=1.7e308)]
Time = Annotated[float, Meta(gt=0, lt=1.7e308)]


class ErrorMap(TypedDict):
    of: str
    shape: Annotated[list[Count], Meta(min_length=4, max_length=4)]
    row_step: Count
    column_step: Count
    head_step: Count
    batch_step: Count
    grid: list[str]
    heads: str
    batch: str


class Timing(TypedDict):
    median_ms: Time
    low_ms: Size
    high_ms: Size
    tflops: Size
    gbps: Size
    gpu: str
    rounds: Annotated[list[Time], Meta(min_length=1)]


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they become null."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Failure):
        return {key: _plain(item) for key, item in vars(value).items() if item}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.to_json() if isinstance(value, Record) else value


@dataclass
class Record:
    def to_json(self) -> dict[str, Any]:
        return {key: _plain(value) for key, value in vars(self).items() if value or value == 0}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Unknown keys are ignored: a later release may add some without a new format version."""
        return msgspec.convert(data, cls)


@dataclass
class Result(Record):
    case: str
    impl: str
    status: Annotated[str, Meta(pattern=f"^({'|'.join(STATUSES)})$")]
    diagnosis: str = ""  # what went wrong
    reason: str = ""  # why nothing was checked, or why the failure is known
    failed_checks: list[str] = field(default_factory=list)
    ratios: dict[str, Size | None] = field(default_factory=dict)  # worst error/bound, by check
    metrics: dict[str, float | None] = field(default_factory=dict)  # distance from the reference
    differences: dict[str, dict[str, float | None]] = field(default_factory=dict)  # from other impls
    blind_spots: list[str] = field(default_factory=list)
    backend: str | None = None
    fixed: str = ""  # the reason of a ledger entry that expected this to fail
    notes: list[str] = field(default_factory=list)
    output: str = ""  # the end of what a failing kernel printed
    seconds: float | None = None
    mode: str = ""  # "emulated" or "compiled"; empty for a native run
    cause: str = ""  # of a `fail`: one of the names in docs/causes.md, or "unexplained"
    error_map: ErrorMap | None = None  # of a `fail`; see diagnosis/maps.py
    process: str = ""  # names the worker process; its results are stored in the order of its calls
    digest: str = ""  # of the bits of the output and the LSE, for a deterministic kernel
    timing: Timing | None = None  # from `difftest bench`
    failures: list[Failure] = field(default_factory=list)  # the most basic first; none from the first release
    tensors: str = ""  # of a `fail` under --save-tensors: the file that holds them
    known_as: str = ""  # of a `known`: the status that it had before the ledger excused it
    changed: list[str] = field(default_factory=list)  # process settings that its calls changed; all undone
    unchecked: list[str] = field(default_factory=list)  # checks that it declares, but that could not be made
    sources: dict[str, str] = field(default_factory=dict)  # digests of the code files that its process loaded
    warnings: list[Failure] = field(default_factory=list)  # hazards that a B200 tolerates
    undisturbed: str = ""  # why a kernel on a GPU had no dirty shared memory and no load

    @classmethod
    def of(cls, case: str, impl: str, status: str, failure: Failure, **more: Any) -> Self:
        """The result of a call that gave no output to check."""
        return cls(case, impl, status, str(failure), failures=[failure], **more)

    @property
    def code(self) -> str:
        """The code of its first failure, or nothing."""
        return self.failures[0].code if self.failures else ""

    @property
    def headline(self) -> str:
        return self.diagnosis.partition("\n")[0]

    @property
    def checked(self) -> bool:
        """Whether its numbers were judged. A known error, crash or timeout gave none."""
        return self.status in ("pass", "fail") or (self.status == "known" and bool(self.failed_checks))


@dataclass
class ImplInfo(Record):
    name: str
    argument: str  # what `--impl` takes to select it
    named: bool
    version: str | None = None
    unavailable: str = ""  # the remedy
    fingerprint: str = ""  # of its source files
    features: list[str] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    tile_m: Count | None = None
    tile_n: Count | None = None
    mode: str = ""  # as in its results
    sources: list[str] = field(default_factory=list)  # in a gate: the revision's files that it loaded
    invariances: list[str] = field(default_factory=list)  # that it declares: "batch" and "lse"
    changed: list[str] = field(default_factory=list)  # process settings that loading it changed
    misspelt: dict[str, str] = field(
        default_factory=dict
    )  # unknown parameters, each with the nearest keyword
    untested: str = ""  # of a library: how its version or GPU goes beyond what the shipped ledger was run on
    commit: str = ""  # of the git repository that tracks its source
    dirty: bool | None = None  # whether that repository had uncommitted changes

    @property
    def label(self) -> str:
        return self.name + {"emulated": " (emulated)", "compiled": " (compiled only)"}.get(self.mode, "")


@dataclass
class Run(Record):
    started: str
    device: str
    environment: dict[str, str]
    impls: list[ImplInfo]
    cases: list[str] = field(default_factory=list)
    suites: list[str] = field(default_factory=list)
    ledgers: list[str] = field(default_factory=list)
    shard: str | None = None
    timeout: float | None = None
    compile_only: bool = False
    delay_seed: Count = 0
    format: int = FORMAT
    parts: list["Run"] = field(default_factory=list)  # of a merge: the runs that went into it
    revision: str = ""  # in a gate: the commit that ran
    doubts: list[str] = field(default_factory=list)  # why it may have tested something else; gates refuse it
    duration: float | None = None  # --for, in seconds
    seed: Count | None = None  # of `auto`, and of the sequence of --for
    suite_cases: list[str] = field(default_factory=list)  # under --for: the suites' own, reached or not
    cut_short: bool | None = None  # under --for: true until the run has reached its time limit
    shard_of: str = ""  # a hash of the cases that were split, in their order
    deselected: list[str] = field(default_factory=list)  # cases that pytest left out, as for -k or --lf
    absent_from_run: list[str] = field(default_factory=list)  # implementations that only a user's ledger has
    emulate: bool | None = None  # whether native Blackwell kernels ran emulated too
    strict_hazards: bool | None = None  # whether warnings failed
    auto: dict[str, Count] | None = None  # for each implementation, the combinations that `auto` planned

    @property
    def capability(self) -> str:
        """The compute capability of its GPUs, such as "9.0". Empty on a CPU."""
        return self.environment.get("compute capability", "")

    @property
    def available(self) -> list[ImplInfo]:
        return [info for info in self.impls if not info.unavailable]

    def origin(self, impl: str) -> "Run":
        """The run whose device and options apply to this implementation."""
        return next((part for part in self.parts if any(info.name == impl for info in part.impls)), self)

    def impl(self, name: str) -> ImplInfo:
        return next(info for info in self.impls if info.name == name)


Stored = tuple[Run, list[Result]]
