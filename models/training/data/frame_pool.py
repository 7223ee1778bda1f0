"""The frames that training samples from: their probabilities, neighbours and cached scans."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.random import Generator
from scipy.spatial import cKDTree

from models.array_types import Array
from models.datasets.scans import Scan, ScanReader
from models.datasets.semantic_kitti import Frame, group_by_sequence, read_poses
from models.errors import InputError
from models.training.recipe import Recipe

MERGED_SWEEP_COUNTS = (3, 12)  # The inclusive range from which a map's sweep count is drawn.
MAX_MERGE_DISTANCE_M = 40.0


class FramePool:
    def __init__(
        self,
        labelled_frames: Sequence[Frame],
        unlabelled_frames: Sequence[Frame],
        reader: ScanReader,
        recipe: Recipe,
    ) -> None:
        self.frames, self.reader = [*labelled_frames, *unlabelled_frames], reader
        # For each labelled frame: the index range of its sequence, and its pose if it is known.
        self._sequence_ranges: list[range] = []
        self._poses: list[Array | None] = []
        for group in group_by_sequence(labelled_frames):
            start, poses = len(self._poses), _read_moving_poses(group)
            self._sequence_ranges += [range(start, start + len(group))] * len(group)
            self._poses += [None] * len(group) if poses is None else list(poses)
        unlabelled_count = len(unlabelled_frames)
        labelled = _compute_probabilities(labelled_frames, self._poses, recipe.place_radius_m)
        self.labelled_probabilities = np.pad(labelled, (0, unlabelled_count))
        self.probabilities = self.labelled_probabilities.copy()
        if unlabelled_count:
            self.probabilities *= 1 - recipe.unlabelled_fraction
            self.probabilities[-unlabelled_count:] = recipe.unlabelled_fraction / unlabelled_count
        # Scans are mixed into samples only from frames whose labels need no teacher.
        weights = self.labelled_probabilities * [not f.options.pseudo_labels for f in self.frames]
        is_reduced = weights.any() and (weights != self.labelled_probabilities).any()
        self.mix_probabilities = (
            weights / weights.sum() if is_reduced else self.labelled_probabilities
        )
        self._cache: dict[int, Scan] = {}
        self._free_cache_bytes = recipe.cache_mb * 2**20 // max(recipe.loaders, 1)

    def load_scan(self, index: int) -> Scan:
        if index in self._cache:
            return self._cache[index]
        frame = self.frames[index]
        scan = self.reader.read_scan(frame)
        if self._cache_scan(index, scan) and frame.tile is not None:
            # Reading a map is expensive, so its other tiles are cached while it is in memory.
            for other_index, other in enumerate(self.frames):
                is_missing = other.scan_path == frame.scan_path and other_index not in self._cache
                if is_missing and not self._cache_scan(other_index, self.reader.read_scan(other)):
                    break
        return scan

    def _cache_scan(self, index: int, scan: Scan) -> bool:
        """Cache `scan` if it fits, and return whether it did."""
        if scan.table.nbytes > self._free_cache_bytes:
            return False
        self._cache[index] = scan
        self._free_cache_bytes -= scan.table.nbytes
        return True

    def draw_neighbours(self, index: int, rng: Generator) -> dict[int, Array]:
        """Return consecutive frames around `index`, each with its pose in the frame of `index`.

        The result is empty if the frame has no pose.
        """
        pose = self._poses[index] if index < len(self._poses) else None
        if pose is None:
            return {}
        sequence, world_to_frame = self._sequence_ranges[index], np.linalg.inv(pose)
        count = int(rng.integers(*MERGED_SWEEP_COUNTS, endpoint=True))
        start = max(min(index - int(rng.integers(count)), sequence.stop - count), sequence.start)
        poses = {
            other: world_to_frame @ np.asarray(self._poses[other])
            for other in range(start, min(start + count, sequence.stop))
        }
        return {i: p for i, p in poses.items() if np.linalg.norm(p[:3, 3]) < MAX_MERGE_DISTANCE_M}


def _read_moving_poses(frames: Sequence[Frame]) -> Array | None:
    """Return the poses of one sequence, or None if they are missing, invalid or all equal."""
    with suppress(InputError):
        poses = read_poses(frames) if all(frame.tile is None for frame in frames) else None
        if poses is not None and np.ptp(poses[:, :3, 3], axis=0).any():
            return poses
    return None


def _compute_probabilities(
    frames: Sequence[Frame], poses: Sequence[Array | None], radius: float
) -> Array:
    """Weight each location of a sequence equally, however many frames lie within `radius` of it.

    The locations of one sequence are correlated, so its total weight is the square root of their
    count. Frames without a pose are assumed to be 1 m apart.
    """
    weights = np.ones(len(frames))
    if radius:
        names = {name: i for i, name in enumerate(dict.fromkeys(f.sequence for f in frames))}
        sequence_indices = np.array([names[frame.sequence] for frame in frames])
        positions = [
            (frame.number, 2 * radius * (frame.tile or 0), 0) if pose is None else pose[:3, 3]
            for frame, pose in zip(frames, poses, strict=True)
        ]
        # The fourth coordinate separates the sequences.
        tree = cKDTree(np.column_stack([np.array(positions), 4 * radius * sequence_indices]))
        weights /= tree.query_ball_point(tree.data, radius, return_length=True)
        weights /= np.sqrt(np.bincount(sequence_indices, weights))[sequence_indices]
    weights *= [frame.options.weight for frame in frames]
    return np.asarray(weights / weights.sum())
