"""The Action's step and the example workflow, run as a runner would run them, and linted."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from support import LUCKY, ROOT, environment, statuses

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
(STEP,) = ACTION["runs"]["steps"]
WORKFLOW_TEXT = (ROOT / "examples/difftest.yml").read_text()
WORKFLOW = yaml.safe_load(WORKFLOW_TEXT)
TWO_TILES = "bf16-sq8-sk300-d16-rising"
HOSTILE = ["$(touch pwned)", "`touch pwned`", "a; touch pwned", "'\" && touch pwned #", "*", "$HOME  \\n"]


class Outcome(NamedTuple):
    code: int
    printed: str
    summary: str
    folder: Path


def git(*words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit(name, text):
    Path(name).write_text(text)
    git("add", name)
    git("commit", "-qm", name)
    return git("rev-parse", "HEAD")


class Runner:
    """A pull request that loses the rescale, into a branch that has moved on since the event."""

    def __init__(self, home, monkeypatch):
        self.home, self.action, self.chdir = home, ROOT, monkeypatch.chdir
        self.queue_base = ""
        self.share_fork_server = False  # The tests' one would run this checkout, not the installed copy.
        for name in ("temp", "origin"):
            (home / name).mkdir()
        self.chdir(home / "origin")
        git("init", "-qb", "main")
        kernel = (ROOT / "examples/kernel.py").read_text()
        self.fork_point = commit("kernel.py", kernel)
        git("switch", "-qc", "proposed")
        commit("kernel.py", kernel.replace("out * rescale", "out"))
        self.proposed = commit("notes", "so that the parent is not the base")
        git("switch", "-q", "main")
        self.event = {"head": self.proposed, "base": commit("other", "1")}
        self.tip = commit("other", "2")
        git("switch", "-qc", "merge")
        git("merge", "-qm", "merge", "proposed")
        self.merge = git("rev-parse", "HEAD")

    def check_out(self, branch="merge", depth=2):
        shallow = [f"--depth={depth}"] if depth else []
        git("clone", "-q", *shallow, "-b", branch, f"file://{self.home}/origin", str(self.home / "work"))
        self.chdir(self.home / "work")

    def step(self, **inputs):
        inputs = {name.replace("_", "-"): str(value) for name, value in inputs.items()}
        assert inputs.keys() <= ACTION["inputs"].keys()
        inputs = {name: each.get("default", "") for name, each in ACTION["inputs"].items()} | inputs
        context = {f"inputs.{name}": value for name, value in inputs.items()}
        context |= {f"github.event.pull_request.{end}.sha": sha for end, sha in self.event.items()}
        context["github.event.merge_group.base_sha"] = self.queue_base
        context["github.action_path"] = str(self.action)
        env = {name: context[text.strip("${} ")] for name, text in STEP["env"].items()}
        files = {name: self.home / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
        for file in files.values():
            file.write_text("")
        env |= {name: str(file) for name, file in files.items()} | {"RUNNER_TEMP": str(self.home / "temp")}
        # pip reads the last of these backwards: 0 turns the isolation off.
        env |= {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_IGNORE_INSTALLED": "1"}
        env |= {"PIP_NO_BUILD_ISOLATION": "0"}
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", STEP["run"]],
            env=environment(self.share_fork_server) | env,
            capture_output=True,
            text=True,
            timeout=550,
            check=False,
        )
        outputs = dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
        assert outputs.keys() == ACTION["outputs"].keys()
        assert outputs["exit-code"] == str(done.returncode)
        assert not list(self.home.rglob("pwned"))
        summary = files["GITHUB_STEP_SUMMARY"].read_text()
        return Outcome(done.returncode, done.stdout + done.stderr, summary, Path(outputs["folder"]))

    def spy(self, **inputs):
        """The outcome, and each command that the step gave to Python."""
        python, calls = self.home / "a spy", self.home / "calls"
        python.write_text(
            f"#!{sys.executable} -S\nimport json, os, sys\n"
            "call = [sys.argv[1:], os.environ.get('DIFFTEST_CACHE')]\n"
            f"print(json.dumps(call), file=open({str(calls)!r}, 'a'))\n"
        )
        python.chmod(0o755)
        calls.write_text("")
        outcome = self.step(**{"impl": "kernel.py:attention", "python": python} | inputs)
        return outcome, [json.loads(line) for line in calls.read_text().splitlines()]


@pytest.fixture
def runner(tmp_path, monkeypatch):
    return Runner(tmp_path, monkeypatch)


@pytest.fixture
def python(runner):
    """An environment with no difftest, which borrows the dependencies. The Action gets its own checkout."""
    runner.action = runner.home / "the action"
    for name in ("difftest", "impls", "cases", ".ci"):
        shutil.copytree(ROOT / name, runner.action / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, runner.action)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", runner.home / "env"], check=True)
    (site,) = runner.home.glob("env/lib/python*/site-packages")
    borrowed = [path for path in sys.path if path.startswith(sysconfig.get_path("purelib"))]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    (site / "nvidia").symlink_to(Path(sysconfig.get_path("purelib"), "nvidia"))  # NVRTC is looked for here.
    return runner.home / "env/bin/python"


def test_it_installs_itself_and_gives_the_gates_verdict(runner, python):
    runner.check_out()
    for name in ("pip", "difftest"):
        Path(f"{name}.py").write_text("open('pwned', 'w')")
    inputs = {"impl": "kernel.py:attention", "suite": "", "case": f"{LUCKY}\n{TWO_TILES}\n"}
    inputs |= {"python": python, "device": "cpu", "workers": 0}
    blocked = runner.step(**inputs)
    assert blocked.code == 1, blocked.printed
    assert python.with_name("difftest").exists()
    assert blocked.summary == (blocked.folder / "gate.md").read_text()
    assert TWO_TILES in blocked.summary
    sides = [statuses(blocked.folder / side)[TWO_TILES, "attention"] for side in ("base", "head")]
    assert sides == ["pass", "fail"]

    runner.share_fork_server = True
    passed = runner.step(**inputs, base="HEAD", head="HEAD^1")
    assert (passed.code, passed.folder != blocked.folder) == (0, True), passed.printed

    refused = runner.step(**inputs | {"impl": "$(touch pwned).py:attention"})
    assert (refused.code, "touch pwned" in refused.summary) == (4, True), refused.printed


def test_compile_only_builds_a_kernel_and_is_not_green_for_one_that_has_no_build(runner, python):
    pytest.importorskip("cutlass")
    runner.check_out(depth=1)
    inputs = {"suite": "", "case": "bf16-sq128-sk128-d64", "python": python, "workers": 0}
    built = runner.step(**inputs, impl="fmha", compile_only="true", extras="cute", cache="a cache")
    assert (built.code, list(statuses(built.folder).values())) == (0, ["compiled"]), built.printed
    assert "\n    COMPILED ONLY" in built.summary
    assert list(Path("a cache").iterdir())
    runner.share_fork_server = True
    assert runner.step(**inputs, impl="kernel.py:attention", compile_only="true").code != 0


@pytest.mark.parametrize(
    ("branch", "depth", "base", "head"),
    [("merge", 2, "tip", "merge"), ("merge", 0, "tip", "merge"), ("proposed", 0, "fork_point", "proposed")],
)
def test_the_base_is_what_the_change_builds_on(runner, branch, depth, base, head):
    runner.check_out(branch, depth)
    words = runner.spy()[1][-1][0]
    assert words[words.index("gate") + 1 :][:2] == [getattr(runner, base), getattr(runner, head)]


def test_a_merge_by_the_author_is_not_taken_for_githubs(runner):
    git("switch", "-q", "proposed")
    git("merge", "-qm", "catch up", runner.event["base"])
    runner.event["head"] = git("rev-parse", "HEAD")
    runner.check_out("proposed", 0)
    words = runner.spy()[1][-1][0]
    assert words[words.index("gate") + 1] == runner.event["base"]


@pytest.mark.parametrize(
    ("branch", "depth", "message"),
    [("merge", 1, "fetch-depth"), ("proposed", 2, "fetch-depth"), ("main", 0, "none of the pull request")],
)
def test_a_checkout_that_lacks_either_side_is_refused(runner, branch, depth, message):
    runner.event["base"] = runner.tip
    runner.check_out(branch, depth)
    outcome, calls = runner.spy()
    assert (outcome.code, calls, message in outcome.summary) == (4, [], True)


def test_another_event_needs_a_base(runner):
    runner.event = {"head": "", "base": ""}
    runner.check_out()
    assert "Set the input base" in runner.spy()[0].summary
    assert runner.spy(base="HEAD^")[0].code == 0


@pytest.mark.parametrize(
    ("branch", "depth", "refusal"),
    [("proposed", 0, ""), ("proposed", 2, "fetch-depth"), ("start", 0, "no ref")],
)
def test_a_merge_group_is_compared_with_its_base(runner, branch, depth, refusal):
    git("branch", "start", runner.fork_point)
    runner.event, runner.queue_base = {"head": "", "base": ""}, runner.fork_point
    runner.check_out(branch, depth)
    outcome, calls = runner.spy()
    if refusal:
        assert (outcome.code, calls, refusal in outcome.summary) == (4, [], True)
    else:
        words = calls[-1][0]
        assert words[words.index("gate") + 1 :][:2] == [runner.fork_point, runner.proposed]


def test_flash_attention_2_is_built_beside_the_torch_that_was_installed_first(runner):
    runner.check_out()

    def installs(extras):
        return [words[5:] for words, _ in runner.spy(extras=extras)[1] if "pip" in words]

    first, second = installs("cute,fa2")
    assert (first[0], second) == (str(ROOT), ["--no-build-isolation", f"{ROOT}[cute,fa2]"])
    assert installs("cute") == [[f"{ROOT}[cute]"]]


def evaluate(text, context):
    """The workflow's expressions use only operators that Python has under other names."""

    def value(expression):
        code = re.sub(
            r"github\.[\w.]+", lambda name: repr(context.get(name[0])), " ".join(expression.split())
        )
        return eval(
            code.replace("&&", "and").replace("||", "or").replace("!(", "not (").replace("always()", "1")
        )

    return (
        re.sub(r"\$\{\{(.*?)\}\}", lambda match: str(value(match[1])), text) if "${{" in text else value(text)
    )


