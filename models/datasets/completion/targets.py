"""Generation of scene-completion targets from a frame's sweep and the sweeps that follow it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from models.array_types import Array
from models.clouds.options import SensorOptions
from models.clouds.preprocessing.sweep import read_sweep
from models.datasets.completion.visibility import mark_free_space
from models.datasets.completion.voxel_io import write_volumes
from models.datasets.scans import read_raw_labels
from models.datasets.semantic_kitti import Frame, read_poses
from models.errors import InputError
from models.geometry.completion_grid import GRID_SHAPE
from models.geometry.voxel_indices import (
    compute_in_bounds_mask,
    compute_occupancy,
    compute_voxel_indices,
)

VOXEL_FILE_SUFFIXES = ("label", "bin", "invalid", "occluded")
_TOP_BEAM_TOLERANCE_RAD = np.radians(1.0)


@dataclass(frozen=True)
class PosedSweep:
    xyz: Array  # (3, N) float32, in the sensor frame.
    raw_ids: Array  # (N,) uint16
    pose: Array  # (4, 4), sensor to world.
    top_beam_mask: Array  # (N,) bool: the points that the highest beam measured.

    @classmethod
    def from_points(cls, xyz: Array, raw_labels: Array, pose: Array) -> Self:
        """Build a sweep from (N, 3) coordinates and (N,) raw labels."""
        xyz = np.ascontiguousarray(xyz.T.clip(-1e6, 1e6), np.float32)
        ranges = np.hypot(xyz[0], xyz[1])
        elevation = np.arctan2(xyz[2], ranges)
        # The lasers are off centre, so near returns have a larger elevation than their beam.
        far_elevation = elevation[::7][ranges[::7].argsort()[len(ranges) // 10 :]]
        top_elevation = np.quantile(far_elevation, 0.995) if len(far_elevation) else 0
        top_beam_mask = elevation > top_elevation - _TOP_BEAM_TOLERANCE_RAD
        return cls(xyz, raw_labels.astype(np.uint16), pose, top_beam_mask)


def build_target_volumes(sweeps: Sequence[PosedSweep]) -> dict[str, Array]:
    """Return the four volumes of the first sweep, keyed by file suffix.

    `bin` is the first sweep's occupancy. `label` is each voxel's most frequent id over all sweeps,
    or 0. `occluded` marks the voxels that the first sweep did not observe as free, and `invalid`
    those that no sweep labelled or observed as free.
    """
    world_to_first = np.linalg.inv(sweeps[0].pose)
    free_mask, key_chunks = np.zeros(GRID_SHAPE, bool), []
    for index, sweep in enumerate(sweeps):
        relative_pose = (world_to_first @ sweep.pose).round(12)
        rays = relative_pose[:3, :3].astype(np.float32) @ sweep.xyz
        mark_free_space(free_mask, relative_pose[:3, 3], rays, sweep.top_beam_mask)
        if index == 0:
            occluded_mask = ~free_mask
        x, y, z = indices = compute_voxel_indices(rays + relative_pose[:3, 3:])
        keys = ((x * GRID_SHAPE[1] + y) * GRID_SHAPE[2] + z) << 16 | sweep.raw_ids
        key_chunks.append(keys[compute_in_bounds_mask(indices)])
    keys, counts = np.unique(np.concatenate(key_chunks), return_counts=True)
    flat_indices, raw_ids = keys >> 16, keys & 0xFFFF
    # Id 0 means "empty" in a voxel file, so unlabelled points occupy a voxel but do not vote.
    ranks = np.zeros(free_mask.size, np.int64)
    np.maximum.at(ranks, flat_indices, np.where(raw_ids > 0, counts << 16 | raw_ids, 0))
    label = (ranks & 0xFFFF).astype(np.uint16).reshape(GRID_SHAPE)
    free_mask.ravel()[flat_indices] = False
    occluded_mask.ravel()[flat_indices] = True
    return {
        "label": label,
        "bin": compute_occupancy(sweeps[0].xyz),
        "invalid": ~free_mask & (label == 0),
        "occluded": occluded_mask,
    }


@dataclass(frozen=True)
class TargetPlan:
    """The labelled frames of one sequence, and the indices of those that need a target."""

    frames: Sequence[Frame]
    poses: Array
    pending_indices: list[int]
    existing_count: int  # Frames that are skipped because they already have a target.

    @classmethod
    def from_frames(cls, frames: Sequence[Frame], frame_stride: int, overwrite: bool) -> Self:
        poses = _read_sensor_poses(frames)
        indices = [0]
        for index, frame in enumerate(frames):
            if frame.number >= frames[indices[-1]].number + frame_stride:
                indices.append(index)
        pending_indices = [index for index in indices if overwrite or not frames[index].has_target]
        for frame in () if overwrite else (frames[index] for index in pending_indices):
            if any(frame.get_voxel_path(suffix).exists() for suffix in VOXEL_FILE_SUFFIXES):
                raise InputError(
                    f"{frame.voxel_stem} has voxel files but no .label, and a new one might not "
                    "match them: pass --overwrite to replace them, or -o to write elsewhere"
                )
        return cls(frames, poses, pending_indices, len(indices) - len(pending_indices))

    @property
    def is_stationary(self) -> bool:
        return len(self.poses) > 1 and not np.ptp(self.poses, axis=0).any()

    def write_targets(self, sweep_count: int, sensor: SensorOptions) -> Iterator[Frame]:
        """Write and yield each pending frame n, merging frames n to n + `sweep_count` - 1."""

        @lru_cache(maxsize=2 * sweep_count)
        def load_sweep(index: int) -> PosedSweep:
            sweep = read_sweep(self.frames[index].scan_path, sensor)
            raw_labels = read_raw_labels(self.frames[index], len(sweep.valid_mask))[
                sweep.valid_mask
            ]
            return PosedSweep.from_points(sweep.xyz, raw_labels, self.poses[index])

        numbers = [frame.number for frame in self.frames]
        for start in self.pending_indices:
            end = int(np.searchsorted(numbers, numbers[start] + sweep_count))
            sweeps = [load_sweep(index) for index in range(start, end)]
            write_volumes(self.frames[start], build_target_volumes(sweeps))
            yield self.frames[start]


def _read_sensor_poses(frames: Sequence[Frame]) -> Array:
    """Read the poses, and reject missing ones and camera poses that lack a calibration."""
    directory, poses = frames[0].sequence_directory, read_poses(frames)
    if poses is None:
        raise InputError(f"{directory} has no poses.txt, which is required to merge sweeps")
    motion = np.abs((np.linalg.inv(poses[:-1]) @ poses[1:])[:, :3, 3]).sum(axis=0)
    if motion[2] > 1 + 2 * motion[:2].sum() and not (directory / "calib.txt").exists():
        raise InputError(
            f"the poses of {directory} move along z, as camera poses do: add calib.txt, whose "
            "`Tr:` line is the identity if the sensor really moved vertically"
        )
    return poses
