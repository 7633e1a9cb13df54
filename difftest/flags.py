"""The options that pytest and `difftest run` share."""

from typing import Any

OPTIONS: dict[str, dict[str, Any]] = {
    "impl": {
        "action": "append",
        "metavar": "[NAME=]IMPL",
        "help": "a name from `difftest impls`, FILE.py:FUNC or MODULE:FUNC; may be repeated "
        "(default: all that can run here)",
    },
    "case": {"action": "append", "metavar": "ID", "help": "run the case with this id; may be repeated"},
    "out": {"metavar": "DIR", "help": "where the results go (default: a new folder in reports/)"},
    "device": {"choices": ("cpu", "cuda"), "help": "default: cuda if torch sees a GPU"},
    "timeout": {"type": float, "metavar": "SECONDS", "help": "for one call of a kernel (default: 60)"},
    "compile-timeout": {
        "type": float,
        "metavar": "SECONDS",
        "help": "for compiling within a call, and for loading and judging (default: 600)",
    },
    "shard": {"metavar": "I/N", "help": "run the I-th of N parts, counting from 1"},
    "ledger": {"action": "append", "metavar": "FILE", "help": "your own known failures; may be repeated"},
    "resume": {"action": "store_true", "help": "complete the run in --out, or the latest in reports/"},
    "overwrite": {"action": "store_true", "help": "replace the results that are in --out"},
}
