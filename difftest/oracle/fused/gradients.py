"""oracle/gradients.py's sums. The logits and dO.v are float64 products, and the rest are in bf16."""

from functools import reduce

import torch
from torch import Tensor

from ...inputs.problem import Problem
from ..gradients import Rows, Sums, dq_bound, steady_error
from ..logits import prescaled
from ..numerics import precision_of
from .blocks import ALIGN, Blocks, blocks_of, even_step, round_up
from .launch import MOST_SHARED, Kernels, threads_for
from .products import summing_error
from .reference import KEYS_FOR_A_THREAD, Bounds
from .structures import GRADIENT_PLANES, ROW_GRADIENT, Form, GradientPlanes

_LOGITS = 36_000_000
# As in products.py, sums are taken in ranges of keys or rows.
_RANGE, _MOST_RANGES = 1024, 8
_SIZE, _SQUARE = Form.SIZE, Form.SQUARE
# The copies of k, q and dO. The pieces of each follow.
_OF_K, _OF_Q, _OF_DOUT = [_SQUARE, _SIZE], [_SIZE, _SQUARE, _SIZE, _SQUARE], [_SQUARE, _SIZE, _SIZE, _SIZE]
# After the gradient itself, each sum is the product of a plane and one of some neighbouring copies.
_DQ = (("random", 1, 1), ("copied", 0, 1), ("floor", 1, 1), ("weight", 1, 2))
_DK = (("of_dk", 0, 1), ("of_dk_squared", 1, 1), ("floor", 0, 1), ("weight", 2, 1), ("weight_squared", 3, 1))
_DV = (("p_squared", 0, 1), ("p", 1, 2), ("tiny", 3, 1))


