"""The height of each voxel relative to its surroundings, independent of the cloud's origin.

The xy plane is divided into square pillars at three scales. Each voxel is compared with three
statistics of the 3×3 pillars around it:

- the minimum height;
- the ground height, which is the mean of the pillar minima that are close to its own pillar's
  minimum, so that a constant slope cancels and a kerb does not;
- the maximum height.

All lengths are in voxel units.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.runtime.jit import compile_kernel
from models.sparse.padded_unique import find_unique_padded

type _Float32Array = NDArray[np.float32]
type _Int64Array = NDArray[np.int64]

PILLAR_SIZES = (2, 8, 32)  # Each size is a multiple of the previous one.
# A height difference d becomes d / (|d| + scale). Channel 0 is the height above the minimum of
# the smallest pillar. Each pillar size then has three channels: the height above the minimum,
# above the ground, and below the maximum.
SOFTSIGN_SCALES = np.array([0.3, 1, 0.2, 10, 3, 1, 20, 20, 10, 40], np.float32)
HEIGHT_CHANNEL_COUNT = len(SOFTSIGN_SCALES)
LAYER_GAP = 64.0  # A larger empty range of z splits the cloud into independent layers.
_MAX_COORDINATE = 2.0**23  # float32 cannot resolve positions within a voxel beyond this.
_KEY_STRIDE = 1 << 24  # A pillar's key is (layer · _KEY_STRIDE + x) · _KEY_STRIDE + y.
_MAX_LAYER = (1 << 14) - 1


def compute_height_features(centroids: Tensor, cloud_indices: Tensor | None = None) -> Tensor:
    """Map (3, V) float32 voxel centroids to (HEIGHT_CHANNEL_COUNT, V) values between -1 and 1.

    For concatenated clouds, `cloud_indices` (V,) gives the index of each voxel's cloud.
    """
    if centroids.is_cpu and cloud_indices is None:
        x, y, z = centroids.numpy()
        heights = np.sort(z)
        layer_starts = heights[1:][np.diff(heights) > LAYER_GAP]
        return torch.from_numpy(_compute_on_cpu(x, y, z, layer_starts))
    return compute_reference_height_features(centroids, cloud_indices)


def compute_reference_height_features(
    centroids: Tensor, cloud_indices: Tensor | None = None, *, check_layer_count: bool = True
) -> Tensor:
    """Implement `compute_height_features` with torch operators, on any device.

    The host waits for the device only for `check_layer_count`, which a caller that bounds the
    range of z can disable.
    """
    z = centroids[2].contiguous()
    order = z.argsort()
    if cloud_indices is not None:
        order = order[cloud_indices[order].argsort(stable=True)]
    is_layer_start = z[order].diff() > LAYER_GAP
    if cloud_indices is not None:
        is_layer_start |= cloud_indices.diff() != 0  # No layer spans two clouds.
        if check_layer_count and is_layer_start.sum() > _MAX_LAYER:
            clouds = centroids.split(cloud_indices.bincount().tolist(), dim=1)
            return torch.cat([compute_reference_height_features(cloud) for cloud in clouds], dim=1)
    layer = torch.zeros_like(order).scatter_(0, order[1:], is_layer_start.cumsum(0))
    xy = centroids[:2].clamp(-_MAX_COORDINATE, _MAX_COORDINATE).floor().long()
    x, y = (xy + int(_MAX_COORDINATE)).unbind()
    steps = torch.arange(-1, 2, device=z.device)
    key_offsets = (steps[:, None] * _KEY_STRIDE + steps).flatten()
    differences = []
    for size in PILLAR_SIZES:
        keys = (layer.clamp(max=_MAX_LAYER) * _KEY_STRIDE + x // size) * _KEY_STRIDE + y // size
        keys, pillar = find_unique_padded(keys)
        min_z = z.new_full(keys.shape, torch.inf).scatter_reduce_(0, pillar, z, "amin")
        max_z = z.new_full(keys.shape, -torch.inf).scatter_reduce_(0, pillar, z, "amax")
        neighbour_keys = keys + key_offsets[:, None]
        neighbours = torch.searchsorted(keys, neighbour_keys).clamp_(max=len(keys) - 1)
        is_occupied = keys[neighbours] == neighbour_keys
        delta_z = (min_z[neighbours] - min_z).where(is_occupied, 0)
        is_ground = is_occupied & (delta_z.abs() <= _get_ground_tolerance(size))
        ground = delta_z.where(is_ground, 0).sum(0) / is_ground.sum(0)
        maximum = max_z[neighbours].where(is_occupied, max_z).amax(0)
        height = z - min_z[pillar]
        if size == PILLAR_SIZES[0]:
            differences.append(height)
        differences += [
            height - delta_z.amin(0)[pillar],
            height - ground[pillar],
            maximum[pillar] - z,
        ]
    stacked = torch.stack(differences)
    return stacked / (stacked.abs() + _get_softsign_scales(z.device))


@cache
def _get_softsign_scales(device: torch.device) -> Tensor:
    """Return the (channels, 1) scales, which are copied to each device only once."""
    return torch.tensor(SOFTSIGN_SCALES[:, None], device=device)


def _get_ground_tolerance(pillar_size: int) -> float:
    """Return the largest difference in minimum height for a neighbour to count as ground."""
    return pillar_size / 4 + 2


def _compute_on_cpu(
    x: _Float32Array, y: _Float32Array, z: _Float32Array, layer_starts: _Float32Array
) -> _Float32Array:
    """Implement `compute_height_features` for one cloud with Numba kernels.

    Only the loops are compiled, because Numba takes seconds to compile NumPy's functions.
    """
    keys = _compute_pillar_keys(x, y)
    if len(layer_starts):
        keys += np.searchsorted(layer_starts, z, "right").clip(max=_MAX_LAYER) * _KEY_STRIDE**2
    out = np.empty((HEIGHT_CHANNEL_COUNT, len(z)), np.float32)
    voxel_to_pillar, min_z, max_z = np.arange(len(z)), z, z
    for scale_index, size in enumerate(PILLAR_SIZES):
        if scale_index:
            ratio = size // PILLAR_SIZES[scale_index - 1]
            columns, rows = keys // _KEY_STRIDE & _KEY_STRIDE - 1, keys & _KEY_STRIDE - 1
            keys = keys + (columns // ratio - columns) * _KEY_STRIDE + (rows // ratio - rows)
        if not _merge_sorted_runs(keys, order := np.arange(len(keys))):
            order = np.argsort(keys, kind="stable")
        keys, parents, min_z, max_z = _merge_pillars(keys, order, min_z, max_z)
        statistics = _reduce_neighbourhoods(keys, min_z, max_z, _get_ground_tolerance(size))
        _write_channels(z, voxel_to_pillar, parents, min_z, statistics, scale_index, out)
    return out


@compile_kernel(nogil=True, error_model="numpy")
def _compute_pillar_keys(x: _Float32Array, y: _Float32Array) -> _Int64Array:
    """Return the key of each voxel's smallest pillar, in layer 0."""
    keys, limit = np.empty(len(x), np.int64), _MAX_COORDINATE
    for voxel in range(len(x)):
        column = int(np.floor(min(max(x[voxel], -limit), limit)) + limit) // PILLAR_SIZES[0]
        row = int(np.floor(min(max(y[voxel], -limit), limit)) + limit) // PILLAR_SIZES[0]
        keys[voxel] = column * _KEY_STRIDE + row
    return keys


