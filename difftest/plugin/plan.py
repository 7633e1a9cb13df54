"""Everything that a pytest worker needs for a sweep. It travels as JSON, so workers need no shared disk."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..case.draws import Draws
from ..results.records import Run
from ..worker.process import Limits
from ..worker.survey import Subject


@dataclass
class Plan:
    run: Run
    subjects: list[Subject]
    limits: Limits
    gpu_free: list[int]
    ledger: list[dict[str, Any]]
    # For a resumed run: case -> implementation -> [status, diagnosis].
    done: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    # Under --for. It stays with the controller, which deals its cases to the workers.
    draws: Draws | None = None

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "run": self.run.to_json(),
            "subjects": [subject.to_json() for subject in self.subjects],
            "limits": asdict(self.limits),
            "draws": None,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Plan":
        parts: dict[str, Any] = {
            "run": Run.from_json(data["run"]),
            "subjects": [Subject.from_json(subject) for subject in data["subjects"]],
            "limits": Limits(**data["limits"]),
        }
        return cls(**data | parts)
