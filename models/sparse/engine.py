"""The interface between the network's modules and the backends that do their arithmetic.

A kernel map says which input row contributes to which output row through each kernel offset.
Each engine has its own representation of it, which is the type parameter `KernelMapT`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from models.sparse.voxel_keys import KeyLayout


@dataclass(frozen=True)
class Plan[KernelMapT]:
    """The voxels and kernel maps of a batch at every level. A level's rows are sorted by key."""

    point_to_voxel: Tensor  # (N,) int64: each point's row at level 0
    voxel_counts: list[int]  # the number of rows at each level
    submanifold: list[KernelMapT]  # 3×3×3, from level l to level l
    downsample: list[KernelMapT]  # 2×2×2, from level l to level l + 1
    upsample: list[KernelMapT]  # 2×2×2, from level l + 1 to level l


class Affine(NamedTuple):
    """A batch normalisation in the form x · scale + shift. Both tensors are (channels,)."""

    scale: Tensor
    shift: Tensor


class Engine[KernelMapT](ABC):
    """A sparse convolution backend on one device and in one precision."""

    name: str
    # Clouds are batched up to this total number of points. With 0, each cloud runs separately.
    max_batch_points: int = 0
    # The number of requests that may share a batch. It may exceed 1 only if each result is
    # bitwise independent of the other requests.
    batch_size: int = 1
    supports_graph_capture: bool = False  # requires `build_static_plan`

    def __init__(self, precision: str = "fp32", device: torch.device | str = "cpu") -> None:
        self.precision = precision
        self.device = torch.device(device)
        self._converted_weights = WeakTensorKeyDictionary()

    @abstractmethod
    def build_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[KernelMapT]:
        """Group the points' `keys` (N ≥ 1) into voxels, and build `depth` levels of kernel maps."""

    def build_static_plan(self, keys: Tensor, layout: KeyLayout, depth: int) -> Plan[KernelMapT]:
        """Build a plan for inference with `len(keys)` rows at every level, and no host wait.

        The rows after a level's last voxel hold undefined values.
        """
        raise NotImplementedError(f"the {self.name} engine has no static plan")

    @abstractmethod
    def convolve(
        self,
        inputs: Sequence[Tensor],
        weight: Tensor,
        kernel_map: KernelMapT | None,
        norm: Affine | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Return y[o] = residual[o] + Σ_k a[kernel_map(o, k)] · weight[k], differentiably.

        x is the concatenation of `inputs`, each (rows, channels), along the channel axis.
        a is ReLU(norm(x)), or x if `norm` is None. `weight` is (offsets, in, out). If `kernel_map`
        is None, there is one offset, which maps each row to itself. All tensors are float32: the
        engine's precision applies only to the multiplications.
        """

    def apply_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return x · weightᵀ + bias in float32, differentiably."""
        return torch.nn.functional.linear(x, weight, bias)

    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the biased variance of each channel, differentiably."""
        variance, mean = torch.var_mean(x, dim=0, correction=0)
        return mean, variance

    def get_converted_weight[T](self, weight: Tensor, convert: Callable[[Tensor], T]) -> T:
        """Return `convert(weight)`. For a frozen weight it is cached until the weight changes."""
        if weight.requires_grad:
            return convert(weight)
        cache = self._converted_weights
        if weight not in cache or cache[weight][0] != weight._version:
            cache[weight] = weight._version, convert(weight)
        converted: T = cache[weight][1]
        return converted
