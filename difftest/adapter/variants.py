"""Variants of the built-in adapters: `fmha+smem_p` is `fmha` with the option `smem_p`."""

import itertools

from ..errors import UsageError, suggest

# The module of each has a function `variant`, which takes the options as flags.
OPTIONS = {
    "fmha": ("smem_p", "unnormalized", "unpacked"),
    "fmha-sm90": ("unnormalized", "unpacked", "unsplit"),
    "dsv4": ("direct", "smem_p"),
}
ALL = "all"


def expand(name: str) -> list[str]:
    """The variants that a name stands for, each with its options in one order."""
    base, *chosen = name.split("+")
    if base not in OPTIONS:
        raise UsageError(f"{base!r} has no variants. Only these have: {', '.join(OPTIONS)}.")
    for option in chosen:
        if option not in (choices := (*OPTIONS[base], ALL)):
            raise UsageError(f"{base} has no option {option!r}. {suggest(option, choices)}")
    states = (
        [(option,)] if option in chosen else [(), (option,)] if ALL in chosen else [()]
        for option in OPTIONS[base]
    )
    return ["+".join(itertools.chain([base], *options)) for options in itertools.product(*states)]
