"""The `difftest gate` command that shows one finding again.

`difftest run` cannot: a kernel that lost accuracy, speed or coverage still passes its checks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...results.summary import shell_word


@dataclass(frozen=True)
class StoredCommands:
    """They compare the stored results again, and run nothing."""

    folders: Sequence[str]
    options: Sequence[str]
    folder = ""
    runs = False
    caption = "Compare the stored results again"

    def gate(self, impl: str, cases: Sequence[str], *, timed: bool = False) -> str:
        folders = [f"./{folder}" if folder.startswith("-") else folder for folder in self.folders]
        return _line([*folders, *_flags("case", cases), *self.options])


@dataclass(frozen=True)
class RevisionCommands:
    """They run both commits again, whatever is checked out."""

    commits: Sequence[str]
    options: Sequence[str]
    suites: Sequence[str]
    cases: Sequence[str]
    benches: Sequence[str]
    folder: str  # where the user stood, from the repository's root
    runs = True
    caption = "Run both commits again"

    def gate(self, impl: str, cases: Sequence[str], *, timed: bool = False) -> str:
        """`impl` is what --impl takes. With no cases, it runs all that the gate ran."""
        chosen = _flags("case", cases) or [*_flags("suite", self.suites), *_flags("case", self.cases)]
        chosen += _flags("bench", self.benches) if timed else []
        return _line([*(each[:12] for each in self.commits), *_flags("impl", [impl]), *chosen, *self.options])


Commands = StoredCommands | RevisionCommands


def _flags(name: str, values: Sequence[str]) -> list[str]:
    pairs = ([f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value] for value in values)
    return [word for pair in pairs for word in pair]


def _line(words: Sequence[str]) -> str:
    return " ".join(["difftest gate", *map(shell_word, words)])
