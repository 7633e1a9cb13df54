"""What the declaration of a field can say. The declarations themselves are in case.py."""

import builtins
import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from ..errors import UsageError, shown, suggest
from . import values

Test = Callable[[Any], Any]  # of a case
Tests = str | Mapping[str, Test]  # by name; a name alone means "the field is not at its default"


@dataclass(frozen=True, slots=True)
class Field:
    token: str = ""  # starts the field's word in an id; the value follows, unless the field is a flag
    default: Any = dataclasses.field(default_factory=lambda: MISSING)  # None is off, unless it `follows`
    name: str = ""  # name and type come from the annotation
    type: builtins.type = int

    # Values
    follows: str = ""  # the field whose value is the default
    within: tuple[float, float] | None = None
    choices: Collection[str] = ()
    valid: tuple[Callable[[Any], Any], str] | None = None  # any other test of a value, and its complaint
    excludes: tuple[str, ...] = ()  # attributes that must be off while it is on
    only_with: tuple[str, str] | None = None  # the attribute without which it has no effect, and its wording

    # Ids and suites
    regex: str = ""  # of the value in an id, if not that of its type
    in_every_id: bool = False  # even at its default
    bare: str = ""  # the word meant by the token alone, and by `true` in a suite
    canonical: Callable[[Any], Any] = lambda value: value  # from a suite's other spellings

    # Kernels
    keywords: Tests = ""  # the parameters that carry it, each with whether a case needs it
    compiled: builtins.type | None = None  # libraries usually compile in `bool(value)`, `int(value)`, ...
    covers: Tests = ""  # its lines in `difftest cases`

    # Shrinking
    simpler: tuple[Any, ...] = ()  # values to try, simplest first, if there are more than the default
    simpler_if: Callable[[Any, Any], bool] = lambda new, old: True
    along: tuple[dict[str, Any], ...] = ()  # other changes, tried in turn, if a simpler value gives no case

    # Conditions
    value: Test | None = None  # what a condition reads, if not the attribute
    price: float | None = 1.3  # of comparing a number; reports show the cheapest term. None for no terms
    multiples: tuple[int, ...] = ()  # for terms such as `seqlen_k % 128 != 0`
    on_term: bool = True  # whether its name alone is a term, if it is a switch

    @property
    def optional(self) -> bool:
        return self.default is None and not self.follows

    @property
    def is_number(self) -> bool:
        return self.type in (int, float)

    @property
    def is_switch(self) -> bool:
        """Whether a condition sees it as on or off."""
        return self.type in (bool, tuple) or (self.optional and not self.value)

    def checked(self, value: Any) -> Any:
        """Return a user's value as the field's plain type, or raise UsageError."""
        if type(value) is not self.type or self.type is tuple:
            value = values.CONVERTERS[self.type](self.name, value)
        if self.within and not self.within[0] <= value <= self.within[1]:
            why = "is out of range. Use {} to {:,}.".format(*self.within)
        elif self.choices and value not in self.choices:
            why = f"is unknown. {suggest(value, self.choices)}"
        elif self.valid and not self.valid[0](value):
            why = self.valid[1]
        else:
            return value
        raise UsageError(f"{self.name} = {shown(list(value) if self.type is tuple else value)} {why}")

    def getter(self) -> Test:
        """Return what reads the field for a condition. It gives "" where the field has no effect."""
        get = self.value or attrgetter(self.name)
        if only_with := self.only_with:
            needed, off = attrgetter(only_with[0]), self.type()
            return lambda case: get(case) if needed(case) else off
        return get

    def tests(self, tests: Tests) -> Mapping[str, Test]:
        """Return `keywords` or `covers` as a test for each name."""
        if isinstance(tests, str):
            get, default = attrgetter(self.name), self.default
            return {tests: lambda case: get(case) != default} if tests else {}
        return tests


def declare(token: str, default: Any = MISSING, **rest: Any) -> Any:
    """Return a dataclass field that carries a `Field`. `flag` is False by default, and `option` None."""
    default = None if "follows" in rest else default
    return dataclasses.field(default=default, metadata={Field: Field(token, default, **rest)})


flag, option = partial(declare, default=False), partial(declare, default=None)


def read_table(cls: Any) -> dict[str, Field]:
    """Return the `Field` of each of a dataclass's fields, with its name and type filled in."""
    types = {kind.__name__: kind for kind in values.CONVERTERS}
    return {
        f.name: replace(f.metadata[Field], name=f.name, type=types[str(f.type).split("[")[0].split()[0]])
        for f in dataclasses.fields(cls)
    }
