"""Required features, a last stride other than 1, and an adapter that chooses its backend."""

from dataclasses import replace

import pytest
import torch
from difftest.impls import eager, sdpa
from support import check

from difftest import Case, check_case, implementation
from difftest.adapter.declaration import declaration_of
from difftest.adapter.load import known_failure_tables
from difftest.adapter.registry import ONLY_IF_NAMED, resolve
from difftest.adapter.support import Support
from difftest.errors import UsageError
from difftest.results.known_failures import consult, parse_entry

DENSE = Case.parse("bf16-h2-sq5-sk20-d16")


def paged(q, k, v, *, page_table, seqlens_k):
    return v


def test_a_case_without_a_required_feature_is_skipped():
    support = Support(implementation(requires=["page_table"])(paged))
    assert support.declines(DENSE) == "takes only cases with `page_table`"
    assert support.declines(Case.parse(f"{DENSE.id}-page16")) is None


def test_a_parameter_without_a_default_is_not_required():
    assert Support(paged).declines(DENSE) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"requires": ["page_tabel"]}, "Did you mean 'page_table'"),
        ({"requires": "max_seqlen_q"}, "no case turns 'max_seqlen_q' on or off"),
        ({"requires": "sinks"}, "needs a `sinks` parameter"),
        ({"any_last_stride": True, "contiguous": True}, "has a last stride of 1"),
        ({"dispatches_to": {"A": "a"}}, "Add known_failures"),
        ({"dispatches_to": ["a"]}, "a dict from backends"),
    ],
)
def test_a_declaration_that_cannot_hold_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Support(implementation(**options)(paged))


def test_a_last_stride_other_than_1_must_be_declared():
    reason = Support(paged).declines(Case.parse(f"{DENSE.id}-bhds"))
    assert reason == "does not declare any_last_stride=True"


@pytest.mark.parametrize(
    "case",
    ["bf16-h2-sq5-sk20-d16-bwd", "fp8-h2-sq5-sk20-d16", "fp16-b2-sq1-sk40-d16-len_ragged-packed-page16"],
)
def test_a_transposed_head_holds_the_same_values(case):
    assert check(eager.fp32, f"{case}-bhds").status == "pass"


def test_a_kernel_that_assumes_a_last_stride_of_1_fails():
    @implementation(any_last_stride=True)
    def kernel(q, k, v):
        return torch.softmax(q.float() @ k.float().mT / 4, -1).matmul(unit_stride(v).float()).to(q.dtype)

    def unit_stride(x):
        return x.as_strided(x.shape, (*x.stride()[:3], 1))

    assert check(kernel, DENSE).status == "pass"
    assert check(kernel, f"{DENSE.id}-bhds").status == "fail"


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ("causal-topleft-bwd", "FLASH_ATTENTION"),
        ("mask_random", "FLASH_ATTENTION, with an additive mask"),
        ("topk4", "FLASH_ATTENTION, with an additive mask"),
        ("dv8", "MATH"),
        ("bhds", "MATH"),
    ],
)
def test_sdpa_reports_the_backend_that_torch_chose(options, backend):
    result = check_case(sdpa.public, f"{DENSE.id}-{options}", device="cpu")
    assert (result.status, result.backend) == ("pass", backend)


def test_sdpa_takes_no_packed_sequences_on_which_cudnn_hangs():
    assert "cu_seqlens_q" in Support(sdpa.public).declines(Case.parse("bf16-b3-sq1-sk64-d64-packed"))


def test_sdpa_has_the_known_failures_of_the_chosen_backend_alone():
    tables = known_failure_tables(resolve(["sdpa"])[0], declaration_of(sdpa.public))["known"]
    entries = [parse_entry(table) for table in tables if table.get("device") == "cpu"]
    case = Case.parse("bf16-h2-sq20-sk20-d16-scale0-causal")
    result = check_case(sdpa.public, case, device="cpu")
    assert consult(entries, case, result).status == "known"
    for other in ("MATH", None):
        assert consult(entries, case, replace(result, backend=other)).status == "fail"


def test_adapters_that_have_not_run_on_a_gpu_run_only_if_named():
    assert not {spec.name for spec in resolve([])} & set(ONLY_IF_NAMED)
    assert all(spec.built_in for spec in resolve(list(ONLY_IF_NAMED)))