@compile_kernel(nogil=True, error_model="numpy")
def _write_channels(
    z: _Float32Array,
    voxel_to_pillar: _Int64Array,
    parents: _Int64Array,
    min_z: _Float32Array,
    statistics: _Float32Array,
    scale_index: int,
    out: _Float32Array,
) -> None:
    """Advance `voxel_to_pillar` to this scale through `parents`, and write the scale's channels."""
    for voxel in range(len(z)):
        pillar = voxel_to_pillar[voxel] = parents[voxel_to_pillar[voxel]]
        height = z[voxel] - min_z[pillar]
        if scale_index == 0:
            out[0, voxel] = height
        out[3 * scale_index + 1, voxel] = height - statistics[pillar, 0]
        out[3 * scale_index + 2, voxel] = height - statistics[pillar, 1]
        out[3 * scale_index + 3, voxel] = statistics[pillar, 2] - z[voxel]
    for channel in range(3 * scale_index + (scale_index > 0), 3 * scale_index + 4):
        values, softsign_scale = out[channel], SOFTSIGN_SCALES[channel]
        for voxel in range(len(z)):
            values[voxel] /= abs(values[voxel]) + softsign_scale


@compile_kernel(nogil=True)
def _merge_pillars(
    keys: _Int64Array, order: _Int64Array, min_z: _Float32Array, max_z: _Float32Array
) -> tuple[_Int64Array, _Int64Array, _Float32Array, _Float32Array]:
    """Return the sorted unique keys, each input's index in them, and their minima and maxima."""
    unique_keys, parents = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
    minima, maxima = np.empty(len(keys), np.float32), np.empty(len(keys), np.float32)
    for i in range(len(keys)):
        minima[i], maxima[i] = np.inf, -np.inf
    last, previous_key = -1, -1
    for i in order:
        last += keys[i] != previous_key
        unique_keys[last] = previous_key = keys[i]
        parents[i] = last
        minima[last], maxima[last] = min(minima[last], min_z[i]), max(maxima[last], max_z[i])
    return unique_keys[: last + 1], parents, minima[: last + 1], maxima[: last + 1]


