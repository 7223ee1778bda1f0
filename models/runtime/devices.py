"""The resolution of a device option to a torch device."""

import logging
import re

import torch

from models.errors import EngineError
from models.runtime.options import RuntimeOptions

_logger = logging.getLogger(__name__)


def resolve_device(name: str) -> torch.device:
    """Return the device `name`. "auto" is the current GPU if there is one, or else the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        # torch counts GPUs through NVML, which also works with a driver that CUDA rejects.
        if name == "cpu" and torch.cuda.device_count():
            _logger.warning(
                "device=auto uses the CPU, because torch %s (CUDA %s) cannot initialise this "
                "machine's GPU: upgrade the NVIDIA driver (CUDA 13 needs version 580 or later), "
                "or set the device to cpu",
                torch.__version__,
                torch.version.cuda,
            )
    if name == "cpu":
        return torch.device(name)
    if not re.fullmatch(r"cuda(:[0-9]{1,3})?", name):
        raise EngineError(f"device must be auto, cpu, cuda or cuda:NUMBER, not {name!r}")
    index = int(name.partition(":")[2] or 0)
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index >= gpu_count:
        reason = f"can use {gpu_count} GPUs" if torch.version.cuda else "was built without CUDA"
        raise EngineError(
            f"device {name} is not available, because torch {torch.__version__} {reason}: check "
            "the torch build and the NVIDIA driver, or choose another device"
        )
    return torch.device("cuda", index if ":" in name else torch.cuda.current_device())


def resolve_engine_device(runtime: RuntimeOptions) -> torch.device:
    """Return the device for `runtime`, given that the cpu engine runs only on the CPU."""
    is_cpu_engine = runtime.engine == "cpu"
    device = resolve_device("cpu" if is_cpu_engine and runtime.device == "auto" else runtime.device)
    if is_cpu_engine and device.type != "cpu":
        raise EngineError(f"the cpu engine cannot run on {device}: choose another engine or device")
    return device
