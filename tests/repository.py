"""A user's git repository, for the tests of the gate and of bisect."""

import os
import subprocess
from pathlib import Path

from support import KERNELS

TILED = (KERNELS / "tiled.py").read_text()
_ALONE = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}


def kernel(*switches, tile_n=128, head_dims=(64, 128)):
    """The source of a module whose `attention` is the tiled kernel with these switches."""
    return f"""\
def attention(q, k, v, *, scale, causal):
    from tiled import kernel

    if q.shape[3] not in {head_dims}:
        raise NotImplementedError("this head dim has no kernel")
    return kernel("lse", *{switches}, tile_n={tile_n})(q, k, v, scale=scale, causal=causal)
"""


def write(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink() if text is None else path.write_text(text)


class Repo:
    def __init__(self, root):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *words):
        settings = ("user.name=test", "user.email=test@example.com", "protocol.file.allow=always")
        command = [
            "git",
            "--no-optional-locks",
            *(w for each in settings for w in ("-c", each)),
            *map(str, words),
        ]
        env = os.environ | _ALONE
        return subprocess.run(
            command, cwd=self.root, env=env, capture_output=True, text=True, check=True
        ).stdout

    def commit(self, subject, files=None):
        """`files` maps a path to its text, or to None to delete it."""
        write(self.root, files or {})
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD").strip()

    def state(self):
        """Every file, of the tree and of git's own."""
        files = {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}
        files.pop(self.root / ".git/packed-refs", None)  # `git bisect start` makes an empty one.
        return files, self.git("for-each-ref")
