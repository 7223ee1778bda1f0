"""Engine selection and the self-check."""

import pytest
import torch

from models.errors import EngineError
from models.runtime.options import RuntimeOptions
from models.segmentation.segmenter import Segmenter
from models.sparse import registry
from models.sparse.backends.cpu.engine import CpuEngine
from models.sparse.backends.reference import TorchEngine
from models.sparse.registry import create_training_engine
from tests.gpu.support.small_model import make_small_model


def inject_fault(monkeypatch, corrupt_output, condition=lambda engine, weight: True):
    """Apply `corrupt_output` to each convolution of the cpu engine that meets `condition`."""
    original_convolve = CpuEngine.convolve

    def convolve_with_fault(engine, inputs, weight, *args):
        y = original_convolve(engine, inputs, weight, *args)
        return corrupt_output(y) if condition(engine, weight) else y

    monkeypatch.setattr(CpuEngine, "convolve", convolve_with_fault)


def raise_compiler_error(y):
    raise RuntimeError("no C compiler")


FAULTS = {
    "one wrong row": lambda y: torch.cat([y[:-1], y[:1]]),
    "NaN": lambda y: y * torch.nan,
    "exception": raise_compiler_error,
}


def test_auto_selects_the_fused_engine_of_the_device(device, caplog):
    engine = Segmenter(make_small_model()).engine
    assert engine.name == {"cpu": "cpu", "cuda": "triton"}[device.type]
    assert engine.device.type == device.type
    assert caplog.messages == []


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_engine_falls_back_with_auto_and_raises_when_named(monkeypatch, caplog, fault):
    inject_fault(monkeypatch, FAULTS[fault])
    assert Segmenter(make_small_model(), RuntimeOptions(device="cpu")).engine.name == "torch"
    assert "the cpu engine failed" in caplog.text
    with pytest.raises(EngineError, match=r"cpu engine .*(self-check|no C compiler)"):
        Segmenter(make_small_model(), RuntimeOptions("cpu"))


def test_auto_falls_back_to_fp32_when_only_half_precision_fails(monkeypatch):
    inject_fault(monkeypatch, torch.neg, lambda engine, _: engine.precision != "fp32")
    engine = Segmenter(make_small_model(), RuntimeOptions(device="cpu")).engine
    assert (engine.name, engine.precision) == ("cpu", "fp32")


def test_self_check_detects_a_fault_in_only_the_deepest_level(monkeypatch):
    inject_fault(monkeypatch, lambda y: y * 1.001, lambda _, weight: weight.shape == (27, 32, 32))
    with pytest.raises(EngineError, match=r"\(27, 32, 32\) convolution"):
        Segmenter(make_small_model((16,) * 6 + (32,)), RuntimeOptions("cpu", "fp32"))


def test_training_self_check_detects_wrong_gradients(monkeypatch):
    assert create_training_engine(RuntimeOptions("cpu")).name == "cpu"
    inject_fault(monkeypatch, lambda y: 2 * y - y.detach())
    with pytest.raises(EngineError, match=r"a gradient in \w+ differs"):
        create_training_engine(RuntimeOptions("cpu"))


@pytest.mark.parametrize(("device_name", "falls_back"), [("auto", True), ("cuda", False)])
def test_only_the_auto_device_falls_back_to_the_cpu(monkeypatch, device_name, falls_back):
    attempts = []

    def make_factory(name):
        def create_engine(precision, device):
            attempts.append((name, precision, device.type))
            if device.type == "cuda":
                raise RuntimeError("the driver is too old")
            return TorchEngine()

        return create_engine

    factories = {name: make_factory(name) for name in registry._ENGINE_FACTORIES}
    monkeypatch.setattr(registry, "_ENGINE_FACTORIES", factories)
    monkeypatch.setattr(registry, "resolve_engine_device", lambda _: torch.device("cuda", 0))
    if falls_back:
        assert create_training_engine(RuntimeOptions(device=device_name)).device.type == "cpu"
    else:
        with pytest.raises(EngineError, match="the driver is too old"):
            create_training_engine(RuntimeOptions(device=device_name))
    assert attempts[:2] == [("triton", "auto", "cuda"), ("triton", "fp32", "cuda")]
    assert ("torch", "auto", "cuda") in attempts


def test_triton_on_the_cpu_requires_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("models.runtime.triton_launch.INTERPRETED", False)
    with pytest.raises(EngineError, match="needs an NVIDIA GPU"):
        create_training_engine(RuntimeOptions("triton", device="cpu"))


def test_segmenter_does_not_modify_an_in_memory_network():
    manifest, network = make_small_model()
    Segmenter((manifest, network))
    assert network.training
    assert all(weight.requires_grad and weight.is_cpu for weight in network.parameters())
