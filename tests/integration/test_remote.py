"""xdist workers on other machines, played by execnet's socket servers on loopback that share no folder."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from execnet import XSpec
from support import LUCKY, difftest, environment, python, results
from torch.nn.functional import scaled_dot_product_attention as sdpa

from difftest import capture
from difftest.adapter.registry import Spec
from difftest.errors import UsageError
from difftest.plugin.agreement import joined
from difftest.plugin.remote_files import pack, unpack
from difftest.plugin.xdist_workers import XdistWorkers
from difftest.results.merge import merge
from difftest.results.records import ImplInfo, Run
from difftest.runner.discovery import Discovery, Subject
from difftest.runner.plan import Plan
from difftest.runner.process import Limits
from difftest.runner.sharing import WorkerSlot
from difftest.triage.groups import GroupedSummary

HELPER = """
import torch
def attend(q, k, v, scale):
    return (torch.softmax(q.float() @ k.float().mT * scale, -1) @ v.float()).to(q.dtype)
"""
# A machine that is doomed kills its own server in the middle of a case, between two implementations.
KERNEL = """
import os
from helper import attend

def first(q, k, v, *, scale):
    return attend(q, k, v, scale) * (2 if k.shape[2] == 13 else 1)

def second(q, k, v, *, scale, calls=[]):
    calls.append(1)
    if "DOOMED" in os.environ and len(calls) == 3:
        os.kill(int(open(os.environ["DOOMED"]).read()), 9)
        os.read(os.pipe()[0], 1)
    return attend(q, k, v, scale)
