"""Variants of an adapter: `fmha+smem_p` is `fmha` with the option `smem_p`."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import UsageError, suggest

ALL = "all"
MOST_OPTIONS = 8  # +all loads every combination.


class UnknownVariant(UsageError):
    """The adapter loads, but lacks an option that was asked for."""


def split(argument: str) -> tuple[str, str]:
    """Return the adapter and its options: ("k.py:f", "+a+b") for `k.py:f+a+b`. A path may hold a +."""
    source, colon, rest = argument.rpartition(":")
    name, plus, options = rest.partition("+")
    return source + colon + name, plus + options


def options_of(factory: Callable[..., Any] | None) -> list[str]:
    """Return the parameters of a `variants=` function, in order."""
    if factory is None:
        return []
    parameters = inspect.signature(factory).parameters
    flags = all(each.default is False and each.kind != each.POSITIONAL_ONLY for each in parameters.values())
    if not flags or ALL in parameters or not 0 < len(parameters) <= MOST_OPTIONS:
        raise UsageError(
            f"variants: the function needs 1 to {MOST_OPTIONS} keyword parameters, each with the "
            f"default False, and none named {ALL!r}."
        )
    return list(parameters)


def expand(adapter: str, variant: str, options: Sequence[str]) -> list[str]:
    """Return the variants that `variant` stands for, each with its options in the declared order."""
    chosen = variant.split("+")[1:]
    if chosen and not options:
        raise UnknownVariant(f"{adapter!r} has no variants. An adapter declares them with variants=.")
    for option in chosen:
        if option not in (choices := (*options, ALL)):
            raise UnknownVariant(f"{adapter} has no option {option!r}. {suggest(option, choices)}")
    states = (
        [f"+{option}"] if option in chosen else ["", f"+{option}"] if ALL in chosen else [""]
        for option in options
    )
    return list(map("".join, itertools.product(*states)))
