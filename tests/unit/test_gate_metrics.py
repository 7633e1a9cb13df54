"""The errors that the gate compares are the same from the fused reference as from torch's."""

import pytest
from support import check
from test_fused import device, one_thread  # noqa: F401
from variants import VARIANTS

from difftest.oracle.fused import oracle


@pytest.mark.parametrize("name", ["plain", "unnormalized", "declared_prescale"])
def test_the_fused_reference_gives_the_same_errors(name, device, monkeypatch):  # noqa: F811
    case = "bf16-b2-h4-hkv2-sq40-sk20-d24-causal" + "-sinks" * (name == "unnormalized")
    fused = check(VARIANTS[name], case, device.type).metrics
    monkeypatch.setattr(oracle, "covers", lambda *_: False)
    assert fused["lse_exact_rms_error"] > 0
    assert fused == pytest.approx(check(VARIANTS[name], case, device.type).metrics, rel=1e-4)
