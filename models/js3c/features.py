"""The input features of each voxel. No feature depends on the origin of the cloud."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.errors import ModelError
from models.js3c.height_features import (
    HEIGHT_CHANNEL_COUNT,
    compute_height_features,
    compute_reference_height_features,
)
from models.runtime.jit import compile_kernel

_INTERLEAVE_BLOCK_ROWS = 256


@dataclass(frozen=True)
class NetworkInput:
    """One non-empty point cloud, ready for voxelisation."""

    position: Tensor  # (3, N) float32, in voxel units, z up
    intensity: Tensor | None  # (N,) float32


class _VoxelGroup:
    """The voxels of one cloud or, on a GPU, of several that all have or all lack intensity."""

    def __init__(
        self, inputs: Sequence[NetworkInput], point_to_voxel: Tensor, voxel_count: int
    ) -> None:
        self.point_to_voxel, self.voxel_count = point_to_voxel, voxel_count
        self.position, self.intensity = inputs[0].position, inputs[0].intensity
        self.cloud_indices: Tensor | None = None  # (voxels,): the index of each voxel's cloud
        if len(inputs) > 1:
            intensities = [cloud.intensity for cloud in inputs if cloud.intensity is not None]
            self.position = torch.cat([cloud.position for cloud in inputs], dim=1)
            self.intensity = torch.cat(intensities) if intensities else None
            point_counts = point_to_voxel.new_tensor([cloud.position.shape[1] for cloud in inputs])
            point_to_cloud = torch.repeat_interleave(point_counts, output_size=len(point_to_voxel))
            self.cloud_indices = point_to_voxel.new_empty(voxel_count)
            self.cloud_indices.scatter_(0, point_to_voxel, point_to_cloud)

    def average_points(self, values: Tensor) -> Tensor:
        """Reduce (channels, points) to (channels, voxels) by the mean over each voxel's points."""
        if values.is_cpu:
            arrays = values.contiguous().numpy(), self.point_to_voxel.numpy()
            return torch.from_numpy(_average_by_voxel(*arrays, self.voxel_count))
        # A GPU adds in no fixed order. In float64, that does not affect the float32 result.
        values = torch.cat([values, torch.ones_like(values[:1])]).double()
        sums = values.new_zeros(len(values), self.voxel_count)
        sums.scatter_add_(1, self.point_to_voxel.expand_as(values), values)
        return (sums[:-1] / sums[-1]).float()

    def fill_channel(self, value: float) -> Tensor:
        """Return a (1, voxels) channel with `value` in every voxel."""
        return self.position.new_full((1, self.voxel_count), value)

    @cached_property
    def centroids(self) -> Tensor:
        """The (3, voxels) mean position of each voxel's points."""
        return self.average_points(self.position)

    def compute_heights(self) -> Tensor:
        return compute_height_features(self.centroids, self.cloud_indices)


class _PaddedVoxelGroup(_VoxelGroup):
    """The voxels of a static plan. The rows after the last voxel have no points."""

    def compute_heights(self) -> Tensor:
        # Empty rows get distinct positions, so that their atomic updates do not contend.
        rows = torch.arange(self.voxel_count, device=self.position.device)
        centroids = torch.where(self.centroids.isnan(), rows, self.centroids)
        return compute_reference_height_features(
            centroids, self.cloud_indices, check_layer_count=False
        )


def _compute_intensity(voxels: _VoxelGroup) -> Tensor:
    """Return each voxel's mean intensity, or 0 if the cloud has no intensity."""
    if voxels.intensity is None:
        return voxels.fill_channel(0)
    return voxels.average_points(voxels.intensity[None])


def _compute_contrast(voxels: _VoxelGroup) -> Tensor:
    """Return the mean intensity, centred on a typical value and scaled like the other features."""
    return (_compute_intensity(voxels) - 0.3) * 4 * (voxels.intensity is not None)


def _compute_centroid_offset(voxels: _VoxelGroup) -> Tensor:
    """Return the offset of each voxel's centroid from its centre, from -0.5 to 0.5."""
    return (voxels.centroids - voxels.centroids.floor()).sub_(0.5)


class _Feature(NamedTuple):
    channel_count: int
    compute: Callable[[_VoxelGroup], Tensor]  # returns (channels, voxels)


