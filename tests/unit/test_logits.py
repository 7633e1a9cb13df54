"""A bias that is one function in oracle/logits.py works in the reference, the gradients and the diagnosis."""

import pytest
import torch

from difftest import Case
from difftest.adapter.declaration import Declaration
from difftest.diagnosis.diagnose import diagnose
from difftest.inputs.generate import generate
from difftest.oracle import logits
from difftest.oracle.exact import ExactOracle


@pytest.fixture
def problem():
    return generate(Case.parse("bf16-b2-h4-hkv2-sq20-sk70-d16-causal-cap5-alibi-bwd"), torch.device("cpu"))


def attention(problem, factor=1.0, shift=50):
    q, k, v = (x.double().requires_grad_() for x in (problem.q, problem.k, problem.v))
    key, row = torch.arange(70), torch.arange(20)[:, None]
    s = (q @ k.repeat_interleave(2, 1).mT * problem.scale / 5).tanh() * 5
    s = s - factor * problem.alibi_slopes.double()[:, None, None] * (key - row - 50).abs()
    out = s.masked_fill(key > row + shift, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)
    out.backward(problem.dout.double())
    return {"out": out.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad}


def test_a_new_bias_is_in_the_reference_and_the_gradients(problem):
    oracle = ExactOracle(problem, frozenset(), True, 128)
    for name, x in attention(problem).items():
        torch.testing.assert_close(oracle.expected(name).exact, x)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"factor": 0}, "bias_ignored"),
        ({"factor": 1 / logits.LOG2E}, "bias_formula"),
        ({"shift": 51}, "mask_off_by_one"),
        ({"shift": 0}, "mask_alignment"),
    ],
)
def test_faults_of_a_new_bias_and_of_the_mask_are_told_apart(problem, fault, cause):
    oracle = ExactOracle(problem, frozenset(), True, 128)
    outputs = {"out": attention(problem, **fault)["out"].bfloat16()}
    assert diagnose(problem, oracle, oracle(outputs), outputs, Declaration()).cause == cause


def test_a_block_of_some_keys_has_their_columns_of_the_masks():
    problem = generate(Case.parse("bf16-b2-h2-sq9-sk40-d8-causal-win5_0-topk8"), torch.device("cpu"))
    rows, keys = torch.arange(9), torch.arange(1, 40, 3)
    whole, part = (logits.modifiers_of(problem, 1, 1, rows, x).hidden for x in (None, keys))
    assert torch.equal(whole[:, keys], part)
