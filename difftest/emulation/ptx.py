"""A parser for PTX statements. It keeps their places, so that a rewrite leaves all other text alone."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

Kind = Literal["instruction", "directive", "function", "label", "open", "close"]

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT_OR_STRING = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_SPACE = re.compile(r"[\s\0]*")
_LABEL = re.compile(r"[\w$%]+\s*:(?!:)")
# These end with their line, and not with a semicolon. The sized ones are data in a debug section.
_LINE_DIRECTIVE = re.compile(
    r"\.(?:version|target|address_size|file|loc|b8|b16|b32|b64)\b[^\n]*|\.section\s+[\w.]+"
)
_FUNCTION = re.compile(r"(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^;{]*(?=\{)")
_UP_TO_SEMICOLON = re.compile(rf'(?:[^;"]|{_STRING})*+;')
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w$%]+)\s+)?([a-z][\w.:]*)(.*);", re.DOTALL)


class PtxSyntaxError(ValueError):
    pass


@dataclass(frozen=True)
class Statement:
    kind: Kind
    text: str
    start: int
    end: int
    line: int


@dataclass(frozen=True)
class Instruction:
    guard: str | None  # "p" or "!p"
    opcode: str  # with its modifiers
    operands: tuple[str, ...]
    line: int

    @property
    def modifiers(self) -> list[str]:
        return self.opcode.split(".")[1:]


def statements(source: str) -> Iterator[Statement]:
    def blank(match: re.Match[str]) -> str:
        return match[0] if match[0][0] == '"' else re.sub(r"[^\n]", " ", match[0])

    text, end, line, counted = _COMMENT_OR_STRING.sub(blank, source), 0, 1, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        kind, end = _scan(text, start, line)
        yield Statement(kind, text[start:end], start, end, line)


def _scan(text: str, start: int, line: int) -> tuple[Kind, int]:
    if text[start] in "{}":
        return "open" if text[start] == "{" else "close", start + 1
    forms: tuple[tuple[Kind, re.Pattern[str]], ...]
    if text[start] == ".":
        forms = (("directive", _LINE_DIRECTIVE), ("function", _FUNCTION), ("directive", _UP_TO_SEMICOLON))
    else:
        forms = (("label", _LABEL), ("instruction", _UP_TO_SEMICOLON))
    for kind, form in forms:
        if match := form.match(text, start):
            return kind, match.end()
    raise PtxSyntaxError(f"line {line}: the statement has no end: {text[start : start + 60]!r}")


def read_instruction(statement: Statement) -> Instruction:
    if not (match := _INSTRUCTION.fullmatch(statement.text)):
        raise PtxSyntaxError(f"line {statement.line}: this is no instruction: {statement.text[:60]!r}")
    guard = match[1] and "".join(match[1].split())
    return Instruction(guard, match[2], tuple(split_operands(match[3])), statement.line)


def split_operands(text: str) -> list[str]:
    """Split at the commas that are outside all brackets."""
    operands, depth, start = [], 0, 0
    for match in re.finditer(r"[\[\]{}(),]", text):
        if match[0] != ",":
            depth += 1 if match[0] in "[{(" else -1
        elif depth == 0:
            operands.append(text[start : match.start()].strip())
            start = match.end()
    return [*operands, text[start:].strip()] if text.strip() else []


def vector(operand: str) -> list[str]:
    """The registers of `{a, b}`, or of a single register."""
    return split_operands(operand.removeprefix("{").removesuffix("}"))


def address(operand: str) -> tuple[str, str]:
    """The base and the offset of `[base + offset]`."""
    if not (match := re.fullmatch(r"\[([\w$%]+)(?:(?:\+|(?=-))(.+))?\]", "".join(operand.split()))):
        raise PtxSyntaxError(f"this is no address: {operand!r}")
    return match[1], match[2] or "0"
