"""Options that select how a model runs. This module imports no numerical library."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["auto", "torch", "cpu", "triton", "onnx", "torchsparse"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]


@dataclass(frozen=True)
class RuntimeOptions:
    """The engine, precision, device and thread count that the user requested."""

    engine: EngineName = "auto"
    precision: Precision = "auto"
    device: str = "auto"  # "auto", "cpu", "cuda" or "cuda:N"
    threads: int | None = None  # None selects every core that is available to the process.
