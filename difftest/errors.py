"""The errors that users must tell apart, and the wording that their messages share."""

import errno
import re
import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

_LONG_WORD = re.compile(r"(\S{150})\S{100,}(\S{50})")
_HALF = 2000  # characters kept from each end of a message: the cause comes first, and the remedy last
_FULL = "Free some space, or write to another disk."
_REMEDIES = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EFBIG: "Raise `ulimit -f`, or write to another disk.",
    errno.ENAMETOOLONG: "Use a shorter name.",
}


class UsageError(ValueError):
    """Bad input. The message says where it is and how to mend it, and is shown with no traceback."""

    def __init__(self, message: str) -> None:
        if len(message) > 2 * _HALF:
            message = f"{message[:_HALF]}...{message[-_HALF:]}"
        super().__init__(_LONG_WORD.sub(r"\1...\2", message))


class WriteError(UsageError):
    """A file could not be written, as on a full disk."""


class DebuggerQuit(KeyboardInterrupt):
    """It ends a run as Ctrl-C does. Under this name, pytest reports it in one line, with no traceback."""


class Unavailable(Exception):
    """Raised by an implementation's `probe` when it cannot run here. The message is the remedy."""


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 200, 80

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print more than 4,300 digits.
        return repr(x) if abs(x) < 10**40 else f"a number of {x.bit_length():,} bits"


shown = _Brief().repr  # a user's value in a message, however long or deep it is


def explain(error: OSError, remedy: str = "Check the path and its permissions.") -> str:
    """The system's reason, and the remedy for it."""
    return f"{error.strerror or error}. {_REMEDIES.get(error.errno or 0, remedy)}"


def suggest(word: object, choices: Iterable[str]) -> str:
    """The remedy for a misspelt word: the nearest choice if one is near, else all of them."""
    choices = list(choices)
    near = get_close_matches(word[:1000] if isinstance(word, str) else shown(word), choices, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(choices)}."
