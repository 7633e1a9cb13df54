"""The errors that users must tell apart."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """Bad input. The message says where it is and how to mend it, and is shown with no traceback."""


class Unavailable(Exception):
    """Raised by an implementation's `probe` when it cannot run here. The message is the remedy."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """The remedy for a misspelt word: the nearest choice if one is near, else all of them."""
    choices = list(choices)
    near = get_close_matches(str(word), choices, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(choices)}."
