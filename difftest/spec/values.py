"""Arguments from users' Python as plain values. Scalars of NumPy and torch count as numbers."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, cast

from ..errors import UsageError, shown


def invalid(key: str, value: object, remedy: str) -> UsageError:
    return UsageError(f"{key} = {shown(value)} is not valid. Use {remedy}.")


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value


def whole(key: str, value: Any) -> int:
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, Real) or number % 1 != 0:
        raise invalid(key, value, "a whole number")
    return int(cast(float, number))


def positive(key: str, value: Any) -> int:
    if (number := whole(key, value)) < 1:
        raise invalid(key, value, "a whole number of 1 or more")
    return number


def real(key: str, value: Any) -> float:
    number = _scalar(value)
    if isinstance(number, bool) or not isinstance(number, Real) or not abs(cast(float, number)) < 1e300:
        raise invalid(key, value, "a finite number")
    return float(number)


def flag(key: str, value: Any) -> bool:
    if not isinstance(number := _scalar(value), Real) or number not in (0, 1):
        raise invalid(key, value, "True or False")
    return bool(number)


def truth(key: str, value: Any) -> bool:
    """Python's truth value, unless that is the opposite of what the text says, or a tensor has none."""
    says_no = isinstance(value, str) and value.strip().lower() in ("false", "no", "off", "none", "0")
    if says_no or hasattr(_scalar(value), "shape"):
        raise invalid(key, value, "True or False")
    return bool(value)


def text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise invalid(key, value, "a string")
    return str.__str__(value)  # `str` would give the name of an enum's member.


def pair(key: str, value: Any) -> tuple[int, int]:
    sides = value.tolist() if getattr(value, "shape", None) == (2,) else value
    if not isinstance(sides, Sequence) or isinstance(sides, str | bytes) or len(sides) != 2:
        raise invalid(key, value, "(left, right), or None")
    return whole(f"{key}[0]", sides[0]), whole(f"{key}[1]", sides[1])


CONVERTERS: dict[type, Any] = {int: whole, float: real, bool: flag, str: text, tuple: pair}
