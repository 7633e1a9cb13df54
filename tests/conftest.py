import functools
import os
import subprocess
import sys

import pytest

# Tests run side by side, and OpenMP's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@functools.cache
def _has_gpu():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty folder as the working directory, as a user's own project."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