class FusedSums:
    """Call it as `compute_gradients` does. `own_errors` then has the most that each sum is wrong by."""

    def __init__(self, kernels: Kernels, bounds: Bounds) -> None:
        self._kernels, self._bounds = kernels, bounds
        self.own_errors: dict[str, Tensor] = {}

    def __call__(self, problem: Problem, rows: Rows, numerics: frozenset[str]) -> Sums:
        self._problem, precision, bounds = problem, precision_of(problem), self._bounds
        self._regrouped = precision.rounding * (problem.q.shape[1] > problem.k.shape[1])
        self._logit_q, scale = prescaled(problem.multiplied_q, problem.scale, numerics)
        error = bounds.of_rows("error")
        steady = steady_error(problem, error, bounds.of_rows("magnitude"))
        named = {name: x.reshape(*error.shape[:3], -1) for name, x in rows._asdict().items()}
        self._rows = torch.cat(
            [(named | {"steady": steady, "error": error})[name] for name in ROW_GRADIENT], 3
        )
        # What multiplies each copy of q and of dO, for each row
        shift, rho, ones = (
            named["delta_error"] * abs(problem.scale),
            named["weight_error"],
            torch.ones_like(error),
        )
        of_p = precision.rounding + precision.exp + self._regrouped + rho
        self._of_q = torch.cat([ones, ones, shift, shift.square(), ones, ones][: 4 + self._pieces], 3).float()
        self._of_dout = torch.cat(
            [of_p.square(), of_p, steady, ones, ones, ones][: 4 + self._pieces], 3
        ).float()

        dq, dk, dv = (
            _zeros(x, sum(count for *_, count in sums))
            for x, sums in ((problem.q, _DQ), (problem.k, _DK), (problem.v, _DV))
        )
        self._longest, gathered = 0, False
        for blocks in blocks_of(self._kernels, problem, precision, scale=scale):
            self._add_sums(blocks, dq, dk, dv)
            gathered = bool(blocks.block.gathered_keys)
        for name in ("lse", "delta"):
            getattr(rows, name).copy_(self._rows[..., ROW_GRADIENT.index(name)].reshape(rows.lse.shape))
        if gathered:  # Its rows are in the order of the queries.
            batch, heads, queries, width = problem.q.shape
            dq = [x.view(batch, queries, heads, width).transpose(1, 2).contiguous() for x in dq]
        exact, l1, squares, floor, size, signed = (x.view(problem.q.shape) for x in dq)
        # bf16 may have raised a sum that cancels.
        shifted = (
            (signed.abs_() - 2.0**-7 * size)
            .clamp_(min=0)
            .addcmul_((2 * precision.rounding + steady).float(), size)
        )
        bound = dq_bound(exact, l1, squares, floor, shifted.mul_(shift.float()), rho.float())

        # Two pieces drop 2^-17 of P, of dS and of a k in float64. dS and the parts are in float32.
        relative = 1.03 * (
            summing_error(self._longest) + 2.0**-17 * (1 + (problem.k.itemsize > 2)) + 2.0**-19
        )
        # Each first sum of a bound is at least this multiple of the gradient's 1-norm.
        of_ds, of_p = 2 * precision.rounding + precision.exp, precision.rounding + precision.exp
        pairs = {"dq": (l1, of_ds), "dk": (dk[1], of_ds), "dv": (dv[2], of_p)}
        self.own_errors = {name: x * (relative / least) for name, (x, least) in pairs.items()}
        return Sums([exact, bound, floor], dk, [dv[0], dv[2], dv[1], dv[3].add_(dv[4])])

    @property
    def _pieces(self) -> int:
        return 1 if self._problem.q.dtype == self._problem.k.dtype == torch.bfloat16 else 2

    def _add_sums(self, blocks: Blocks, *totals: list[Tensor]) -> None:
        block, kernels, problem = blocks.block, self._kernels, self._problem
        assert problem.dout is not None
        q, dout, k, v, logit_q = (
            x.contiguous() for x in (problem.q, problem.dout, problem.k, problem.v, self._logit_q)
        )
        pieces = [Form.FIRST, Form.SECOND][: self._pieces]
        # Without a softcap, a weight is P. In bf16, t is below 2^-119.
        same = {} if block.softcap else {"weight": "p", "weight_squared": "p_squared"}
        names = [
            x
            for x in GRADIENT_PLANES.split()
            if x not in same and (x != "tiny" or block.underflow > 2.0**-100)
        ]
        for row_blocks in blocks.head_groups(_LOGITS, unit := _range(block.seqlen_k)):
            of_q = (
                blocks.copy_queries(logit_q, (), wide=True)[0],
                blocks.copy_queries(q, _OF_Q + pieces, factors=self._of_q)[1],
            )
            of_dout = blocks.copy_queries(dout, _OF_DOUT + pieces, wide=True, factors=self._of_dout)
            of_k, of_v = (
                blocks.copy_keys(x, forms, unit, wide=True)
                for x, forms in ((k, _OF_K + pieces), (v, [_SIZE]))
            )
            for _ in row_blocks:
                wide_q, q_forms, wide_dout, dout_forms = map(blocks.own_rows, (*of_q, *of_dout))
                wide_k, k_forms, wide_v, v_sizes = map(blocks.own_keys, (*of_k, *of_v))
                sizes = dout_forms.narrow(2, 3 * block.columns, block.columns)
                products = (
                    torch.bmm(wide_q, wide_k.mT),
                    torch.bmm(wide_dout, wide_v.mT),
                    torch.bmm(sizes, v_sizes.mT),
                )
                planes, addresses = blocks.new_planes(names)
                block.cached = (shared := 8 * block.width) <= MOST_SHARED
                kernels(
                    *(
                        "differentiate",
                        block.heads * block.rows,
                        threads_for(block.width // KEYS_FOR_A_THREAD),
                        block,
                    ),
                    *(
                        *products,
                        self._rows,
                        self._bounds.own_error is not None,
                        float(problem.scale),
                        self._regrouped,
                    ),
                    GradientPlanes(**addresses),
                    shared=shared * block.cached,
                )
                del products
                by_row = dict(zip(names, planes.transpose(1, 2), strict=True))
                by_row |= {name: by_row[other] for name, other in same.items()}
                by_key = {name: x.mT for name, x in by_row.items()}
                _add_to_rows(blocks, totals[0], self._products(by_row, "ds", k_forms, len(_OF_K), _DQ, unit))
                of_rows = _range(block.rows)
                _add_to_keys(
                    blocks, totals[1], self._products(by_key, "ds", q_forms, len(_OF_Q), _DK, of_rows)
                )
                _add_to_keys(
                    blocks, totals[2], self._products(by_key, "p", dout_forms, len(_OF_DOUT), _DV, of_rows)
                )

    def _products(
        self,
        planes: dict[str, Tensor],
        name: str,
        copies: Tensor,
        first_piece: int,
        sums: tuple[tuple[str, int, int], ...],
        step: int,
    ) -> list[Tensor]:
        """The gradient, from the plane `name` and its low part, and then each sum that has its plane."""
        product, width = self._kernels.product, copies.shape[2] // (first_piece + self._pieces)
        pieces, high = copies[..., first_piece * width :], planes[name]
        # The lows are 2^-8 of the whole, and are summed in one range.
        self._longest = max(self._longest, min(step, high.shape[2]) + high.shape[2] // 256 + 1)
        whole = product(planes[f"{name}_low"], pieces)
        if len(high) == 1 and high.shape[2] % step == 0:
            ranges = high[0].unflatten(1, (-1, step)).transpose(0, 1)
            whole += product(ranges, pieces[0].unflatten(0, (-1, step))).sum(0)
        else:
            for pair in zip(high.split(step, 2), pieces.split(step, 1), strict=True):
                whole += product(*pair)
        found = [reduce(torch.add, whole.split(width, 2))]
        for plane, first, count in (each for each in sums if each[0] in planes):
            found += product(planes[plane], copies.narrow(2, first * width, count * width)).split(width, 2)
        return found


def _range(count: int) -> int:
    return round_up(even_step(count, max(_RANGE, count // _MOST_RANGES)), ALIGN)


def _zeros(like: Tensor, count: int) -> list[Tensor]:
    """The gradient in float64, and this many sums in float32."""
    shape = like.shape[:3].numel(), like.shape[3]
    return [like.new_zeros(shape, dtype=torch.float64), *like.new_zeros((count, *shape), dtype=torch.float32)]


def _add_to_rows(blocks: Blocks, totals: list[Tensor], found: list[Tensor]) -> None:
    block, width = blocks.block, totals[0].shape[1]
    first = block.first_query * block.heads_kv + block.first_head
    for total, x in zip(totals, found, strict=True):
        blocks.own_rows(total.view(-1, blocks.rows, width)[first : first + block.heads]).copy_(x[..., :width])


def _add_to_keys(blocks: Blocks, totals: list[Tensor], found: list[Tensor]) -> None:
    block, width = blocks.block, totals[0].shape[1]
    keys = slice(block.first_key, min(block.first_key + block.width, block.seqlen_k))
    heads = slice(block.first_head, block.first_head + block.heads)
    pairs = zip(totals, (x[:, : max(0, keys.stop - keys.start), :width] for x in found), strict=False)
    if not block.gathered_keys:
        for total, x in pairs:
            total.view(-1, block.seqlen_k, width)[heads, keys].add_(x)
        return
    head = torch.arange(heads.start, heads.stop, device=totals[0].device)
    query = head // block.heads_kv
    owner = (query + block.first_query) // block.entry_queries * block.heads_kv + head % block.heads_kv
    # An unused slot adds zeros.
    index = owner[:, None] * block.entry_keys + blocks.given["gathered_keys"][query, keys].clamp(min=0)
    for total, x in pairs:
        total.index_add_(0, index.flatten(), x.flatten(0, 1).to(total.dtype))
