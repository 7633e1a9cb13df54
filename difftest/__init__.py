"""Differential testing for attention kernels.

The names in `__all__` are the public API. Importing this package imports no torch.
"""

from pathlib import Path

from .adapter.declaration import implementation
from .adapter.facts import compiling, report_backend, timed
from .api import check_case, compute_reference, make_inputs
from .check.assertion import assert_attention_close
from .errors import Unavailable
from .inputs.formats import KVFormat
from .spec.case import Case
from .tools.capture.context import capture

__all__ = [
    "Case",
    "KVFormat",
    "Unavailable",
    "assert_attention_close",
    "capture",
    "check_case",
    "compiling",
    "compute_reference",
    "implementation",
    "make_inputs",
    "report_backend",
    "timed",
]

# In a checkout, `impls` and `cases` lie beside this package. An install moves them inside it.
_package = Path(__file__).parent
if not (_package / "impls").is_dir():
    __path__.append(str(_package.parent))
