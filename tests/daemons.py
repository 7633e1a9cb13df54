"""Real servers on loopback, with their keys, settings and state in one folder."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

SSHD_CONFIG = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/key.pub
AuthenticationMethods publickey
PidFile none
StrictModes no
PermitUserRC no
DisableForwarding yes
SetEnv HOME={home} TMPDIR={home}/tmp PYTHONPATH={path} CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1
ForceCommand cd && eval "exec $SSH_ORIGINAL_COMMAND"
"""
SSH_CONFIG = """
HostName 127.0.0.1
Port {port}
IdentityFile {folder}/key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
GlobalKnownHostsFile none
HostKeyAlias test
BatchMode yes
"""
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node NodeHostname={host} NodeAddr={address} CPUs=8 Gres=gpu:1
PartitionName=all Nodes=node Default=YES
"""


def program(name, needed_if=""):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return found or (pytest.fail if os.environ.get(needed_if) else pytest.skip)(f"needs {name}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition, seconds=120):
    """Return the condition's first true value, or its last one."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


def processes_in(folder):
    """Return the live processes that work in the folder, whoever their parents now are."""
    return [each for each in psutil.process_iter(["cwd"]) if f"{each.info['cwd']}/".startswith(f"{folder}/")]


def kill_processes_in(folder):
    for process in processes_in(folder):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def daemon(command, log, ready, **variables):
    """Run the command, from when it has written `ready` to its log."""
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd="/", stdout=file, stderr=file, env=os.environ | variables)
    try:
        eventually(lambda: ready in log.read_text() or process.poll() is not None)
        assert ready in log.read_text()
        yield process
    finally:
        process.terminate()
        process.wait()


@contextmanager
def sshd(folder):
    """Serve logins to folder/home. The `ssh` in folder/bin takes every host name there."""
    server, client, keygen = (program(name, "DIFFTEST_NEED_SSHD") for name in ("sshd", "ssh", "ssh-keygen"))
    home = folder / "home"
    (home / "tmp").mkdir(parents=True)
    for name in ("host_key", "key"):
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    values = {"folder": folder, "home": home, "port": free_port(), "path": os.environ.get("PYTHONPATH", "")}
    (folder / "known_hosts").write_text(f"test {(folder / 'host_key.pub').read_text()}")
    (folder / "sshd_config").write_text(SSHD_CONFIG.format(**values))
    (folder / "ssh_config").write_text(SSH_CONFIG.format(**values))
    (folder / "bin").mkdir()
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {client} -F {folder}/ssh_config "$@"\n')
    (folder / "bin/ssh").chmod(0o755)
    try:
        with daemon([server, "-De", "-f", folder / "sshd_config"], folder / "log", "listening") as process:
            yield process
    finally:
        kill_processes_in(home)


@contextmanager
def slurm(folder):
    """Run a cluster of one node, whose one GPU is an empty file. Yield the path of its slurm.conf."""
    munged, controller, node, _ = map(program, ("munged", "slurmctld", "slurmd", "sbatch"))
    host = socket.gethostname()
    if not socket.gethostbyname(host).startswith("127."):
        pytest.skip("Slurm listens at the address of this host's name, which is not loopback")
    folder.mkdir()
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "gpu0").touch()
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu0\n")
    values = {"folder": folder, "host": host.partition(".")[0], "user": getpass.getuser()}
    values |= {"address": socket.gethostbyname(host), "ports": (free_port(), free_port())}
    (config := folder / "slurm.conf").write_text(SLURM_CONFIG.format(**values))
    files = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
    with (
        # Without --force, it wants every user to be able to reach its socket.
        daemon(
            [munged, "-F", "--force", f"--socket={folder}/munge", *files], folder / "munged.log", "Created"
        ),
        daemon([controller, "-D"], folder / "slurmctld.log", "Running as primary", SLURM_CONF=config),
        daemon([node, "-D", "-N", "node"], folder / "slurmd.log", "started on", SLURM_CONF=config),
    ):
        try:
            yield config
        finally:
            variables = os.environ | {"SLURM_CONF": config}
            subprocess.run(["scancel", "--partition=all"], env=variables, check=True)
            eventually(lambda: not subprocess.check_output(["squeue", "-h"], env=variables))
