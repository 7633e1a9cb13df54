"""The two ways to get the products q.k and P @ V of a block: in float64, or on 16-bit tensor cores."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .blocks import ALIGN, Blocks, even_step, round_up
from .structures import DTYPES, Form

# The products of a row with V are summed in ranges of keys, so that fp32 loses far less than a kernel may.
_RANGE_KEYS, _FP16_RANGE_KEYS, _MOST_RANGES = 512, 256, 64


class Inputs(NamedTuple):
    """Contiguous."""

    q: Tensor
    k: Tensor
    v: Tensor


class Float64:
    """Exact for any inputs. `load` copies the operands of a group of heads."""

    kernel, planes, unit, logit_bytes = "weigh", (), ALIGN, 8

    def __init__(self, blocks: Blocks, inputs: Inputs) -> None:
        self._blocks, self._inputs = blocks, inputs

    def load(self, forms: list[Form]) -> Tensor:
        """Returns these forms of V."""
        blocks, (q, k, v) = self._blocks, self._inputs
        self._q = blocks.copy_queries(q, [Form.SIZE], wide=True)
        self._k = blocks.copy_keys(k, [Form.SIZE], wide=True)
        self._v, moments = blocks.copy_keys(v, forms, wide=True)
        return moments

    def logits(self) -> tuple[Any, ...]:
        """Returns what the kernel takes before its planes."""
        pairs = zip(map(self._blocks.own_rows, self._q), map(self._blocks.own_keys, self._k), strict=True)
        return tuple(torch.bmm(q, k.mT) for q, k in pairs)

    def values(self, logits: tuple[Any, ...], planes: Tensor) -> dict[str, Tensor]:
        """Returns the parts of e @ v, once the kernel has run."""
        block = self._blocks.block
        cut = min(max(block.cut - block.first_key, 0), block.width)
        halves, v = (cut, block.width - cut), self._blocks.own_keys(self._v)
        pairs = zip(logits[0].split_with_sizes(halves, 2), v.split_with_sizes(halves, 1), strict=True)
        return {
            name: torch.bmm(e, v) for name, (e, v) in zip(("early", "late"), pairs, strict=True) if v.shape[1]
        }


class Split:
    """As `Float64`, from pieces in bf16. It sets the block's bounds on its own errors: see docs/speed.md."""

    kernel, planes, logit_bytes = "weigh_split", ("lows",), 4

    def __init__(self, blocks: Blocks, inputs: Inputs) -> None:
        self._blocks, self._inputs, block = blocks, inputs, blocks.block
        q, k, v = (x.dtype for x in inputs)
        # A sum of products of two integers of this many bits fits in 23, so any order gives it exactly.
        self._bits = min(8, (23 - (block.head_dim - 1).bit_length()) // 2)
        # The rest of q.k is the product of these pieces, side by side. Two pieces hold 17 bits of a number.
        self._rest, dropped = ([Form.COARSE, Form.LOW], [Form.LOW, Form.FIRST]), 0.0
        if not q == k == torch.bfloat16:
            of_q = [Form.COARSE, Form.COARSE, Form.LOW, Form.LOW, Form.LOWER]
            self._rest = of_q, [Form.LOW, Form.LOWER, Form.FIRST, Form.SECOND, Form.FIRST]
            dropped = 2.0**-16 if q == k == torch.float16 else 2.0**-15
        self._depth, self._plain = round_up(block.head_dim, 8), bool(block.fp8_p) and q == torch.bfloat16
        if self._plain:  # FP8's bounds leave room for one product of whole numbers.
            pieces = [Form.FIRST, Form.SECOND][: 1 + (k != torch.bfloat16)]
            self._rest, dropped = ([Form.FIRST] * len(pieces), pieces), 2.0**-17 * (k == torch.float32)
        block.product_error = summing_error(len(self._rest[0]) * self._depth) + dropped

        fewest = _FP16_RANGE_KEYS if v == torch.float16 else _RANGE_KEYS
        self.unit = round_up(even_step(block.seqlen_k, max(fewest, block.seqlen_k // _MOST_RANGES)), ALIGN)
        self._late = range(block.cut // ALIGN * ALIGN, round_up(block.seqlen_k, ALIGN))
        block.pieces = 1 if v == torch.bfloat16 else 2
        # The lows are 2^-8 of the weights, and are summed over all the keys.
        summing = summing_error(max(self.unit, len(self._late))) + 2.0**-8 * summing_error(block.seqlen_k)
        # Two pieces drop up to 2^-17 of a V in fp32, and of a weight. In fp16 the kernel measures the latter.
        dropped = 2.0**-17 * ((v == torch.float32) + (block.dtype != DTYPES[torch.float16]))
        block.sum_error = 1.03 * (summing + dropped)

    def load(self, forms: list[Form]) -> Tensor:
        blocks, (q, k, v), block, depth = self._blocks, self._inputs, self._blocks.block, self._depth
        self._norms = (
            q.new_empty((block.heads, blocks.rows, 2), dtype=torch.float32),
            q.new_zeros((block.heads, 2), dtype=torch.float32),
        )
        q = blocks.copy_queries(q, [Form.SIZE, *self._rest[0]], bits=self._bits, norms=self._norms[0])[1]
        of_k = [Form.SIZE, *[Form.COARSE] * (not self._plain), *self._rest[1]]
        k = blocks.copy_keys(k, of_k, self.unit, bits=self._bits, norms=self._norms[1])[1]
        self._operands = [
            (q[..., :depth], k[..., :depth]),
            (q[..., depth:], k[..., (2 - self._plain) * depth :]),
        ]
        if not self._plain:
            self._operands.insert(1, (q[..., depth : 2 * depth], k[..., depth : 2 * depth]))
        early = [Form.EARLY_FIRST, Form.EARLY_SECOND][: block.pieces]
        both = blocks.copy_keys(v, [*early, *forms], self.unit)[1]
        self._early_v, moments = both.tensor_split([block.pieces * block.columns], 2)
        late = [Form.FIRST, Form.SECOND][: block.pieces]
        self._late_v = blocks.copy(v, late, True, self._late, range(block.cut, block.seqlen_k))[1]
        return moments

    def logits(self) -> tuple[Any, ...]:
        blocks = self._blocks
        sizes, *pairs = ((blocks.own_rows(q), blocks.own_keys(k).mT) for q, k in self._operands)
        first, *rest = (blocks.kernels.product(*pair) for pair in pairs)
        return first, rest[0] if rest else None, *self._norms, torch.bmm(*sizes)

    def values(self, logits: tuple[Any, ...], planes: Tensor) -> dict[str, Tensor]:
        block, product, v = (
            self._blocks.block,
            self._blocks.kernels.product,
            self._blocks.own_keys(self._early_v),
        )
        # With heads inside rows, each (head, range) is a fixed step from the last.
        ranges = planes[1].view(block.rows, -1, self.unit).transpose(0, 1)
        early = product(ranges, v.reshape(-1, self.unit, v.shape[2]))
        found = {"early": early.unflatten(0, (block.heads, -1)), "low": product(planes[0].transpose(0, 1), v)}
        low, high = (
            max(self._late.start, block.first_key),
            min(self._late.stop, block.first_key + block.width),
        )
        if low < high:
            both = planes[:2].flatten(0, 1).transpose(0, 1).narrow(2, low - block.first_key, high - low)
            late = product(both, self._late_v.narrow(1, low - self._late.start, high - low))
            found["late"] = late.unflatten(1, (2, -1))
        return found


def summing_error(terms: int) -> float:
    """Of a tensor core's sum in fp32, relative to the terms' sizes: twice what the pass rule grants."""
    return 2 * (terms / 16 + 4) * 2.0**-23
