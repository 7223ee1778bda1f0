"""Reading and writing SemanticKITTI's scene-completion voxel files."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from models.array_types import Array
from models.atomic_file import write_atomically
from models.clouds.class_schemes import ClassScheme
from models.datasets.label_space import IGNORE_INDEX
from models.datasets.scans import map_raw_ids
from models.datasets.semantic_kitti import Frame
from models.errors import InputError
from models.geometry.completion_grid import GRID_SHAPE
from models.geometry.voxel_indices import EMPTY_CLASS, compute_in_bounds_mask, compute_voxel_indices

VOXEL_COUNT = int(np.prod(GRID_SHAPE))
MIN_OVERLAP_FRACTION = 0.7  # Of a scan's points, that must lie in its own occupancy file.
TARGET_SWEEP_COUNT = 70  # Sweeps merged into one target, officially and by default.


def supports_completion(scheme: ClassScheme) -> bool:
    """Return whether no class of `scheme` uses id 0, which means "empty" in a voxel file."""
    return not any(0 in category.raw_ids for category in scheme.categories)


def read_mask(path: Path) -> Array:
    return np.unpackbits(_read_array(path, "u1", VOXEL_COUNT // 8)).view(bool).reshape(GRID_SHAPE)


def read_target(frame: Frame, scheme: ClassScheme) -> Array:
    """Return the int16 grid of completion classes, with `IGNORE_INDEX` in unobserved voxels."""
    path = frame.get_voxel_path("label")
    raw_ids = _read_array(path, "<u2", VOXEL_COUNT)
    occupied_indices = np.flatnonzero(raw_ids)
    classes = map_raw_ids(raw_ids[occupied_indices], scheme, path)
    target = np.full(GRID_SHAPE, EMPTY_CLASS, np.int16)
    target.ravel()[occupied_indices] = np.where(classes == IGNORE_INDEX, IGNORE_INDEX, classes + 1)
    target[read_mask(frame.get_voxel_path("invalid"))] = IGNORE_INDEX
    return target


def write_volumes(frame: Frame, volumes: Mapping[str, Array]) -> None:
    """Write one file per suffix in `volumes`. No file is replaced until all are written."""
    with ExitStack() as stack:
        for suffix, volume in volumes.items():
            packed = np.packbits(volume) if volume.dtype == bool else volume.astype("<u2")
            temporary_path = stack.enter_context(write_atomically(frame.get_voxel_path(suffix)))
            temporary_path.write_bytes(packed.tobytes())


def detect_z_offset(frame: Frame, xyz: Array) -> int:
    """Return the vertical offset of the frame's voxel files from its (3, N) points, in voxels.

    The offset is 1 in SemanticKITTI's first release, and otherwise 0. It is detected per frame,
    because a sequence may contain both official and generated files.
    """
    occupancy_path = frame.get_voxel_path("bin")
    has_occupancy_file = occupancy_path.is_file()
    if has_occupancy_file:
        occupancy = read_mask(occupancy_path)
    else:
        raw_ids = _read_array(frame.get_voxel_path("label"), "<u2", VOXEL_COUNT)
        occupancy = raw_ids.reshape(GRID_SHAPE) > 0
    indices = compute_voxel_indices(xyz)
    x, y, z = indices[:, compute_in_bounds_mask(indices, (*GRID_SHAPE[:2], GRID_SHAPE[2] - 1))]
    overlaps = [np.count_nonzero(occupancy[x, y, z + z_offset]) for z_offset in (0, 1)]
    if has_occupancy_file and max(overlaps) < MIN_OVERLAP_FRACTION * len(x):
        raise InputError(
            f"{occupancy_path} contains only {max(overlaps) / len(x):.0%} of the points of "
            f"{frame.scan_path}: run `echosweep voxelize --overwrite` with the same sensor settings"
        )
    return int(np.argmax(overlaps))


def _read_array(path: Path, dtype: str, count: int) -> Array:
    byte_count = count * np.dtype(dtype).itemsize
    if not path.is_file() or path.stat().st_size != byte_count:
        raise InputError(
            f"{path} is missing, or is not a voxel file of {byte_count:,} bytes: download it "
            "again, or run `echosweep voxelize --overwrite`"
        )
    return np.fromfile(path, dtype)
