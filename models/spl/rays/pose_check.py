"""A multi-view consistency check, which rejects poses that would give an incorrect scene."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

from models.array_types import Array
from models.errors import InputError
from models.spl.capture.reader import OPENGL_TO_OPENCV, normalise_poses
from models.spl.rays.surfaces import compute_ray_differentials
from models.spl.settings import ReconstructionSettings

POINTS_PER_VIEW = 400
MAX_PAIRS_PER_VIEW = 6
MAX_SAMPLED_VIEWS = 48  # for comparing pose conventions
MIN_COMPARISONS = 100  # for a conflict fraction to be used
MAX_CONFLICT_FRACTION = 0.1  # above this, the poses are rejected
NOISE_CONFLICT_FRACTION = 0.03  # expected with correct poses

AXES_DESCRIPTIONS = {
    "opencv": "OpenCV axes (y down, z forward)",
    "opengl": "OpenGL axes (y up, z back)",
}
OPTICAL_TO_BODY = np.array([[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
METRES_PER_UNIT = {"millimetres": 1e-3, "centimetres": 1e-2, "feet": 0.3048}


@dataclass(frozen=True)
class ComparisonCounts:
    """Counts (V,) of reprojected points. Each comparison is counted for both of its views."""

    matches: Array  # the other view measured the same range
    conflicts: Array  # the other view measured free space at the point

    @property
    def total(self) -> int:
        return int(self.matches.sum() + self.conflicts.sum()) // 2

    @property
    def conflict_fraction(self) -> float:
        return float(self.conflicts.sum() / 2 / max(self.total, 1))


class ViewComparator:
    """Reprojects sampled surface points of each view into the range images of other views."""

    def __init__(
        self, anchors: Array, errors: Array, rays: Array, pulse_width_metres: float
    ) -> None:
        self.rays, self.ray_tree = rays.reshape(-1, 3), cKDTree(rays.reshape(-1, 3))
        self.pixel_pitch = np.linalg.norm(compute_ray_differentials(rays), axis=-1).max(-1).ravel()
        rng, window = np.random.default_rng(0), (1, 3, 3)
        near, tolerance = anchors[..., 0], pulse_width_metres / 8 + 3 * errors[..., 0]
        min_range = ndimage.minimum_filter(np.nan_to_num(near - tolerance, nan=np.inf), window)
        max_range = ndimage.maximum_filter(np.nan_to_num(near + tolerance), window)
        # Exclude windows that contain a discontinuity or a missing return.
        valid_mask = ndimage.minimum_filter(np.isfinite(near), window)
        valid_mask &= max_range < 1.5 * min_range + pulse_width_metres
        self.min_range, self.max_range = (
            np.where(valid_mask, bound, np.nan).reshape(len(bound), -1)
            for bound in (min_range, max_range)
        )
        self.points = []
        for ranges, mask in zip(near, valid_mask, strict=True):
            pixels = rng.permutation(np.flatnonzero(mask))[:POINTS_PER_VIEW]
            self.points.append(self.rays[pixels] * ranges.ravel()[pixels, None])

    def compare_views(self, poses: Array, view_indices: Array) -> ComparisonCounts:
        """Compare each of `view_indices` with up to `MAX_PAIRS_PER_VIEW` views, under `poses`."""
        view_count = len(poses)
        matches, conflicts = np.zeros(view_count), np.zeros(view_count)
        strides = np.unique(np.geomspace(1, view_count - 1, MAX_PAIRS_PER_VIEW).round().astype(int))
        for source in view_indices:
            for target in (source + strides) % view_count:
                transform = np.linalg.inv(poses[target]) @ poses[source]
                points = self.points[source] @ transform[:3, :3].T + transform[:3, 3]
                ranges = np.linalg.norm(points, axis=1).clip(1e-9)
                angle, pixel = self.ray_tree.query(
                    points / ranges[:, None], distance_upper_bound=self.pixel_pitch.max()
                )
                in_view_mask = angle < self.pixel_pitch[pixel.clip(0, len(self.pixel_pitch) - 1)]
                ranges, pixel = ranges[in_view_mask], pixel[in_view_mask]
                min_range, max_range = self.min_range[target, pixel], self.max_range[target, pixel]
                matches[[source, target]] += ((ranges >= min_range) & (ranges <= max_range)).sum()
                conflicts[[source, target]] += (ranges < min_range).sum()
        return ComparisonCounts(matches, conflicts)


def check_poses(
    anchors: Array,
    errors: Array,
    rays: Array,
    poses: Array,
    pulse_width_metres: float,
    settings: ReconstructionSettings,
) -> tuple[float | None, list[str]]:
    """Return the fraction of matching comparisons (None without overlap) and any warnings.

    Raises `InputError` if the views are inconsistent under `poses`.
    """
    if len(poses) < 2:
        return None, []
    comparator = ViewComparator(anchors, errors, rays, pulse_width_metres)
    all_views = np.arange(len(poses))
    sampled_views = all_views[:: math.ceil(len(poses) / MAX_SAMPLED_VIEWS)]
    counts = comparator.compare_views(poses, sampled_views)
    _check_convention(comparator, counts, poses, sampled_views, settings)

    if len(sampled_views) < len(all_views):
        counts = comparator.compare_views(poses, all_views)
    if counts.total < MIN_COMPARISONS:
        return None, ["`poses` could not be checked, because the views have too little overlap"]
    totals = counts.matches + counts.conflicts
    fractions = np.where(totals >= MIN_COMPARISONS, counts.conflicts / totals.clip(1), 0)
    outlier_threshold = max(4 * MAX_CONFLICT_FRACTION, 2 * np.median(fractions))
    if len(poses) > 2 and fractions.max() > outlier_threshold:
        raise InputError(
            f"`poses`[{fractions.argmax()}] disagrees with the other views: {fractions.max():.0%} "
            "of the surface points in their overlap are inconsistent. Correct that pose, or "
            "remove the view"
        )
    summary = _describe_conflicts(counts)
    hint = "the order of the views, the units and axes of `poses`, `zero_bin` and `bin_width_s`"
    if counts.conflict_fraction > MAX_CONFLICT_FRACTION:
        raise InputError(
            f"the views disagree: {summary}, and no other pose convention explains this. Either "
            f"the measured ranges or the poses are incorrect: check {hint}"
        )
    warnings = []
    if counts.conflict_fraction > 2 * NOISE_CONFLICT_FRACTION:
        warnings.append(f"{summary}: check {hint}")
    if isolated_views := np.flatnonzero(totals == 0)[:10].tolist():
        warnings.append(f"`poses`{isolated_views} could not be checked: no other view overlaps")
    return 1 - counts.conflict_fraction, warnings


def _describe_conflicts(counts: ComparisonCounts) -> str:
    if counts.total < MIN_COMPARISONS:
        return "no two views observe the same surface"
    return (
        f"{counts.conflict_fraction:.0%} of the surface points in overlapping views are "
        "inconsistent"
    )


def _check_convention(
    comparator: ViewComparator,
    counts: ComparisonCounts,
    poses: Array,
    view_indices: Array,
    settings: ReconstructionSettings,
) -> None:
    """Raise `InputError` if another pose convention is clearly more consistent than `counts`."""
    if counts.total >= MIN_COMPARISONS and counts.conflict_fraction <= NOISE_CONFLICT_FRACTION:
        return
    alternatives = [
        (comparator.compare_views(converted, view_indices), hint)
        for converted, hint in _iterate_conventions(poses, settings)
    ]
    best, hint = max(
        alternatives, key=lambda pair: pair[0].matches.sum() - 4 * pair[0].conflicts.sum()
    )
    is_alternative_valid = (
        best.total >= MIN_COMPARISONS
        and best.conflict_fraction < MAX_CONFLICT_FRACTION
        and best.matches.sum() > counts.matches.sum()
    )
    max_fraction = NOISE_CONFLICT_FRACTION + 3 * best.conflict_fraction
    is_current_valid = counts.total >= MIN_COMPARISONS and counts.conflict_fraction <= max_fraction
    if is_alternative_valid and not is_current_valid:
        raise InputError(f"under `poses` the views disagree: {_describe_conflicts(counts)}. {hint}")


def _iterate_conventions(
    poses: Array, settings: ReconstructionSettings
) -> Iterator[tuple[Array, str]]:
    """Yield `poses` as read under each other combination of axes and unit, with a hint."""
    for converted, hint in [(poses, ""), *_iterate_axis_conventions(poses, settings)]:
        if hint:
            yield converted, hint
        for unit, metres in METRES_PER_UNIT.items():
            scaled = converted.copy()
            scaled[:, :3, 3] *= metres
            prefix = f"{hint}. In addition, the" if hint else "They agree if the"
            yield scaled, f"{prefix} pose translations are in {unit}: convert them to metres"


def _iterate_axis_conventions(
    poses: Array, settings: ReconstructionSettings
) -> Iterator[tuple[Array, str]]:
    """Yield `poses` as read with each other direction and set of axes, with a hint."""
    stored = poses @ OPENGL_TO_OPENCV if settings.pose_axes == "opengl" else poses
    stored = np.linalg.inv(stored) if settings.invert_poses else stored
    for invert in (False, True):
        for axes in ("opencv", "opengl"):
            changes = []
            if invert != settings.invert_poses:
                changes.append(f"invert_poses={str(invert).lower()}")
            if axes != settings.pose_axes:
                changes.append(f"pose_axes={axes}")
            if not changes:
                continue
            direction = "world to sensor (inverted)" if invert else "sensor to world"
            hint = (
                f"They agree if the poses map {direction} in {AXES_DESCRIPTIONS[axes]}: "
                f"set {' and '.join(changes)}"
            )
            convention = ReconstructionSettings(invert_poses=invert, pose_axes=axes)
            yield normalise_poses(stored, convention), hint
    hint = (
        "They agree if the poses use robot body axes (x forward, z up): provide the poses of the "
        "optical frame, with x right, y down and z forward"
    )
    yield poses @ OPTICAL_TO_BODY, hint
