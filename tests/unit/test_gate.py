"""The verdict on two stored runs, and its three files."""

import random
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from stored import GRID, MAP, info, store, sweep, wrong
from support import check

from difftest import Case, implementation
from difftest.cli import main
from difftest.tools.audit import serving

pytestmark = pytest.mark.usefixtures("project")

ODD = GRID[7]
PASS, FAIL = {"status": "pass", "ratios": {"element": 0.2}}, wrong()
KNOWN = wrong(status="known", reason="Later.")
WITH_LSE = PASS | {"ratios": {"element": 0.2, "lse": 0.1}}
HOSTILE = (
    "@octocat #1 [a](https://example.com) <img src=x> | `` \n\n```\n# x </testcase> \x00\x1b\ud800\uffff$(id)"
)


def only(status, diagnosis=""):
    return {"status": status, "diagnosis": diagnosis}


def gate(base, head, *words, **fields):
    """Each side is a list of results. `fields` are the head's run's."""
    code = main(
        ["gate", store("base", base), store("head", head, **fields), "--out=out", "--overwrite", *words]
    )
    return code, " ".join(Path("out/gate.md").read_text().split())


def odd_one(fields, usual=PASS):
    return sweep(
        "mine", lambda case: fields if case == ODD else usual, [c for c in GRID if fields or c != ODD]
    )


@pytest.mark.parametrize(
    ("before", "after", "code", "words"),
    [
        (PASS, PASS, 0, "PASSED: 180 results compared"),
        (PASS, FAIL, 1, "a wrong result"),
        (PASS, only("error"), 1, "an error"),
        (PASS, only("crash"), 1, "a crash"),
        (PASS, only("timeout"), 1, "a hang"),
        (None, FAIL, 1, "a wrong result"),
        (only("unsupported"), FAIL, 1, "a wrong result"),
        (FAIL, FAIL, 0, "1 failed before"),
        (FAIL, wrong(checks=("element", "bias")), 0, "still failing"),
        (wrong(checks=("lse",)), wrong(checks=("lse", "element")), 1, "a wrong result"),
        (FAIL, wrong(checks=("contract", "element")), 1, "a wrong result"),
        (FAIL, only("crash"), 1, "a crash"),
        (FAIL, only("timeout"), 1, "a hang"),
        (only("error"), only("crash"), 1, "a crash"),
        (only("crash"), only("crash"), 0, "still failing"),
        (only("crash"), FAIL, 0, "still failing"),
        (KNOWN, FAIL, 0, "still failing"),
        (KNOWN, only("crash"), 1, "a crash"),
        (FAIL, KNOWN, 0, "a known failure"),
        (PASS, KNOWN, 1, "now listed as a known failure"),
        (FAIL, only("known", "the worker was killed"), 1, "now listed as a known failure"),
        (PASS, only("unsupported"), 1, "now unsupported"),
        (FAIL, only("unsupported"), 1, "now unsupported"),
        (PASS, only("unavailable"), 1, "now unavailable"),
        (PASS, only("inconclusive"), 1, "now inconclusive"),
        (PASS, only("compiled"), 1, "now only compiled"),
        (PASS, None, 1, "missing from the head's run"),
        (WITH_LSE, PASS, 1, "the LSE is no longer returned"),
        (only("unsupported"), None, 0, "PASSED: 179"),
        (only("inconclusive"), only("inconclusive"), 0, "PASSED: 179"),
        (FAIL, PASS, 0, "1 fixed"),
        (KNOWN, PASS, 0, "1 fixed"),
        (None, PASS, 0, "New coverage"),
    ],
)
def test_what_one_changed_result_means(before, after, code, words):
    found, text = gate(odd_one(before), odd_one(after))
    assert found == code
    assert words in text


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"cases": [case.id for case in GRID] + ["bf16-sq1-sk1-d8"]}, "incomplete: 1 result missing"),
        ({"device": "cuda"}, "on one kind of machine"),
        ({"environment": {"torch": "2.13.0", "gpu": "B200"}}, "the head on cpu (B200)"),
        ({"impls": [info("mine", mode="emulated")]}, "native in the base and emulated in the head"),
        ({"shard": "1/2"}, "Merge the shards"),
        ({"doubts": ["It ran something else."]}, "It ran something else."),
    ],
)
def test_runs_that_are_not_comparable_are_refused(fields, reason, capsys):
    code, text = gate(sweep("mine"), sweep("mine"), **fields)
    assert (code, "REFUSED" in text, reason in text) == (4, True, True)
    assert reason in capsys.readouterr().err
    assert reason in ElementTree.parse("out/gate.xml").find(".//error").text
    assert reason in Path("out/gate.html").read_text()


