"""From a line of PTX to the line of source that it came from, by the `.file` and `.loc` directives."""

import bisect
import re
from functools import cached_property
from pathlib import Path, PurePath

from .ptx import statements

Location = tuple[int, ...]  # file, line, column

_FILE = re.compile(r'\.file\s+(\d+)\s+"(.*?)"')
_LOC = re.compile(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?")
# The headers and packages that wrap single instructions. A kernel's author wants the line that calls them.
_LIBRARY = re.compile(r"/include/(cute|cutlass|cccl|cuda|crt)/|/cuda[-.\d]*/|/dsl_packages/|/triton/")


class SourceLines:
    def __init__(self, ptx: str, path: Path) -> None:
        self._ptx, self.path = ptx, path

    @cached_property
    def _tables(self) -> tuple[dict[int, str], list[int], list[list[Location]]]:
        """The files, the lines of PTX where the location changes, and their calls, innermost first."""
        files, starts, stacks = {}, [0], [list[Location]()]
        callers: dict[Location, list[Location]] = {}
        for statement in statements(self._ptx):
            if match := _FILE.match(statement.text):
                files[int(match[1])] = match[2]
            elif match := _LOC.match(statement.text):
                numbers = tuple(int(group) for group in match.groups() if group)
                own, caller = numbers[:3], numbers[3:]
                callers[own] = [own, *(callers.get(caller, [caller]) if caller else [])]
                starts.append(statement.line)
                stacks.append(callers[own])
            elif statement.kind == "function":
                starts.append(statement.line)
                stacks.append([])
        return files, starts, stacks

    def source(self, line: int) -> str:
        """As in "mma.cuh:40 from kernel.cu:212", or empty without line info."""
        files, starts, stacks = self._tables
        stack = [(files.get(file, ""), n) for file, n, _ in stacks[bisect.bisect(starts, line) - 1] if n]
        own = [frame for frame in stack if not _LIBRARY.search(frame[0])] or stack
        return " from ".join(f"{PurePath(file).name}:{n}" for file, n in own[:3])

    def place(self, line: int) -> str:
        return self.source(line) or f"line {line}"

    def whole_place(self, line: int) -> str:
        source, in_ptx = self.source(line), f"line {line} of {self.path}"
        return f"{source} ({in_ptx})" if source else in_ptx