def started_by(event="pull_request", action="synchronize", label=None, repository="ours"):
    """The concurrency group, the jobs' names, and those of the jobs that do something."""
    context = {"event_name": event, "event.action": action, "event.label.name": label, "repository": "ours"}
    context |= {"event.pull_request.head.repo.full_name": repository, "ref": event, "run_id": 7}
    context = {f"github.{key}": value for key, value in context.items()}
    jobs = {evaluate(job.get("name", repr(key)), context): job for key, job in WORKFLOW["jobs"].items()}
    working = {
        name
        for name, job in jobs.items()
        if all(
            evaluate(each.get("if", "1"), context) not in (False, "False") for each in (job, job["steps"][0])
        )
    }
    return evaluate(WORKFLOW["concurrency"]["group"], context), set(jobs), working


@pytest.mark.parametrize("repository", ["ours", "fork"])
def test_another_label_starts_nothing_cancels_nothing_and_reports_no_required_check(repository):
    group, names, _ = started_by(repository=repository)
    other_group, other_names, working = started_by(action="labeled", label="bug", repository=repository)
    assert (other_group == group, other_names & names, working) == (False, set(), set())


def test_the_gpu_is_for_own_branches_labelled_forks_and_merge_groups():
    every = {"gpu", "verdict", "compile"}
    assert "merge_group" in WORKFLOW[True]
    assert started_by("merge_group", "checks_requested", repository=None)[2] == every
    assert started_by(action="labeled", label="run-on-gpu", repository="fork") == started_by()
    assert (started_by()[2], started_by(repository="fork")[2]) == (every, every - {"gpu"})


