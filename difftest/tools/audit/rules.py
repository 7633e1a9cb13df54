"""The pass rules that kernel authors use today. Each sees the output of one call, and its gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...adapter.call import Outputs
from ...inputs.problem import Problem
from ...oracle.exact import ExactOracle
from ...oracle.logits import modifiers_of

Rule = Callable[[Outputs], bool]
COSINE, ALLCLOSE, FLASH = "cosine >= 0.99", "allclose 1e-2", "FlashAttention's"
_LOGITS = 2**22


def _eager_rows(problem: Problem, rows: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    """Attention with each intermediate rounded to the input dtype, and the scale applied to K."""

    def rounded(x: Tensor) -> Tensor:  # Autograd rounds the gradient here too.
        return x.to(problem.q.dtype).float()

    batch, heads = problem.q.shape[:2]
    k, v = (rounded(inputs[name].repeat_interleave(heads // problem.k.shape[1], 1)) for name in "kv")
    s = rounded(inputs["q"][:, :, rows] @ rounded(k * problem.scale).mT)
    if problem.softcap:
        s = rounded(rounded(rounded(s / problem.softcap).tanh()) * problem.softcap)
    at = modifiers_of(problem, torch.arange(batch)[:, None, None], torch.arange(heads)[:, None], rows)
    s = rounded(at.apply(s))
    empty = s.isneginf().all(-1, keepdim=True)
    s = s.masked_fill(empty, 0)
    lse = s.logsumexp(-1, keepdim=True)
    if "sinks" in inputs:
        lse = torch.logaddexp(lse, inputs["sinks"][:, None, None])
    p = rounded((s - lse).exp().masked_fill(empty, 0).nan_to_num())
    return rounded((p.to(problem.dtype_of("q")).float() if problem.quantized else p) @ v)


def _eager(problem: Problem) -> Outputs:
    (batch, heads, length, _), dout, parts = problem.q.shape, problem.dout, []
    inputs = {
        name: x.float().clone().requires_grad_(dout is not None)
        for name, x in problem.tensors.items()
        if name in ("q", "k", "v", "sinks")
    }
    if problem.k is problem.v:
        inputs["v"] = inputs["k"]
    for rows in torch.arange(length).split(max(1, _LOGITS // (batch * heads * problem.k.shape[2]))):
        out = _eager_rows(problem, rows, inputs)
        if dout is not None:
            out.backward(dout[:, :, rows].float())
        parts.append(out.detach())
    gradients = {f"d{name}": x.grad.to(problem.q.dtype) for name, x in inputs.items() if x.grad is not None}
    return {"out": torch.cat(parts, 2), **gradients}


def usual_rules(problem: Problem, oracle: ExactOracle) -> dict[str, Rule]:
    exact = {"out": oracle.reference.out}
    if problem.dout is not None:
        exact |= {name: gradient.exact for name, gradient in oracle.gradients.items()}
    right, eager = {name: x.to(problem.q.dtype) for name, x in exact.items()}, _eager(problem)
    # FlashAttention's tests allow a multiple of eager's worst error, and twice what any arithmetic costs.
    allowed = {
        name: (3 if problem.softcap or name != "out" else 2) * (eager[name].float() - x).abs().max()
        + 2 * (x + 0.3 - 0.3 - x).abs().max()
        for name, x in right.items()
    }

    def cosine(name: str, x: Tensor) -> bool:
        found = torch.cosine_similarity(x.double().flatten(), exact[name].flatten(), dim=0, eps=1e-300)
        return bool(found >= 0.99) or not (x.any() or right[name].any())

    def allclose(name: str, x: Tensor) -> bool:
        return torch.allclose(x.double(), exact[name], rtol=1e-2, atol=1e-2)

    def flash(name: str, x: Tensor) -> bool:
        # Its tests have no fp32, where eager attention makes almost no error.
        return problem.q.dtype == torch.float32 or bool(
            (x.float() - right[name]).abs().max() <= allowed[name]
        )

    def on_each(passes: Callable[[str, Tensor], bool]) -> Rule:
        """Where an input has a NaN, each rule is credited with comparing the NaNs too."""
        return lambda outputs: (
            not oracle.lost_nan(outputs["out"])
            and all(
                passes(name, x) for name, x in oracle.without_nan_spread(outputs).items() if name in exact
            )
        )

    return {COSINE: on_each(cosine), ALLCLOSE: on_each(allclose), FLASH: on_each(flash)}
