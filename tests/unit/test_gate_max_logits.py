"""The gate treats max logits as it treats the LSE."""

import pytest
import sparse_mla
from test_gate_accuracy import gate, side

from difftest import implementation

pytestmark = pytest.mark.usefixtures("project", "no_hypotheses")

CASES = ("bf16-b2-h8-hkv1-sq8-sk40-d32-kisv-topk16-slots_full",)


def revision(change=lambda peak: peak, gain=1):
    @implementation(**sparse_mla.DECLARED)
    def attention(q, k, v, *, scale, physical_indices):
        pools = [(k, physical_indices, None)]
        out, lse, peak = sparse_mla.attend(q, pools, scale, None, 32, lambda x, i: x.flatten(0, 2)[i].float())
        return out * gain, lse.mT, change(peak.mT)

    return side(attention, CASES)


@pytest.mark.parametrize(
    ("base", "head", "code", "words"),
    [
        ({}, {}, 0, "PASSED"),
        ({}, {"change": lambda x: None}, 1, "max_logits is no longer returned"),
        ({}, {"change": lambda x: x + 1}, 1, "a wrong result"),
        ({"gain": 2}, {"gain": 2, "change": lambda x: x + 1}, 1, "a wrong result"),
        ({"change": lambda x: x + 0.1}, {"change": lambda x: x + 1}, 1, "max_logits is much further off"),
    ],
)
def test_losing_them_or_getting_them_wrong_blocks(base, head, code, words):
    found, text = gate(revision(**base), revision(**head))
    assert (found, words in text.replace("\\", "")) == (code, True), text
