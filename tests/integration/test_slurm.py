"""The manual's Slurm recipe with two small shards, on a cluster of one node that the test starts."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from daemons import eventually, processes_in, slurm
from support import KERNELS, ROOT, environment, results, statuses


def test_a_requeued_task_resumes_and_a_cancelled_one_fails_the_merge_until_it_is_submitted_again(project):
    recipe = re.search(r"^job=.*?(?=```)", (ROOT / "docs/running.md").read_text(), re.M | re.S)[0]
    recipe = recipe.replace("nightly", "s.toml").replace("1-8", "1-2").replace("/8", "/2")
    shutil.copytree(KERNELS / "stopping", project, dirs_exist_ok=True)
    Path("s.toml").write_text("[[sweep]]\nhead_dim = 16\nseqlen_q = 4\nseqlen_k = [11, 12, 13, 14]")
    Path("stops").mkdir()
    Path("stops/13").touch()

    with slurm(project / "cluster") as config:
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = environment() | {"SLURM_CONF": config, "HOME": project, "PATH": path}

        def shell(command):
            return subprocess.check_output(["bash", "-ec", command], env=variables, text=True)

        def exit_code(job):
            assert eventually(lambda: not shell("squeue -h"))
            return int(re.search(r" ExitCode=(\d+):0", shell(f"scontrol show job {job}"))[1])

        *_, merge, array = shell(f"{recipe}echo $job").split()
        assert eventually(Path("stops/pid").is_symlink)
        before = results("shards/1")
        shell(f"scancel {array}_2; scontrol requeue {array}_1")
        assert eventually(lambda: shell(f"squeue -h -t pending -j {array}_1"))
        # Slurm would wait for two minutes, and refuses a start in the second of the requeue.
        shell(f"scontrol update JobId={array}_1 StartTime=now+2")
        assert exit_code(merge) == 2
        assert "shard 2/2" in Path(f"slurm-{merge}.out").read_text()
        after = results("shards/1")
        assert (len(before), len(after), after | before) == (1, 2, after)

        merge = shell(recipe).split()[-1]
        assert exit_code(merge) == 0
        assert list(statuses(f"merged/{merge}").values()) == ["pass"] * 4
        assert eventually(lambda: [each.pid for each in processes_in(project)] == [os.getpid()], 30)