@compile_kernel(nogil=True)
def _merge_sorted_runs(keys: _Int64Array, order: _Int64Array) -> bool:
    """Turn the identity permutation `order` into an argsort of `keys` by merging ascending runs.

    Voxels arrive sorted by x, so few runs overlap. After 32 moves per key, the function stops and
    returns False.
    """
    start = move_count = 0
    for end in range(1, len(keys) + 1):
        if end < len(keys) and keys[end] >= keys[end - 1]:
            continue
        # order[:start] is sorted. Merge the run start:end into it, from the last element down.
        left, right, destination = start - 1, end - 1, end - 1
        while right >= start:
            take_left = left >= 0 and keys[order[left]] > keys[right]
            order[destination] = order[left] if take_left else right
            left, right, destination = left - take_left, right - (not take_left), destination - 1
        move_count += end - destination
        if move_count > 32 * len(keys):
            return False
        start = end
    return True


@compile_kernel(nogil=True, error_model="numpy")
def _reduce_neighbourhoods(
    keys: _Int64Array, min_z: _Float32Array, max_z: _Float32Array, ground_tolerance: float
) -> _Float32Array:
    """Return (pillars, 3): the minimum, ground and maximum height of each 3×3 neighbourhood.

    The first two are relative to the pillar's own minimum.
    """
    out = np.empty((len(keys), 3), np.float32)
    cursors = np.zeros(3, np.int64)
    for pillar in range(len(keys)):
        minimum, maximum = np.float32(0), max_z[pillar]
        ground_sum, ground_count = np.float32(0), 0
        for column in range(3):
            first_key, neighbour = keys[pillar] + (column - 1) * _KEY_STRIDE - 1, cursors[column]
            while neighbour < len(keys) and keys[neighbour] < first_key:
                neighbour += 1
            cursors[column] = neighbour
            while neighbour < len(keys) and keys[neighbour] <= first_key + 2:
                delta_z = min_z[neighbour] - min_z[pillar]
                minimum, maximum = min(minimum, delta_z), max(maximum, max_z[neighbour])
                ground_sum += delta_z * (abs(delta_z) <= ground_tolerance)
                ground_count += abs(delta_z) <= ground_tolerance
                neighbour += 1
        out[pillar, 0], out[pillar, 1], out[pillar, 2] = minimum, ground_sum / ground_count, maximum
    return out
