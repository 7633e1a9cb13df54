"""The GPU that a kernel is built for when no GPU runs it."""

import os
import re
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

from ..errors import UsageError

VARIABLE = "DIFFTEST_COMPILE_FOR"


class Target(NamedTuple):
    capability: tuple[int, int]
    sms: int  # Persistent kernels compile this in, and FlashAttention chooses its kernel by it.

    @property
    def arch(self) -> str:
        """The architecture to compile for on this GPU."""
        major, minor = self.capability
        asked = os.environ.get("CUTE_DSL_ARCH", "")
        return asked if asked.startswith(f"sm_{major}") else f"sm_{major}{minor}{'a' * (major >= 9)}"

    def as_current_device(self) -> AbstractContextManager[object]:
        """Make torch give this GPU's capability and SM count."""
        if self == local_target():
            return nullcontext()
        major, minor = self.capability
        properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=self.sms)
        return patch.multiple(
            "torch.cuda",
            get_device_capability=lambda device=None: self.capability,
            get_device_properties=lambda device=None: properties,
        )


H100 = Target((9, 0), 132)


def named_target() -> Target | None:
    """The GPU that DIFFTEST_COMPILE_FOR names, if it is set."""
    if not (text := os.environ.get(VARIABLE)):
        return None
    if not (match := re.fullmatch(r"([89]|1[0-9])\.([0-9]):([1-9][0-9]{0,3})", text)):
        raise UsageError(
            f"{VARIABLE}={text}: write a compute capability of 8.0 or more and an SM count, "
            "as in 10.0:148 for a B200."
        )
    return Target((int(match[1]), int(match[2])), int(match[3]))


def local_target() -> Target | None:
    """This machine's GPU, if it has one."""
    import torch

    if not torch.cuda.is_available():
        return None
    return Target(
        torch.cuda.get_device_capability(), torch.cuda.get_device_properties(0).multi_processor_count
    )