"""
LEDGER = '[[known]]\nimpl = "first"\nwhen = "seqlen_k == 13"\nreason = "thirteen"'
SWEEP = ["run", "s.toml", "--impl=k.py:first", "--impl=k.py:second", "--ledger=l.toml", "--out=out"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Starts a server, and gives its --tx. The controller's folder is the working directory."""
    servers = []

    def start(name, doomed=False):
        home = tmp_path / name
        folders = {key: home / key for key in ("HOME", "TMPDIR", "DIFFTEST_CACHE")}
        for folder in folders.values():
            folder.mkdir(parents=True)
        variables = (
            environment(share_fork_server=False)
            | folders
            | {"CUDA_VISIBLE_DEVICES": ""}
            | ({"DOOMED": home / "pid"} if doomed else {})
        )
        command = [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"]
        servers.append(subprocess.Popen(command, cwd=home, env=variables, stdout=subprocess.PIPE, text=True))
        (home / "pid").write_text(str(servers[-1].pid))
        port = re.search(r"'127\.0\.0\.1', (\d+)", servers[-1].stdout.readline())[1]
        return f"--tx=socket=127.0.0.1:{port}"

    (tmp_path / "controller").mkdir()
    monkeypatch.chdir(tmp_path / "controller")
    monkeypatch.setenv("DIFFTEST_CACHE", str(tmp_path / "controller/cache"))
    for name, text in {"k.py": KERNEL, "helper.py": HELPER, "l.toml": LEDGER}.items():
        Path(name).write_text(text)
    Path("s.toml").write_text("[[sweep]]\nhead_dim = 16\nseqlen_q = [4, 8]\nseqlen_k = [11, 12, 13, 14]")
    yield start
    for server in servers:
        server.kill()
        server.wait()
        server.stdout.close()


def test_the_others_finish_the_work_of_a_killed_worker(machine):
    with capture():
        sdpa(*torch.randn(3, 1, 2, 9, 16).bfloat16())
    done = difftest(*SWEEP[:2], "captures/suite.toml", *SWEEP[2:], machine("a"), machine("b", doomed=True))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "one worker less" in done.stdout
    stored = results()
    assert sorted(result["status"] for result in stored.values()) == ["known"] * 2 + ["pass"] * 16
    assert any(stored[case, "first"]["process"] != stored[case, "second"]["process"] for case, _ in stored)


def test_a_run_that_loses_its_last_worker_is_incomplete_until_it_is_resumed(machine):
    done = difftest(*SWEEP, machine("a", doomed=True))
    assert (done.returncode, "INCOMPLETE: 13 results missing" in done.stdout) == (2, True), done.stdout
    words = ["--resume", "--out", "out", "s.toml", "-d", machine("b"), "-p", "no:cacheprovider"]
    done = python("-m", "pytest", *words)
    assert (done.returncode, len(results())) == (0, 16), done.stdout + done.stderr
    assert json.loads(Path("out/run.json").read_text())["impls"][0]["argument"] == "k.py:first"


def test_a_worker_with_another_source_is_refused(machine, tmp_path):
    address = machine("a")
    (copy := tmp_path / "a/checkout").mkdir()
    (copy / "k.py").write_text(KERNEL)
    (copy / "helper.py").write_text(HELPER + "# edited")
    done = difftest("run", "--case", LUCKY, "--impl=k.py:first", "--out=out", f"{address}//chdir=checkout")
    assert (done.returncode, "helper.py in" in done.stderr, Path("out").exists()) == (4, True, False)


def test_a_module_travels_with_its_package_and_another_difftest_is_refused(project, monkeypatch):
    for name, text in {
        "__init__": "from . import a",
        "a": "",
        "k": "from .b import f",
        "b": "",
        "c": "",
    }.items():
        (project / "here/mine").mkdir(parents=True, exist_ok=True)
        (project / f"here/mine/{name}.py").write_text(text)
    specs = [Spec("mine.k:f", "mine.k:f", None, named=True)]
    monkeypatch.chdir("here")
    luggage = pack(specs)
    monkeypatch.chdir("..")
    with ExitStack() as stack:
        (spec,) = unpack(luggage, specs, stack)
        assert {path.stem for path in spec.file.parent.iterdir()} == {"__init__", "a", "b", "k"}
        with pytest.raises(UsageError, match="its difftest is not the controller's"):
            unpack(luggage | {"difftest": "other"}, specs, stack)


def found(device="cuda", version="1", fingerprint="a", unavailable="", **environment):
    info = ImplInfo("k", "k", True, version, unavailable, fingerprint)
    environment = {"gpu": "H100", "torch": "2.11", "capability": "9.0"} | environment
    return Discovery(device, environment, [], [Subject(None, info, [])])


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (found("cpu"), "the device is cpu"),
        (found(torch="2.9"), "torch is 2.9"),
        (found(gpu="B200", capability="10.0"), "capability is 10.0"),
        (found(version="2"), "k has version 2"),
        (found(fingerprint="b"), "k has another source"),
        (found(unavailable="install it"), "k is unavailable on one"),
    ],
)
def test_workers_may_differ_only_in_the_name_of_their_gpu(other, words):
    run = Run("", "cuda", found().environment, [found().subjects[0].info])
    assert joined(run, found(gpu="H200"))["gpu"] == "H100, H200"
    with pytest.raises(UsageError, match=words):
        joined(run, other)


def test_each_machine_deals_out_its_own_gpus(monkeypatch):
    specs = list(map(XSpec, ("ssh=a", "socket=b:1", "ssh=a", "socket=b:2", "ssh=a")))
    plan = Plan(Run("", "", {}, []), [], Limits(), [], lenient=False)
    workers = XdistWorkers(None, plan, None, None, None)
    workers._specs = specs
    slots = list(map(workers._slot, specs))
    assert slots == [WorkerSlot(0, 3), WorkerSlot(0, 2), WorkerSlot(1, 3), WorkerSlot(1, 2), WorkerSlot(2, 3)]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    given = [slot.share([2**36] * 2)[0] for slot in slots[::2]]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in given] == ["5", "7", "5"]


def test_shards_of_a_suite_that_changed_between_them_are_incomplete():
    def merged(*digests):
        info = ImplInfo("k", "k", True)
        runs = [Run("", "cpu", {}, [info], shard=f"{i}/2", shard_of=x) for i, x in enumerate(digests, 1)]
        return GroupedSummary(*merge([("s", run, []) for run in runs])).missing_shards

    assert (merged("a", "a"), len(merged("a", "b"))) == ([], 2)
