import os

import pytest

# Tests run side by side, and OpenMP's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") or item.get_closest_marker("hopper"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
        if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty folder as the working directory, as a user's own project."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