@pytest.mark.parametrize(
    ("base", "head"),
    [
        *(
            (sweep("mine", lambda case, s=s: only(s)),) * 2
            for s in ("unsupported", "compiled", "error", "inconclusive")
        ),
        (sweep("mine", lambda case: only("unsupported")), sweep("mine")),
        (sweep("mine"), sweep("other")),
        (sweep("mine", cases=GRID[:9]), sweep("mine", cases=GRID[9:])),
        (sweep("peer") + sweep("mine", lambda case: only("unsupported")),) * 2,
    ],
)
def test_nothing_compared_is_never_a_pass(base, head):
    assert gate(base, head)[0] == 4


def test_another_torch_is_noted_and_compared():
    code, text = gate(sweep("mine"), sweep("mine"), environment={"torch": "2.14.0"})
    assert (code, "torch is 2.13.0 in the base and 2.14.0 in the head" in text) == (0, True)


def test_an_earlier_gate_is_kept_and_options_for_revisions_are_refused():
    assert gate(sweep("mine"), sweep("mine"))[0] == 0
    assert main(["gate", "head", "base", "--out=out"]) == 4
    assert "PASSED" in Path("out/gate.md").read_text()
    code, text = gate(sweep("mine"), sweep("mine"), "--suite=smoke")
    assert (code, "Leave out --suite" in text) == (4, True)


def errors(factor, seed=0, cases=GRID):
    noise = random.Random(seed)

    def outcome(case):
        rms = 1e-4 * factor(case) * noise.gauss(1, 0.01)
        return PASS | {"metrics": {"rms_error": rms, "max_error": 4 * rms}}

    return sweep("mine", outcome, cases)


@pytest.mark.parametrize(
    "when",
    ["dtype == 'fp16'", "head_dim == 32", "causal", "kv_tiles >= 4", "dtype == 'fp16' and head_dim == 128"],
)
def test_a_loss_in_one_slice_is_found_and_named(when):
    head = errors(lambda case: 1.15 if eval(when, {"kv_tiles": case.kv_tiles} | vars(case)) else 1, seed=1)
    code, text = gate(errors(lambda case: 1), head)
    assert (code, text.count("**Less accurate**"), f"When `{when}`" in text) == (1, 1, True)


@pytest.mark.parametrize(
    ("factor", "words", "code"),
    [
        (1.07, [], 0),
        (0.5, [], 0),
        (1.13, [], 1),
        (1.13, ["--max-error-growth=20"], 0),
        (1.07, ["--max-error-growth=5"], 1),
    ],
)
def test_growth_blocks_from_the_minimum(factor, words, code):
    assert gate(errors(lambda case: 1), errors(lambda case: factor, seed=1), *words)[0] == code


def test_a_case_of_few_elements_may_move_by_chance():
    tiny = Case(seqlen_q=1, seqlen_k=5, head_dim=8)
    base, head = (errors(lambda c, f=f: f if c == tiny else 1, cases=[*GRID, tiny]) for f in (1, 2))
    assert gate(base, head)[0] == 0


@pytest.mark.parametrize(("factor", "code"), [(2.2, 0), (5, 1)])
def test_fp32_has_room_for_the_order_of_its_sums(factor, code):
    cases = [Case(seqlen_q=128, seqlen_k=keys, head_dim=64, dtype="fp32") for keys in range(200, 210)]
    assert gate(errors(lambda case: 1, cases=cases), errors(lambda case: factor, cases=cases))[0] == code


@pytest.mark.parametrize(("digest", "code"), [("a", 0), ("b", 1), ("", 4)])
def test_same_bits(digest, code):
    usual = PASS | {"digest": "a"}
    sides = odd_one(usual, usual), odd_one(PASS | {"digest": digest}, usual)
    assert (gate(*sides, "--same-bits")[0], gate(*sides)[0]) == (code, 0)


def timed(milliseconds, spread=0.002, gpu="one"):
    rounds = [milliseconds * (1 + spread * step / 15) for step in range(-15, 15)]
    figures = dict.fromkeys(("median_ms", "low_ms", "high_ms", "tflops", "gbps"), milliseconds)
    return PASS | {"timing": figures | {"gpu": gpu, "rounds": rounds}}


@pytest.mark.parametrize(
    ("after", "words", "code", "expected"),
    [
        (timed(1.01), [], 0, "| same |"),
        (timed(1.05), [], 1, "up to 5.0% more time"),
        (timed(1.05), ["--max-slowdown=8"], 0, "| same |"),
        (timed(0.8), [], 0, "**Faster**"),
        (timed(1, spread=0.6), [], 4, "too noisy"),
        (timed(1.05, gpu="two"), [], 4, "two different cards"),
        (PASS, [], 1, "no longer timed"),
    ],
)
def test_timings(after, words, code, expected):
    found, text = gate(odd_one(timed(1)), odd_one(after), *words)
    assert (found, expected in text) == (code, True)


