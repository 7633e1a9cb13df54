"""Which calls get dirty shared memory and load. A mock stands in for the GPU's side."""

import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from support import KERNELS, LUCKY, check, results, run
from tiled import kernel

from difftest.check import contract, interference
from difftest.cli import main
from difftest.oracle.fused import launch

good, other = kernel(), kernel("p_in_fp32")


class Recorder:
    """Has a D for each dirtying, a Q for each quiet call, and an L for each call under load."""

    def __init__(self):
        self.events, self.loaded = "", False

    def dirty_shared_memory(self):
        self.events += "D"

    def loader(self):
        return self._load

    @contextmanager
    def _load(self, seed):
        self.loaded = True
        yield
        self.loaded = False

    def kernel(self, differs=lambda events: False):
        def attention(q, k, v, *, scale):
            self.events += "L" if self.loaded else "Q"
            return (other if differs(self.events) else good)(q, k, v, scale=scale, causal=False)

        return attention


@pytest.fixture
def recorder(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(contract, "interference_for", lambda call: (recorder, ""))
    return recorder


@pytest.mark.parametrize(("repeats", "events"), [(1, "DQD"), (2, "DQDQ"), (3, "DQDQL"), (8, "DQDQQQQLLL")])
def test_the_first_calls_are_dirtied_and_the_later_half_of_many_repeats_loaded(recorder, repeats, events):
    assert check(recorder.kernel(), f"{LUCKY}-rep{repeats}").status == "pass"
    assert re.sub("D+", "D", recorder.events) == events


def test_each_allocation_of_the_first_call_is_followed_by_a_dirtying(recorder):
    def attention(q, k, v, *, scale):
        recorder.events += "["
        torch.empty(8)
        recorder.events += "]"
        return good(q, k, v, scale=scale, causal=False)

    assert check(attention, LUCKY).status == "pass"
    assert recorder.events.startswith("D[D]")


def test_bits_that_differ_only_under_load_are_said_to(recorder):
    result = check(recorder.kernel(lambda events: events.endswith("QL")), f"{LUCKY}-rep8")
    assert result.cause == "race"
    assert "8 identical calls, but only under load from another stream, in the last 3:" in result.diagnosis


def test_load_is_not_blamed_for_bits_that_differ_without_it(recorder):
    result = check(recorder.kernel(lambda events: events.count("Q") > 3), f"{LUCKY}-rep8")
    assert "changed between 8 identical calls: " in result.diagnosis


@pytest.mark.parametrize(("device", "is_native"), [("cpu", True), ("cuda", False)])
def test_a_cpu_and_the_emulation_go_without(device, is_native):
    call = SimpleNamespace(arguments=[SimpleNamespace(device=torch.device(device))], is_native=is_native)
    assert interference.interference_for(call) == (None, "")


def test_kernels_that_do_not_load_give_a_warning_and_a_reason(monkeypatch):
    def broken(device):
        raise ImportError("no NVRTC")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", broken)
    with pytest.warns(UserWarning, match="without dirty shared memory and load.*no NVRTC"):
        reason = interference._built.__wrapped__(torch.device("cuda", 0))
    monkeypatch.setattr(contract, "interference_for", lambda call: (None, reason))
    assert check(good, LUCKY).undisturbed == "their kernels did not load: no NVRTC"


def test_the_summary_says_that_they_were_missing(project, capsys):
    run("--case", LUCKY, "--impl=fp32")
    (stored,) = results().values()
    (project / "out/results.jsonl").write_text(json.dumps(stored | {"undisturbed": "no NVRTC"}) + "\n")
    assert main(["report", "out"]) == 0
    assert "dirty shared memory and repeats under load, in 1 result: no NVRTC" in capsys.readouterr().out


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize("source", [interference.SOURCE, KERNELS / "delicate.cu"], ids=lambda path: path.name)
def test_nvrtc_builds_the_kernels(source, arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    assert launch.build(arch, source.read_text()).startswith(b"\x7fELF")
