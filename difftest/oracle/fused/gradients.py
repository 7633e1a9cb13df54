"""oracle/gradients.py's sums, with float64 products for the gradients and bf16 ones for their bounds."""

import torch
from torch import Tensor

from ...inputs.problem import Problem
from ..gradients import Rows, Sums, dq_bound, steady_error
from ..logits import prescaled
from ..numerics import precision_of
from .blocks import Blocks, blocks_of
from .launch import Kernels, threads_for
from .reference import KEYS_FOR_A_THREAD, Bounds
from .structures import GRADIENT_PLANES, ROW_GRADIENT, Form, GradientPlanes

_LOGITS = 2**24
_PLANES = GRADIENT_PLANES.split()
_FORMS = (Form.SIZE, Form.SQUARE, Form.FIRST)
# After the gradient itself, each sum is the product of a plane and a form of k, q or dO.
_OF_DQ = (("random", 0), ("copied", 1), ("floor", 0), ("shifted", 2), ("shifted", 0))
_OF_DK = (("of_dk", 0), ("of_dk_squared", 1), ("floor", 0), ("shifted", 0), ("shifted_squared", 1))
_OF_DV = (("of_dv", 0), ("of_dv_squared", 1), ("lost", 0))


def fused_sums(
    kernels: Kernels, bounds: Bounds, problem: Problem, rows: Rows, numerics: frozenset[str]
) -> Sums:
    precision, (batch, heads_q, seqlen_q, head_dim) = precision_of(problem), problem.q.shape
    error = bounds.of_rows("error")
    steady = steady_error(problem, error, bounds.of_rows("magnitude"))
    named = {name: x.reshape(*error.shape[:3], -1) for name, x in rows._asdict().items()}
    of_rows = torch.cat([(named | {"steady": steady, "error": error})[name] for name in ROW_GRADIENT], 3)
    logit_q, scale = prescaled(problem.multiplied_q, problem.scale, numerics)

    def zeros(like: Tensor, count: int) -> list[Tensor]:
        shape = like.shape[:3].numel(), like.shape[3]
        return [
            like.new_zeros(shape, dtype=torch.float32 if part else torch.float64) for part in range(1 + count)
        ]

    dq, dk, dv = zeros(problem.q, len(_OF_DQ)), zeros(problem.k, len(_OF_DK)), zeros(problem.v, len(_OF_DV))
    gathered = False
    for blocks in blocks_of(kernels, problem, precision, scale=scale):
        _add_sums(blocks, logit_q, of_rows, dq, dk, dv)
        gathered = bool(blocks.block.gathered_keys)
    if gathered:  # Its rows are in the order of the queries.
        dq = [x.view(batch, seqlen_q, heads_q, head_dim).transpose(1, 2) for x in dq]
    exact, l1, squares, floor, shift, shift_size = (x.reshape(problem.q.shape) for x in dq)
    # bf16 may have raised a sum that cancels.
    shifted = (shift.abs() - 2.0**-7 * shift_size).clamp_(min=0) + (
        2 * precision.rounding + steady
    ) * shift_size
    return Sums(
        [exact.contiguous(), dq_bound(exact, l1, squares, floor, shifted, named["weight_error"]), floor],
        dk,
        dv,
    )


def _add_sums(blocks: Blocks, logit_q: Tensor, of_rows: Tensor, *totals: list[Tensor]) -> None:
    block, kernels, problem = blocks.block, blocks.kernels, blocks.problem
    assert problem.dout is not None
    inputs = [x.contiguous() for x in (problem.q, problem.dout, problem.k, problem.v, logit_q)]
    regrouped = block.rounding * (block.group > 1)
    for row_blocks in blocks.head_groups(_LOGITS):
        of_q, of_dout = (blocks.copy_queries(x, _FORMS[:2], wide=True) for x in inputs[:2])
        of_k, of_v = (
            blocks.copy_keys(inputs[2], _FORMS, wide=True),
            blocks.copy_keys(inputs[3], _FORMS[:1], wide=True),
        )
        for_logits = of_q[0] if logit_q is problem.q else blocks.copy_queries(inputs[4], (), wide=True)[0]
        for _ in row_blocks:
            q, q_forms, dout, dout_forms = map(blocks.own_rows, (*of_q, *of_dout))
            k, k_forms, v, v_sizes = map(blocks.own_keys, (*of_k, *of_v))
            p, ds = torch.bmm(blocks.own_rows(for_logits), k.mT), torch.bmm(dout, v.mT)
            sizes = torch.bmm(dout_forms[..., : block.columns], v_sizes.mT)
            planes, addresses = blocks.new_planes(_PLANES)
            launch = (
                "differentiate",
                block.heads * block.rows,
                threads_for(block.width // KEYS_FOR_A_THREAD),
                block,
            )
            kernels(
                *launch, p, ds, sizes, of_rows, float(problem.scale), regrouped, GradientPlanes(**addresses)
            )

            by_row, by_key = (
                dict(zip(_PLANES, x, strict=True))
                for x in (planes.transpose(1, 2), planes.permute(0, 2, 3, 1))
            )
            for sums, add, exact, operand, plane, forms, pairs in (
                (totals[0], _add_to_rows, ds, k, by_row, k_forms, _OF_DQ),
                (totals[1], _add_to_keys, ds.mT, q, by_key, q_forms, _OF_DK),
                (totals[2], _add_to_keys, p.mT, dout, by_key, dout_forms, _OF_DV),
            ):
                form = forms.split(operand.shape[2], 2)
                found = [
                    torch.bmm(exact, operand),
                    *(kernels.product(plane[name], form[i]) for name, i in pairs),
                ]
                add(blocks, sums, [x[..., : sums[0].shape[1]] for x in found])


def _add_to_rows(blocks: Blocks, totals: list[Tensor], found: list[Tensor]) -> None:
    block = blocks.block
    first = block.first_query * block.heads_kv + block.first_head
    for total, x in zip(totals, found, strict=True):
        blocks.own_rows(total.view(-1, blocks.rows, x.shape[2])[first : first + block.heads]).copy_(x)


def _add_to_keys(blocks: Blocks, totals: list[Tensor], found: list[Tensor]) -> None:
    block = blocks.block
    keys = slice(block.first_key, min(block.first_key + block.width, block.seqlen_k))
    heads, found = (
        slice(block.first_head, block.first_head + block.heads),
        [x[:, : keys.stop - keys.start] for x in found],
    )
    if not block.gathered_keys:
        for total, x in zip(totals, found, strict=True):
            total.view(-1, block.seqlen_k, x.shape[2])[heads, keys].add_(x)
        return
    head = torch.arange(heads.start, heads.stop, device=totals[0].device)
    query = head // block.heads_kv
    owner = (query + block.first_query) // block.entry_queries * block.heads_kv + head % block.heads_kv
    # An unused slot adds zeros.
    index = (
        owner[:, None] * block.entry_keys + blocks.given["gathered_keys"][query, keys].clamp(min=0)
    ).flatten()
    for total, x in zip(totals, found, strict=True):
        total.index_add_(0, index, x.flatten(0, 1))
