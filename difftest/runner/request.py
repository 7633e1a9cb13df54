"""What a user asks of a sweep, on any command line."""

from dataclasses import dataclass


@dataclass
class Request:
    suites: list[str]
    impl: list[str]
    case: list[str]
    ledger: list[str]
    out: str | None = None
    device: str | None = None
    timeout: float | None = None
    compile_timeout: float | None = None
    shard: str | None = None
    duration: str | None = None  # --for
    seed: int | None = None
    compile_only: bool = False
    delay_seed: int | None = None
    resume: bool = False
    overwrite: bool = False
    save_tensors: bool = False
    interactive: bool = False  # -s
    explicit: bool = True  # False if only the project's configuration asks for a sweep
