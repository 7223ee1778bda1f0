"""Batch sampling. A batch depends only on the seed and its index, so it is reproducible."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from models.array_types import Array
from models.datasets.completion.voxel_io import detect_z_offset, read_target
from models.datasets.label_space import IGNORE_INDEX
from models.datasets.scans import Scan
from models.datasets.semantic_kitti import Frame
from models.geometry.completion_grid import GRID_ORIGIN_M, GRID_SHAPE, GRID_VOXEL_SIZE_M
from models.geometry.voxel_indices import compute_in_bounds_mask, compute_voxel_indices
from models.training.data import map_synthesis, transforms
from models.training.data.batch import CompletionCrop, Sample, TeacherView
from models.training.data.frame_pool import FramePool
from models.training.data.kerbs import raise_sidewalk
from models.training.data.statistics import DatasetStatistics
from models.training.data.transforms import Sector
from models.training.recipe import Recipe

MIN_SAMPLE_POINTS = 64
MAP_SECTOR_SCALE = 0.7  # A map has more voxels per degree than a sweep.


class BatchSampler:
    def __init__(
        self,
        pool: FramePool,
        recipe: Recipe,
        statistics: DatasetStatistics,
        target_frames: Sequence[Frame],
    ) -> None:
        self.pool, self.recipe, self.statistics = pool, recipe, statistics
        # The last entry is for IGNORE_INDEX.
        self._label_rarity = np.append((statistics.effective_counts + 1.0) ** -0.5, 0)
        target_mask = list(map(set(target_frames).__contains__, pool.frames))
        target_weights = pool.labelled_probabilities * target_mask
        self.target_probabilities = target_weights / (target_weights.sum() or 1)

    def sample_batch(self, batch_index: int) -> list[Sample]:
        rng = np.random.default_rng([self.recipe.seed, batch_index])
        crop_count = self.recipe.completion_samples if self.recipe.completion else 0
        use_kerbs = batch_index >= self.recipe.augmentation.kerbs_after
        return [self._draw_sample(rng, i < crop_count, use_kerbs) for i in range(self.recipe.batch)]

    def _draw_sample(self, rng: Generator, with_crop: bool, use_kerbs: bool) -> Sample:
        settings, pool = self.recipe.augmentation, self.pool
        probabilities = self.target_probabilities if with_crop else pool.probabilities
        index = rng.choice(len(pool.frames), p=probabilities)
        frame, full_scan = pool.frames[index], pool.load_scan(index)
        beam_stride = int(rng.choice((2, 2, 3, 3, 4))) if rng.random() < settings.drop_beams else 1
        # With fewer beams, a wider sector has the same cost.
        width = min(np.radians(self.recipe.sector_deg) * beam_stride**0.5, 2 * np.pi)
        sector = Sector(self._draw_heading(full_scan, rng), width)
        if with_crop:
            corner = self._draw_crop_corner(full_scan, rng)
            sector = _compute_enclosing_sector(corner, self.recipe.completion_crop, width)

        may_merge = frame.options.merge and not frame.options.pseudo_labels and not with_crop
        should_merge = may_merge and _draw_event(settings.merge, rng)
        poses = pool.draw_neighbours(index, rng) if should_merge else {}
        if is_map := len(poses) > 1:
            sector = sector._replace(width=MAP_SECTOR_SCALE * np.radians(self.recipe.sector_deg))
            scans, noise_m = [pool.load_scan(other) for other in poses], settings.pose_noise
            source = map_synthesis.merge_sweeps(scans, list(poses.values()), sector, noise_m, rng)
        else:
            source = transforms.crop_to_sector(full_scan, sector)
        scan = source if with_crop else self._edit_scene(source, full_scan, sector, use_kerbs, rng)
        scan = self._add_objects(scan, sector, max(len(poses), 1), rng)
        scan = self._reduce_resolution(scan, beam_stride, is_map, rng)
        if len(scan) < MIN_SAMPLE_POINTS:
            scan = source = full_scan
        return Sample(
            *self._augment_inputs(scan, rng),
            torch.from_numpy(scan.label.astype(np.int16)),
            self._build_crop(frame, full_scan, scan, corner) if with_crop else None,
            self._build_teacher_view(source, scan, rng) if frame.options.pseudo_labels else None,
        )

    def _edit_scene(
        self, scan: Scan, full_scan: Scan, sector: Sector, use_kerbs: bool, rng: Generator
    ) -> Scan:
        """Apply the augmentations that would invalidate a completion target."""
        settings, pool = self.recipe.augmentation, self.pool
        if use_kerbs and rng.random() < settings.kerbs:
            scan = raise_sidewalk(scan, full_scan, pool.reader.scheme.names, rng)
        if rng.random() < settings.mix:
            other = pool.load_scan(rng.choice(len(pool.frames), p=pool.mix_probabilities))
            scan = transforms.mix_scans(scan, transforms.crop_to_sector(other, sector), sector, rng)
        return scan

    def _add_objects(self, scan: Scan, sector: Sector, sweep_count: int, rng: Generator) -> Scan:
        settings = self.recipe.augmentation
        attempt_count = rng.poisson(settings.paste * sector.width / (2 * np.pi))
        scan = self.statistics.instances.paste_instances(scan, attempt_count, rng, sweep_count)
        if rng.random() < settings.look_higher:
            scan = transforms.extend_upwards(scan, self.statistics.tall_labels, rng)
        return scan

    def _reduce_resolution(
        self, scan: Scan, beam_stride: int, is_map: bool, rng: Generator
    ) -> Scan:
        settings = self.recipe.augmentation
        if len(scan) and _draw_event(settings.scan_patterns, rng):
            if not is_map:
                return map_synthesis.drop_lower_beams(scan, rng)
            if rng.random() < 0.5:
                return map_synthesis.simulate_push_broom(scan, rng)
            return map_synthesis.simulate_solid_state(scan, rng)
        if _draw_event(settings.voxel_thin * (3 if is_map else 1), rng):
            return map_synthesis.thin_to_voxels(scan, rng)
        if beam_stride > 1:
            scan = transforms.drop_beams(scan, beam_stride, rng)
        # Sensors with few beams tend to have a lower azimuth resolution too.
        if rng.random() < settings.thin * (2 if beam_stride > 1 else 1):
            scan = transforms.subsample_points(scan, rng)
        return scan

    def _augment_inputs(self, scan: Scan, rng: Generator) -> tuple[Tensor, Tensor | None]:
        """Return the network's position and intensity inputs."""
        settings, intensity = self.recipe.augmentation, None
        if rng.random() >= settings.drop_intensity and not np.isnan(scan.intensity).any():
            values = transforms.distort_intensity(scan, settings.distort_intensity, rng)
            intensity = torch.tensor(values)
        return self._convert_position(
            transforms.deform_geometry(scan, settings, rng), rng
        ), intensity

    def _convert_position(self, xyz: Array, rng: Generator) -> Tensor:
        """Convert (3, N) metres to voxel units, with a random translation."""
        position = xyz * self.recipe.architecture.voxels_per_metre
        position += rng.uniform(0, 64, (3, 1)).astype(np.float32)
        return torch.from_numpy(position)

    def _build_teacher_view(self, source: Scan, scan: Scan, rng: Generator) -> TeacherView | None:
        """Match the unlabelled points of the augmented `scan` with their originals in `source`."""
        indices = np.flatnonzero((scan.label == IGNORE_INDEX) & (scan.source_index >= 0))
        if not len(indices):
            return None
        intensity = None if np.isnan(source.intensity[0]) else torch.tensor(source.intensity)
        labels = torch.from_numpy(source.label.astype(np.int16))
        sample = Sample(self._convert_position(source.xyz, rng), intensity, labels)
        source_indices = np.searchsorted(source.source_index, scan.source_index[indices])
        return TeacherView(sample, torch.from_numpy(indices), torch.from_numpy(source_indices))

    def _draw_heading(self, scan: Scan, rng: Generator) -> float:
        """Return an azimuth near a random point, with rare classes weighted higher."""
        candidates = rng.integers(len(scan), size=512)
        weights = self._label_rarity[scan.label[candidates].astype(int)] + 1e-12
        x, y, _ = scan.xyz[:, rng.choice(candidates, p=weights / weights.sum())]
        offset = rng.uniform(-0.4, 0.4) * np.radians(self.recipe.sector_deg)
        return float(np.arctan2(y, x) + offset)

    def _draw_crop_corner(self, scan: Scan, rng: Generator) -> tuple[int, int]:
        """Return the corner of a crop around a random point, weighted by squared range."""
        size = self.recipe.completion_crop
        candidates = Scan(scan.table[:, rng.integers(len(scan), size=512)])
        indices = compute_voxel_indices(candidates.xyz)
        valid_mask = compute_in_bounds_mask(indices) * (candidates.label != IGNORE_INDEX)
        weights = valid_mask * candidates.compute_range().astype(float) ** 2 + 1e-9
        anchor = indices[:2, rng.choice(len(candidates), p=weights / weights.sum())]
        x, y = (anchor - rng.integers(size, size=2)).clip(0, GRID_SHAPE[0] - size) // 2 * 2
        return int(x), int(y)

    def _build_crop(
        self, frame: Frame, full_scan: Scan, scan: Scan, corner: tuple[int, int]
    ) -> CompletionCrop:
        (x, y), size = corner, self.recipe.completion_crop
        target = read_target(frame, self.pool.reader.scheme)[x : x + size, y : y + size]
        indices = compute_voxel_indices(scan.xyz, detect_z_offset(frame, full_scan.xyz))
        indices -= [[x], [y], [0]]
        mask = compute_in_bounds_mask(indices, target.shape) & (scan.source_index >= 0)
        arrays = np.flatnonzero(mask), indices[:, mask].T, target
        return CompletionCrop(corner, *map(torch.tensor, arrays))


def _draw_event(probability: float, rng: Generator) -> bool:
    """Draw a Bernoulli variable. A disabled augmentation consumes no random number."""
    return probability > 0 and rng.random() < probability


def _compute_enclosing_sector(corner: tuple[int, int], size: int, min_width: float) -> Sector:
    """Return the narrowest sector of at least `min_width` that contains a crop."""
    x, y = (
        GRID_ORIGIN_M[axis] + GRID_VOXEL_SIZE_M * (corner[axis] + np.array([0, size]))
        for axis in (0, 1)
    )
    angles = np.arctan2(y[:, None], x)
    return Sector(float(angles.max() + angles.min()) / 2, max(min_width, float(np.ptp(angles))))
