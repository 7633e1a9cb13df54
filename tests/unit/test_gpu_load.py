"""`difftest bench` refuses a busy GPU. NVML is a mock here."""

from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest

from difftest.errors import UsageError
from difftest.tools.bench import alone


@pytest.mark.parametrize(("visible", "load"), [("3,1", 30), ("GPU-ab", 70)])
def test_the_first_visible_gpu_is_asked_by_index_or_uuid(monkeypatch, visible, load):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(alone, "_WAIT_SECONDS", -1)
    monkeypatch.setattr(pynvml, "nvmlInit", Mock())
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", {3: 30}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-ab": 70}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda handle: SimpleNamespace(gpu=handle))
    with pytest.raises(UsageError, match=f"is {load}% busy"), alone.gpu_to_ourselves("cuda"):
        pass


def test_a_gpu_that_nvml_cannot_find_counts_as_idle():
    assert alone._utilization("GPU-absent") == 0
