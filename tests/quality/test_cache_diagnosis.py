"""Diagnosis with a user's own cache format, with other conventions, and with a large cache."""

import functools
import math
from dataclasses import replace

import feature_faults
import pytest
import torch
from difftest.impls import eager
from support import check

import difftest
from difftest import Case
from difftest.adapter.declaration import Declaration, declaration_of, with_declaration
from difftest.diagnosis.diagnose import diagnose
from difftest.inputs.generate import generate
from difftest.oracle import logits
from difftest.oracle.exact import ExactOracle
from difftest.tools.audit import planted, sparse

E4M3 = torch.float8_e4m3fn
SPARSE = "bf16-b3-h3-hkv1-sq2-sk100-d64-kisv-topk32"


class Interleaved(difftest.KVFormat):
    """One tensor of bytes. A token has 3 float32 scales, 48 e4m3 and 16 bf16."""

    head_dim, block, rope = 64, 16, 16

    def pack(self, x):
        blocks = x[..., :48].float().unflatten(-1, (3, 16))
        scales = (blocks.abs().amax(-1) / 448).clamp(min=2.0**-30)
        parts = scales, (blocks / scales[..., None]).to(E4M3).flatten(-2), x[..., 48:].contiguous()
        return torch.cat([part.view(torch.uint8) for part in parts], -1)

    def unpack(self, packed, scales_read=lambda x: x, rope_read=lambda x: x):
        scales, codes, rope = packed.split([12, 48, 32], -1)
        scales = scales_read(scales.view(torch.float32)).repeat_interleave(16, -1)
        return torch.cat(
            [codes.view(E4M3).float() * scales, rope_read(rope.view(torch.bfloat16)).float()], -1
        )


def reading(**mistakes):
    @difftest.implementation(kv_formats=[Interleaved()])
    def attention(q, k, v, *, scale):
        keys = Interleaved().unpack(k, **mistakes).transpose(1, 2)
        return ((q.float() @ keys.mT * scale).softmax(-1) @ keys).to(q.dtype)

    return attention


@pytest.mark.parametrize(
    ("mistake", "cause", "words"),
    [
        ({"scales_read": lambda x: x.flip(-1)}, "cache_scale", "the wrong block (it fits: in reverse order)"),
        ({"scales_read": lambda x: x.roll(1, 1)}, "cache_scale", "the wrong token (it fits: the one before"),
        ({"rope_read": torch.zeros_like}, "rope", "(the last 16 columns) is dropped"),
        ({"rope_read": lambda x: x.view(E4M3)[..., :16]}, "rope", "is read as FP8"),
    ],
)
def test_a_misread_of_a_users_own_format_is_named(mistake, cause, words):
    case = "bf16-sq8-sk40-d64-kisv-kv_own"
    assert check(reading(), case).status == "pass"
    result = check(reading(**mistake), case)
    assert (result.cause, words in result.diagnosis) == (cause, True), result.diagnosis


def with_keywords(function, change):
    @functools.wraps(function)
    def attention(q, k, v, **given):
        return function(q, k, **{"v": v} | given | change(v=v, **given))

    return attention


def test_an_ignored_scale_of_v_is_named_though_it_is_only_a_factor():
    assert check(feature_faults.v_scale_ignored, "fp8-sq8-sk40-d16").cause == "fp8_scale"
    unscaled = with_keywords(eager.fp32, lambda v, **_: {"v": (v[0], torch.ones_like(v[1]))})
    assert check(unscaled, "bf16-sq8-sk40-d16-kv_fp8_head").cause == "cache_scale"


def redeclared(**changes):
    return with_declaration(sparse.kernel(), replace(declaration_of(planted.CORRECT["sparse"]), **changes))


@pytest.mark.parametrize(
    ("changes", "words", "hints"),
    [
        ({"lse_sink": True}, "-sinks-slots_full", ["declare lse_sink=False"]),
        ({"empty_lse": -math.inf}, "-slots_gaps", ["declare empty_lse=math.inf"]),
        (
            {"lse_sink": True, "empty_lse": -math.inf},
            "-sinks-infsinks-slots_gaps",
            ["declare lse_sink=False", "declare empty_lse=math.inf"],
        ),
        ({"max_logits": False}, "", ["declare max_logits=True"]),
        ({"q_format": "fp8_token", "kv_formats": (None,)}, "", ["leave q_format out"]),
    ],
)
def test_another_convention_is_told_its_declaration(changes, words, hints):
    diagnosis = check(redeclared(**changes), SPARSE + words).diagnosis
    assert all(hint in diagnosis for hint in hints), diagnosis


def test_a_gather_is_diagnosed_without_a_copy_of_every_key(monkeypatch):
    monkeypatch.setattr("difftest.diagnosis.evidence.rows_of", None)
    case = "bf16-b2-h2-hkv1-sq1-sk20000-d16-kisv-page64-topk64"
    assert check(feature_faults.logical_used_as_physical, case).cause == "topk_address"


def test_with_too_many_keys_it_says_that_hypotheses_were_skipped(monkeypatch):
    monkeypatch.setattr("difftest.diagnosis.diagnose._MOST_ELEMENTS", {"cpu": 1000})
    halved = with_keywords(eager.fp32, lambda v, **_: {"v": v / 2})
    assert check(halved, "bf16-sq8-sk20-d16").cause == "gain"
    assert "hypotheses were skipped" in check(halved, "bf16-sq8-sk40-d16").diagnosis


def test_a_newly_registered_mask_is_named_when_it_is_ignored(monkeypatch):
    problem = generate(Case.parse("bf16-h2-sq20-sk70-d16"), torch.device("cpu"))
    outputs = {"out": ExactOracle(problem, frozenset(), True, 128).reference.out.bfloat16()}
    # A field that the problem has already stands for the new one.
    monkeypatch.setitem(logits._MASKS, "extra_keys", lambda _, at: (at.keys + at.rows[..., None]) % 3 == 0)
    oracle = ExactOracle(problem, frozenset(), True, 128)
    found = diagnose(problem, oracle, oracle(outputs), outputs, Declaration())
    assert (found.cause, found.lines[0]) == ("mask_ignored", "extra_keys is ignored")


def paged_decode(keys_seen):
    def attention(q, k, v, *, scale, page_table, seqlens_k, window):
        length, page = int(seqlens_k[0]), k.shape[2]
        seen = keys_seen(length - 1 - window[0] if window else 0, length, page)
        k, v = (x[page_table[0].long(), 0].flatten(0, 1)[seen].float() for x in (k, v))
        return ((q.float() @ k.T * scale).softmax(-1) @ v).to(q.dtype)

    return attention


def test_a_window_that_starts_at_a_page_is_named():
    kernel = paged_decode(lambda first, length, page: slice(first // page * page, length))
    assert (
        "rounded down to the start of a page" in check(kernel, "bf16-sq1-sk300-d64-win90_0-page48").headline
    )


def test_a_few_dropped_keys_that_barely_fail_do_not_pass_for_lost_precision():
    kernel = paged_decode(lambda first, length, page: slice(first, length // 8 * 8))
    result = check(kernel, "fp16-sq1-sk4100-d256-page256-seed41")
    assert "(keys 4096-4099) is dropped" in result.headline
