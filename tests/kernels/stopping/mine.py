"""`attention` hangs once at each seqlen_k that names a file in ~/stops, so that a test can act in mid-run."""

import os
import subprocess
import time
from pathlib import Path

from helper import attend


def before(q, k, v, *, scale):
    return attend(q, k, v, scale)


def attention(q, k, v, *, scale):
    if (stop := Path.home() / "stops" / str(k.shape[2])).exists():
        stop.unlink()
        subprocess.Popen(["sleep", "600"])  # It stands for a compiler.
        stop.with_name("pid").symlink_to(str(os.getpid()))
        time.sleep(600)
    return attend(q, k, v, scale)
