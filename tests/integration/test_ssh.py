"""The manual's ssh recipe, against an sshd on loopback whose logins have their own folder and variables."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from daemons import eventually, processes_in, sshd
from support import KERNELS, ROOT, difftest, environment, results


class Remote:
    def __init__(self, folder, stack):
        self.server, self.home, self._stack = stack.enter_context(sshd(folder)), folder / "home", stack
        self.path = f"{folder}/bin:{os.environ['PATH']}"
        (self.home / "stops").mkdir()

    def start(self, *words, keys, stops):
        """Start the manual's command with one worker, on a case for each length in `keys`."""
        line = re.search(r"^difftest run pr (.*ssh=.*)", (ROOT / "docs/running.md").read_text(), re.M)[1]
        line = line.replace("8*", "1*").replace("/opt/venv/bin/python", sys.executable)
        Path("s.toml").write_text(f"[[sweep]]\nhead_dim = 16\nseqlen_q = 4\nseqlen_k = {keys}")
        for stop in stops:
            (self.home / f"stops/{stop}").touch()
        command = [sys.executable, "-m", "difftest", "run", "s.toml", "--impl=mine.py:before"]
        command += [*shlex.split(line), "--out=out", *words]
        variables = environment() | {"PATH": self.path}
        run = subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True, process_group=0)
        self.run = self._stack.enter_context(run)
        self._stack.callback(run.kill)
        return run

    def next_stop(self):
        """Return the kernel's process, the pytest worker above it, and the local end of their connection."""
        link = self.home / "stops/pid"
        eventually(lambda: link.is_symlink() or self.run.poll() is not None)
        kernel = psutil.Process(int(os.readlink(link)))
        link.unlink()
        worker = next(each for each in kernel.parents() if "readline" in each.cmdline()[-1])
        port = int(worker.environ()["SSH_CLIENT"].split()[1])
        clients = (each for each in psutil.Process(self.run.pid).children() if running(each, "ssh"))
        return kernel, worker, next(x for x in clients if x.net_connections("tcp")[0].laddr.port == port)

    def is_idle(self):
        return eventually(lambda: not processes_in(self.home), 30)


def running(process, name):
    return process.status() != psutil.STATUS_ZOMBIE and process.name() == name


@pytest.fixture
def remote(tmp_path, monkeypatch):
    (tmp_path / "local").mkdir()
    (tmp_path / "remote").mkdir()
    monkeypatch.chdir(tmp_path / "local")
    shutil.copytree(KERNELS / "stopping", ".", dirs_exist_ok=True)
    with ExitStack() as stack:
        yield Remote(tmp_path / "remote", stack)


def test_killing_a_kernel_its_worker_or_its_connection_loses_no_result_and_leaves_no_process(remote):
    run = remote.start(keys=[11, 12, 13, 14, 15], stops=[12, 13, 14])
    for victim in range(3):
        remote.next_stop()[victim].kill()
    output = run.communicate(timeout=300)[0]
    stored = results()
    others = {key: result["status"] for key, result in stored.items() if result["status"] != "pass"}
    assert (run.returncode, len(stored)) == (1, 10), output
    assert others == {("bf16-sq4-sk12-d16", "attention"): "crash"}
    sources = [name for result in stored.values() for name in result.get("sources", ())]
    assert {Path(name).name for name in sources if name.startswith(str(remote.home))} == {
        "mine.py",
        "helper.py",
    }
    assert remote.is_idle()


def test_ctrl_c_keeps_the_results_and_leaves_nothing_on_the_remote_side(remote):
    run = remote.start(keys=[11, 12, 13], stops=[12])
    remote.next_stop()
    eventually(lambda: Path("out/results.jsonl").read_text().count("\n") == 3)
    os.killpg(run.pid, signal.SIGINT)
    output = run.communicate(timeout=300)[0]
    assert (run.returncode, "INCOMPLETE: 3 results missing" in output) == (2, True), output
    assert remote.is_idle()
    assert not list(remote.home.glob("tmp/difftest-*"))


def test_a_machine_that_goes_after_the_others_were_dismissed_leaves_its_case_to_one_of_them(remote):
    run = remote.start("--tx=popen", keys=[11, 12], stops=[11, 12])
    connection = remote.next_stop()[2]
    remote.server.kill()
    connection.kill()
    output = run.communicate(timeout=300)[0]
    assert (run.returncode, len(results())) == (0, 4), output
    assert "one worker less: ssh cannot log in to gpu1" in output


@pytest.mark.parametrize(
    ("python", "words"),
    [("/no/python", "its Python did not start"), ("echo Welcome", "login printed text")],
)
def test_a_login_that_gives_no_python_is_bad_usage(remote, monkeypatch, python, words):
    monkeypatch.setenv("PATH", remote.path)
    done = difftest("run", "--impl=mine.py:attention", f"--tx=ssh=gpu1//python={python}")
    assert (done.returncode, words in done.stderr) == (4, True), done.stdout + done.stderr
