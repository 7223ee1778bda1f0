"""The resolution of the device option."""

import pytest
import torch

from models.errors import EngineError
from models.runtime.devices import resolve_device, resolve_engine_device
from models.runtime.options import RuntimeOptions


def patch_cuda(monkeypatch, *, is_available, gpu_count):
    def get_current_device():
        if not is_available:
            raise RuntimeError("The NVIDIA driver on your system is too old")
        return 0

    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "current_device", get_current_device)


@pytest.mark.parametrize("name", ["cuda:99", "cuda:-1", "gpu", "meta", ""])
def test_invalid_or_absent_device_is_rejected(name):
    with pytest.raises(EngineError, match="device"):
        resolve_device(name)


@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_gpu_with_an_outdated_driver_is_rejected(monkeypatch, name):
    patch_cuda(monkeypatch, is_available=False, gpu_count=1)
    with pytest.raises(EngineError, match="the NVIDIA driver"):
        resolve_device(name)


@pytest.mark.parametrize("gpu_count", [0, 1])
def test_auto_warns_when_the_driver_cannot_run_cuda(monkeypatch, caplog, gpu_count):
    patch_cuda(monkeypatch, is_available=False, gpu_count=gpu_count)
    assert resolve_device("auto").type == "cpu"
    assert ("580 or later" in caplog.text) == bool(gpu_count)


def test_cpu_engine_defaults_to_the_cpu_and_rejects_a_gpu(monkeypatch):
    patch_cuda(monkeypatch, is_available=True, gpu_count=1)
    assert resolve_engine_device(RuntimeOptions("auto")).type == "cuda"
    assert resolve_engine_device(RuntimeOptions("cpu")).type == "cpu"
    with pytest.raises(EngineError, match="cannot run on cuda:0"):
        resolve_engine_device(RuntimeOptions("cpu", device="cuda"))