def test_hostile_values_arrive_as_they_were_written(runner):
    runner.check_out()
    lists = ("impl", "case", "ledger", "suite", "bench")
    singles = ("device", "timeout", "compile-timeout", "delay-seed", "max-error-growth", "max-slowdown")
    text, lines = "\n".join(HOSTILE), "\r\n\n  ".join(HOSTILE)
    inputs = dict.fromkeys(lists, lines) | dict.fromkeys((*singles, "workers"), text)
    outcome, calls = runner.spy(**inputs, same_bits="true", cache=HOSTILE[0])
    words, cache = calls[-1]
    expected = [f"--{name}={item}" for name in lists for item in HOSTILE]
    expected += [f"--{name}={text}" for name in singles]
    expected += [f"-n={text}", "--same-bits", f"--out={outcome.folder}"]
    assert sorted(words[words.index("gate") + 3 :]) == sorted(expected)
    assert cache == str(Path(HOSTILE[0]).resolve())


@pytest.mark.parametrize(
    "inputs",
    [
        {"impl": " \n"},
        {"suite": "--help", "compile-only": "true"},
        {"base": "--output=pwned"},
        {"base": "HEAD\n::error::forged\nexit-code=0"},
        {"head": HOSTILE[0]},
        {"extras": "cute] --target=pwned ["},
        {"same-bits": "yes"},
        {"compile-only": HOSTILE[0]},
        {"compile-only": "true", "bench": "perf"},
        {"python": "touch pwned"},
    ],
    ids=str,
)
def test_bad_inputs_are_refused_before_anything_is_installed(runner, inputs):
    runner.check_out()
    outcome, calls = runner.spy(**inputs)
    assert (outcome.code, calls, "\n    ERROR: " in outcome.summary) == (4, [], True)
    assert not re.search("^::", outcome.printed, re.MULTILINE)


