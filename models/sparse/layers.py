"""Sparse layers, which own the parameters and delegate the arithmetic to an engine."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from models.sparse.engine import Affine, Engine


class SparseBatchNorm(nn.Module):
    """Batch normalisation over voxels, with SparseConvNet's constants.

    `forward` returns the affine map without applying it, so that a convolution can fuse it.
    """

    EPS = 1e-4
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.momentum = 0.1
        self.weight = nn.Parameter(torch.ones(channel_count))
        self.bias = nn.Parameter(torch.zeros(channel_count))
        self.register_buffer("running_mean", torch.zeros(channel_count))
        self.register_buffer("running_var", torch.ones(channel_count))
        self._frozen_affine: Affine | None = None

    def forward(self, engine: Engine[Any], inputs: Sequence[Tensor]) -> Affine:
        if not self.training:
            return self._frozen_affine or self._compute_affine(self.running_mean, self.running_var)
        means, variances = zip(*map(engine.compute_moments, inputs), strict=True)
        mean, variance = torch.cat(means), torch.cat(variances)
        row_count = len(inputs[0])
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * (row_count / max(row_count - 1, 1)), self.momentum)
        return self._compute_affine(mean, variance)

    def freeze_for_inference(self) -> None:
        """Cache the affine map of the running statistics."""
        self._frozen_affine = self._compute_affine(self.running_mean, self.running_var)

    def _compute_affine(self, mean: Tensor, variance: Tensor) -> Affine:
        scale = self.weight * (variance + self.EPS).rsqrt()
        return Affine(scale, self.bias - mean * scale)


class SparseConv(nn.Module):
    """A convolution without bias. With `preactivation`, batch norm and ReLU precede it."""

    def __init__(
        self, offset_count: int, in_channels: int, out_channels: int, preactivation: bool = True
    ) -> None:
        super().__init__()
        self.norm = SparseBatchNorm(in_channels) if preactivation else None
        std = (2 / (offset_count * in_channels)) ** 0.5  # He initialisation
        shape = offset_count, in_channels, out_channels
        self.weight = nn.Parameter(torch.empty(shape).normal_(0, std))

    def forward[KernelMapT](
        self,
        engine: Engine[KernelMapT],
        inputs: Sequence[Tensor],
        kernel_map: KernelMapT | None,
        residual: Tensor | None = None,
    ) -> Tensor:
        norm = None if self.norm is None else self.norm(engine, inputs)
        return engine.convolve(inputs, self.weight, kernel_map, norm, residual)
