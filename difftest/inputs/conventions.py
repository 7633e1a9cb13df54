"""The declarations of a kernel that change a case's inputs or its right answer."""

import math
from dataclasses import dataclass

from .formats import KVFormat

NO_KEY = -math.inf  # the LSE of a row with no key


@dataclass(frozen=True, eq=False)
class Conventions:
    own_format: KVFormat | None = None
    q_format: KVFormat | str | None = None
    lse_sink: bool = True
    empty_lse: float = NO_KEY
    blackwell_fp8: bool = False  # its FP8 sums are in fp32, even where Hopper emulates it

    @property
    def inputs_key(self) -> tuple[int, int | str]:
        """Equal for kernels that get the same values. A user's format need not be hashable."""
        return id(self.own_format), self.q_format if isinstance(self.q_format, str) else id(self.q_format)

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for kernels that share a problem and its reference."""
        return self.inputs_key, self.lse_sink, self.empty_lse, self.blackwell_fp8


USUAL = Conventions()