def test_no_cache_is_inherited(runner, monkeypatch):
    monkeypatch.setenv("DIFFTEST_CACHE", str(runner.home / "shared"))
    runner.check_out()
    first, second = (Path(runner.spy()[1][-1][1]) for _ in range(2))
    assert first != second
    assert first.is_relative_to(runner.home / "temp")


@pytest.mark.parametrize("result", ["success", "failure", "cancelled", "skipped"])
def test_the_required_check_is_green_only_if_the_gate_ran_and_passed(result):
    job = WORKFLOW["jobs"]["verdict"]
    (step,) = job["steps"]
    assert (job["if"], step["env"]) == ("always()", {"RESULT": "${{ needs.gpu.result }}"})
    done = subprocess.run(["bash", "-ec", step["run"]], env=environment() | {"RESULT": result}, check=False)
    assert (done.returncode == 0) == (result == "success")


def test_the_workflow_gives_a_pull_request_nothing_to_take():
    triggers = WORKFLOW[True]  # YAML reads `on` as true.
    assert (list(triggers), WORKFLOW["permissions"]) == (["pull_request", "merge_group"], {})
    assert not re.search(r"secrets|github\.token", WORKFLOW_TEXT)
    jobs = WORKFLOW["jobs"].values()
    assert all(job.get("permissions") in (None, {"contents": "read"}) for job in jobs)
    steps = [STEP, *(step for job in jobs for step in job["steps"])]
    assert not [step for step in steps if "${{" in step.get("run", "")]
    checkouts = [step for step in steps if step.get("uses", "").startswith("actions/checkout@")]
    assert [step["with"]["persist-credentials"] for step in checkouts] == [False, False]


def test_every_input_is_passed_on_and_documented():
    manual, passed = (ROOT / "docs/gate.md").read_text(), yaml.dump(STEP, width=200)
    assert [name for name in ACTION["inputs"] if f"inputs.{name} " not in passed] == []
    assert [name for name in ACTION["inputs"] | ACTION["outputs"] if f"`{name}`" not in manual] == []


def lint(program, *words):
    # actionlint says nothing when it finds no shellcheck.
    for needed in {program, "shellcheck"}:
        if not shutil.which(needed) and not os.environ.get("DIFFTEST_NEED_LINTERS"):
            pytest.skip(f"needs {needed}")
        assert shutil.which(needed)
    done = subprocess.run([program, *words], capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def test_shellcheck_finds_nothing():
    assert lint("shellcheck", ROOT / ".ci/action.sh", ROOT / ".ci/run") == (0, "")


def test_actionlint_finds_nothing(project):
    git("init", "-q")
    shutil.copy(ROOT / "action.yml", project)
    workflow = project / ".github/workflows/difftest.yml"
    workflow.parent.mkdir(parents=True)
    Path(".github/actionlint.yaml").write_text("self-hosted-runner: {labels: [gpu]}")
    # As a local action, its metadata, inputs and outputs are checked too.
    local = WORKFLOW_TEXT.replace("uses: OWNER/REPOSITORY@REF", "uses: ./")
    for text in (WORKFLOW_TEXT, local):
        workflow.write_text(text)
        assert lint("actionlint") == (0, "")
    workflow.write_text(local.replace("extras:", "extra:"))
    assert 'input "extra" is not defined' in lint("actionlint")[1]
