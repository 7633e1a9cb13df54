"""The cases of the suite `auto` for a loaded function."""

from collections.abc import Sequence

from ..spec.auto.classes import HEAD_DIMS, Sizes
from ..spec.auto.search import Search
from ..spec.case import Case
from .function import Implementation


def auto_cases(
    impl: Implementation, on_gpu: bool = False, seed: int = 0, others: Sequence[Case] = ()
) -> list[Case]:
    """Its cases, of which some may be `others`."""

    def declines(case: Case) -> str | None:
        try:
            return Implementation.declines(impl, case)  # A subclass would set the process up for each case.
        except Exception:
            return None  # The run will report that as this case's error.

    declared, own = impl.declared, impl.declared.own_format
    head_dims = declared.head_dims or (*HEAD_DIMS, *([own.head_dim] if own and own.head_dim else []))
    sizes = Sizes(head_dims, own.page_size if own else None, declared.tile_m, declared.tile_n)
    return Search(declines, sizes, seed).cases(on_gpu, others)
