"""The table of engines, and the selection of one for the requested runtime options."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from models.errors import EngineError
from models.runtime.devices import resolve_engine_device
from models.runtime.fallback import Candidate, create_with_fallback
from models.runtime.options import Precision, RuntimeOptions
from models.sparse.backends.reference import TorchEngine
from models.sparse.engine import Engine
from models.sparse.self_check import check_gradients


def create_training_engine(runtime: RuntimeOptions) -> Engine[Any]:
    """Return the fastest engine whose gradients pass the self-check."""
    return select_engine(runtime, check_gradients)


def select_engine[T](runtime: RuntimeOptions, initialise: Callable[[Engine[Any]], T]) -> T:
    """Return `initialise(engine)` for the fastest engine for which that does not raise."""
    if runtime.precision == "int8":
        if runtime.engine not in ("auto", "cpu"):
            raise EngineError(
                f"the {runtime.engine} engine does not support precision int8: use the cpu engine"
            )
        runtime = replace(runtime, engine="cpu")

    def create_candidate(name: str, precision: Precision, device: torch.device) -> T:
        return initialise(_ENGINE_FACTORIES[name](precision, device))

    candidates = [
        Candidate(name, device, partial(create_candidate, name, precision, device))
        for name, precision, device in _list_configurations(runtime)
    ]
    return create_with_fallback(candidates, allow_fallback=runtime.engine == "auto")


def _list_configurations(runtime: RuntimeOptions) -> list[tuple[str, Precision, torch.device]]:
    """Return the (engine name, precision, device) combinations to try, fastest first."""
    precision, devices = runtime.precision, [resolve_engine_device(runtime)]
    if runtime.engine != "auto":
        return [(runtime.engine, precision, devices[0])]
    if runtime.device == "auto" and devices[0].type != "cpu":
        devices.append(torch.device("cpu"))
    configurations = []
    for device in devices:
        fused_engine = "triton" if device.type == "cuda" else "cpu"
        configurations.append((fused_engine, precision, device))
        if precision == "auto":
            configurations.append((fused_engine, "fp32", device))
        if device.type == "cuda" and find_spec("torchsparse"):
            configurations.append(("torchsparse", precision, device))
        configurations.append(("torch", precision, device))
    return configurations


def _create_torch_engine(precision: Precision, device: torch.device) -> Engine[Any]:
    return TorchEngine("fp32" if precision == "auto" else precision, device)


def _create_cpu_engine(precision: Precision, device: torch.device) -> Engine[Any]:
    from models.sparse.backends.cpu.engine import CpuEngine

    return CpuEngine(precision)


def _create_triton_engine(precision: Precision, device: torch.device) -> Engine[Any]:
    from models.sparse.backends.triton.engine import TritonEngine

    return TritonEngine(precision, device)


def _create_onnx_engine(precision: Precision, device: torch.device) -> Engine[Any]:
    from models.sparse.backends.onnx.engine import OnnxEngine

    return OnnxEngine(precision, device)


def _create_torchsparse_engine(precision: Precision, device: torch.device) -> Engine[Any]:
    from models.sparse.backends.torchsparse import TorchsparseEngine

    return TorchsparseEngine(precision, device)


# The keys are the public engine names. The factories import their backends on first use, because
# the libraries are optional or slow to import.
_ENGINE_FACTORIES: dict[str, Callable[[Precision, torch.device], Engine[Any]]] = {
    "torch": _create_torch_engine,
    "cpu": _create_cpu_engine,
    "triton": _create_triton_engine,
    "onnx": _create_onnx_engine,
    "torchsparse": _create_torchsparse_engine,
}