# Exported models list their features by these keys, so a key's meaning must never change.
_FEATURES = {
    "intensity": _Feature(1, _compute_intensity),
    "contrast": _Feature(1, _compute_contrast),
    "no_intensity": _Feature(1, lambda voxels: voxels.fill_channel(voxels.intensity is None)),
    "occupied": _Feature(1, lambda voxels: voxels.fill_channel(0.5)),
    "offset": _Feature(3, _compute_centroid_offset),
    "relief": _Feature(HEIGHT_CHANNEL_COUNT, lambda voxels: voxels.compute_heights()),
}
FEATURE_NAMES = tuple(_FEATURES)


def count_feature_channels(names: Sequence[str]) -> int:
    """Return the total number of channels of the features in `names`."""
    if unknown_names := set(names) - set(_FEATURES):
        raise ModelError(f"unknown input features {sorted(unknown_names)}: upgrade echosweep")
    return sum(_FEATURES[name].channel_count for name in names)


def compute_voxel_features(
    names: Sequence[str], inputs: Sequence[NetworkInput], point_to_voxel: Tensor, voxel_count: int
) -> Tensor:
    """Return (voxel_count, channels) for a batch whose voxels are ordered by cloud."""
    features = inputs[0].position.new_empty(voxel_count, count_feature_channels(names))
    groups = [[cloud] for cloud in inputs]
    if not features.is_cpu:  # On a GPU the cost depends on the launch count more than on the size.
        groups = [list(run) for _, run in groupby(inputs, lambda cloud: cloud.intensity is None)]
    point_counts = [sum(cloud.position.shape[1] for cloud in group) for group in groups]
    rows_by_group = point_to_voxel.split(point_counts)
    ends = [int(rows.max()) + 1 for rows in rows_by_group[:-1]] + [voxel_count]
    for group, rows, start, end in zip(groups, rows_by_group, [0, *ends], ends, strict=False):
        voxels = _VoxelGroup(group, rows - start if start else rows, end - start)
        channels = [channel for name in names for channel in _FEATURES[name].compute(voxels)]
        if features.is_cpu:
            arrays = tuple(channel.numpy() for channel in channels)
            _interleave_channels(arrays, features[start:end].numpy())
        else:
            features[start:end] = torch.stack(channels, dim=1)
    return features


def compute_padded_voxel_features(
    names: Sequence[str],
    points: NetworkInput,
    point_to_voxel: Tensor,
    point_to_cloud: Tensor,
    last_cloud_index: int,
) -> Tensor:
    """Return (N, channels) for the N concatenated `points` of a static plan, with no host wait."""
    voxels = _PaddedVoxelGroup([points], point_to_voxel, len(point_to_voxel))
    voxels.cloud_indices = torch.full_like(point_to_cloud, last_cloud_index)
    voxels.cloud_indices.scatter_(0, point_to_voxel, point_to_cloud)
    return torch.cat([_FEATURES[name].compute(voxels) for name in names]).T


@compile_kernel(nogil=True)
def _interleave_channels(
    channels: tuple[NDArray[np.float32], ...], out: NDArray[np.float32]
) -> None:
    """Write `torch.stack(channels, dim=1)` to `out`, in blocks that fit the cache."""
    for start in range(0, len(out), _INTERLEAVE_BLOCK_ROWS):
        block = out[start : start + _INTERLEAVE_BLOCK_ROWS]
        for column in range(len(channels)):
            values = channels[column][start : start + _INTERLEAVE_BLOCK_ROWS]
            for row in range(len(block)):
                block[row, column] = values[row]


@compile_kernel(nogil=True, error_model="numpy")
def _average_by_voxel(
    values: NDArray[np.float32], point_to_voxel: NDArray[np.int64], voxel_count: int
) -> NDArray[np.float32]:
    """Reduce (channels, points) to (channels, voxel_count), accumulating in float64."""
    point_counts = np.zeros(voxel_count, np.int32)
    for voxel in point_to_voxel:
        point_counts[voxel] += 1
    means = np.empty((len(values), voxel_count), np.float32)
    sums = np.empty(voxel_count)
    for channel in range(len(values)):
        sums[:] = 0
        for point, voxel in enumerate(point_to_voxel):
            sums[voxel] += values[channel, point]
        for voxel in range(voxel_count):
            means[channel, voxel] = sums[voxel] / point_counts[voxel]
    return means
