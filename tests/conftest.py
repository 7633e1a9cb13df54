import gc
import os
import signal
from contextlib import closing

import pytest
from pages import browser, playwright, visit  # noqa: F401

from difftest.runner.fork_server import SHARED, ForkServer

# Tests run side by side, and OpenMP's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# glibc gives each large tensor back to the system, and faulting the next one in is a fifth of a sweep's time.
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**28))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**29))
# A background job starts with SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection would walk all that torch and the DSL have made.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") or item.get_closest_marker("hopper"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
        if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """One for every command that the tests run, since importing torch is most of the time of a short run."""
    with closing(ForkServer()) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv(SHARED, server.address.replace("\0", "@"))
        yield


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty folder as the working directory, as a user's own project."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def no_hypotheses(monkeypatch):
    """Failures get no cause, whose search is most of their time. test_diagnosis.py tests the causes."""
    monkeypatch.setattr("difftest.diagnosis.diagnose._explain", lambda evidence: ("unexplained", []))
    monkeypatch.setattr("difftest.diagnosis.declarable.passing_choices", lambda *arguments: [])