def test_noisy_timings_do_not_hide_a_block():
    assert gate(odd_one(timed(1)), odd_one(timed(1, spread=0.6), usual=FAIL))[0] == 1


def test_only_new_failures_block_on_the_page_and_fail_in_junit():
    old, new = wrong("old_fault"), wrong("new_fault", error_map=MAP)
    base = sweep("mine", lambda case: case.seqlen_q == 1 and old)
    gate(base, sweep("mine", lambda case: (case.seqlen_q == 1 and old) or (case.causal and new)))
    page = Path("out/gate.html").read_text().partition('id="others"')[0]
    assert "it is new_fault" in page
    assert "it is old_fault" not in page
    assert '<code class="when">causal</code>' in page
    assert '<figure class="map"' in page
    totals = ElementTree.parse("out/gate.xml").find("testsuite").attrib
    assert [totals[key] for key in ("tests", "failures", "errors", "skipped")] == ["181", "61", "0", "60"]


@pytest.mark.parametrize("refused", [False, True])
def test_hostile_text_stays_text(refused, capsys):
    text = HOSTILE.replace("\ud800", "")
    outcomes = {1: wrong(diagnosis=text.replace("\n", "\r")), 65: {"status": "unsupported", "reason": text}}
    head = sweep(text, lambda case: outcomes.get(case.seqlen_q))
    fields = {"environment": {"torch": HOSTILE}, "revision": HOSTILE, "doubts": [HOSTILE] * refused}
    assert gate(sweep(text), head, **fields)[0] == (4 if refused else 1)

    blocks = MarkdownIt("commonmark").enable("table").parse(Path("out/gate.md").read_text())
    tokens = [token for block in blocks for token in block.children or [block]]
    assert {token.type for token in tokens if "octocat" in token.content} <= {"code_inline", "fence"}
    assert any("octocat" in token.content for token in tokens)
    assert not [token for token in tokens if token.type.startswith(("html", "link", "image"))]
    assert refused or "120" in [token.content for token in tokens if token.type == "text"]  # a whole table
    assert "octocat" in ElementTree.tostring(ElementTree.parse("out/gate.xml").getroot(), "unicode")
    assert "<img" not in Path("out/gate.html").read_text()
    assert "\x1b" not in "".join(capsys.readouterr())


def test_the_comment_fits_however_much_went_wrong():
    names = [str(number) + "\U0001f600" * 300 for number in range(60)]
    failure = wrong(diagnosis="\U0001f600" * 5000)
    base = [result for name in names for result in sweep(name, cases=GRID[:4])]
    head = [result for name in names for result in sweep(name, lambda case: failure, GRID[:4])]
    code, text = gate(base, head, environment={str(key): "\U0001f600" * 5000 for key in range(50)})
    assert (code, "more findings" in text) == (1, True)
    assert Path("out/gate.md").stat().st_size < 60_000


def test_an_invariance_that_is_no_longer_declared_is_lost_coverage():
    results = odd_one(PASS)
    base = store("base", results, impls=[info("mine", invariances=["batch"])])
    assert main(["gate", base, store("head", results), "--out=out"]) == 1
    assert "batch_invariant is no longer declared" in Path("out/gate.md").read_text()


def test_two_runs_of_one_source_say_so():
    for prints, noted in (("aa", True), ("ab", False)):
        sides = [
            store(f"{prints}{i}", odd_one(PASS), impls=[info("mine", fingerprint=prints[i])]) for i in (0, 1)
        ]
        assert main(["gate", *sides, f"--out={prints}"]) == 0
        assert ("THE SAME Python source" in Path(prints, "gate.md").read_text()) == noted


def test_a_gradient_that_lost_accuracy_blocks_though_the_output_did_not():
    def side(*switches):
        function = implementation(backward=True)(serving.kernel(*switches))
        return [replace(check(function, "bf16-h8-hkv2-sq70-sk130-d64-bwd"), impl="mine")]

    assert gate(side(), side("exp2"))[0] == 0
    code, text = gate(side(), side("each_head_rounded"))
    assert (code, "dV's RMS error grew" in text, "dQ" in text) == (1, True, False)


def test_a_failure_that_spread_is_named():
    code, text = gate(odd_one(wrong(checks=("dq",))), odd_one(wrong(checks=("dq", "dv"))))
    assert (code, f"more checks there: dv on {ODD.id}" in text) == (1, True)
