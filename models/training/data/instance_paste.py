"""Instance pasting: extraction of objects from scans, and their insertion into other scans."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import cKDTree

from models.array_types import Array
from models.datasets.label_space import IGNORE_INDEX
from models.datasets.scans import Scan
from models.training.data.transforms import make_yaw_matrix

RARE_CLASS_FRACTION = 0.015  # Of the labelled points.
MIN_INSTANCE_POINTS = 20
CLUSTER_DISTANCE_M = 0.45  # Points without an instance id are linked within this distance.
PIXEL_SIZE_RAD = np.radians((0.35, 0.5))  # The azimuth and elevation of a depth-buffer pixel.


@dataclass(frozen=True)
class ObjectInstance:
    scan: Scan  # The origin is on the ground below the object, and x points away from the sensor.
    range_m: float  # The original horizontal distance from the sensor.
    radius_m: float
    label: int
    ground_label: int  # The label of the surface below the object, or `IGNORE_INDEX`.
    identity: tuple[str, int]  # The sequence and instance label, shared by views of one object.


def extract_instances(
    scan: Scan, raw_labels: Array, class_counts: Array, rare_mask: Array, scope: str
) -> Iterator[ObjectInstance]:
    """Yield the free-standing objects that have a rare class or an instance id in `raw_labels`.

    Frequent classes are included so that pasting artefacts do not identify the rare ones.
    `rare_mask` is indexed by label, and `scope` names the scans that share instance ids.
    """
    rare_classes = np.flatnonzero(rare_mask)
    labelled_mask = scan.label != IGNORE_INDEX
    object_mask = np.isin(scan.label, rare_classes) | (labelled_mask & (raw_labels >> 16 > 0))
    indices = np.flatnonzero(object_mask)
    if len(indices) < MIN_INSTANCE_POINTS:
        return
    # Instance ids are unique only within a raw id, so the group key is the full label.
    group_keys = raw_labels[indices].astype(np.int64)
    anonymous_mask = group_keys >> 16 == 0
    # Clusters span classes, so that a sign stays attached to its pole.
    group_keys[anonymous_mask] = -1 - _cluster_points(scan.xyz[:, indices[anonymous_mask]].T)
    # If only objects are labelled, as with box annotations, the ground is among the other points.
    background_mask = labelled_mask & ~object_mask
    background = scan.select_points(background_mask if background_mask.any() else ~object_mask)
    keys, sizes = np.unique(group_keys, return_counts=True)
    for key in keys[sizes >= MIN_INSTANCE_POINTS]:
        points = Scan(scan.table[:, indices[group_keys == key]])
        identity = (scope, int(key)) if key > 0 else (scope.partition(":")[0], 0)
        if instance := _build_instance(points, background, class_counts, identity):
            yield instance


class InstanceDatabase:
    def __init__(self, instances: Sequence[ObjectInstance]) -> None:
        self.instances = instances
        weights = _compute_instance_weights(instances)
        self._cumulative_weights = np.cumsum(weights)
        ground_labels = np.array([instance.ground_label for instance in instances], int)
        ground_weights = np.bincount(ground_labels + 1, weights)[1:]
        self._ground_classes = np.flatnonzero(ground_weights >= 0.1 * ground_weights.sum())

    def paste_instances(
        self, scan: Scan, attempt_count: int, rng: Generator, sweep_count: int = 1
    ) -> Scan:
        """Insert up to `attempt_count` objects, with mutual occlusion between them and `scan`.

        If `scan` merges `sweep_count` sweeps, each object is observed several times.
        """
        if not self.instances or not attempt_count:
            return scan
        azimuth, ranges = scan.compute_azimuth(), scan.compute_range()
        ground_indices = np.flatnonzero(np.isin(scan.label, self._ground_classes))
        visible_mask, pasted_scans = np.ones(len(scan), bool), []
        occupied_sectors: list[tuple[float, float]] = []  # Each has a heading and a half width.
        for _ in range(attempt_count if len(ground_indices) else 0):
            instance = self._draw_instance(rng)
            candidates = rng.choice(ground_indices, 256)
            anchor = _select_anchor(instance, candidates, ranges, scan.label, rng)
            if anchor is None:
                continue
            heading = azimuth[anchor]
            half_width = 1.3 * instance.radius_m / ranges[anchor] + PIXEL_SIZE_RAD[0]
            if any(abs(_wrap_angle(heading - h)) < half_width + w for h, w in occupied_sectors):
                continue
            indices = np.flatnonzero(np.abs(_wrap_angle(azimuth - heading)) < half_width)
            # Placement and occlusion use a frame whose x axis points at the anchor.
            scene = Scan(scan.table[:, indices])
            scene.xyz[:] = make_yaw_matrix(-heading) @ scene.xyz
            range_m, height_m = float(ranges[anchor]), float(scan.xyz[2, anchor])
            placed = _place_instance(instance, scene, range_m, height_m, rng)
            if placed is None:
                continue
            placed, occluded_mask = _resolve_occlusion(placed, scene)
            if len(placed) >= MIN_INSTANCE_POINTS // 2:
                placed.xyz[:] = make_yaw_matrix(heading) @ placed.xyz
                if sweep_count > 1:
                    placed = _repeat_observations(placed, instance.radius_m, sweep_count, rng)
                # In a map, other viewpoints have usually observed the occluded points.
                if sweep_count == 1 or rng.random() < 0.3:
                    visible_mask[indices[occluded_mask]] = False
                pasted_scans.append(placed)
                occupied_sectors.append((heading, half_width))
        if not pasted_scans:
            return scan
        return scan.select_points(visible_mask).append_points(pasted_scans)

    def _draw_instance(self, rng: Generator) -> ObjectInstance:
        threshold = rng.random() * self._cumulative_weights[-1]
        return self.instances[int(np.searchsorted(self._cumulative_weights, threshold))]


def _build_instance(
    points: Scan, background: Scan, class_counts: Array, identity: tuple[str, int]
) -> ObjectInstance | None:
    """Move `points` to the object frame. Return None unless they form an object on the ground."""
    low, high = points.xyz.min(axis=1), points.xyz.max(axis=1)
    x, y, _ = (low + high) / 2
    radius = float(np.hypot(*(high - low)[:2])) / 2
    if high[2] - low[2] < 0.5 or radius > (8 if identity[1] else 1.5):
        return None
    squared_distances = (background.xyz[0] - x) ** 2 + (background.xyz[1] - y) ** 2
    nearby = background.select_points(squared_distances < (radius + 1) ** 2)
    if len(nearby) < 3:
        return None
    ground_z = float(np.quantile(nearby.xyz[2], 0.1))
    if abs(low[2] - ground_z) > 0.7:
        return None
    ground_labels = nearby.label[nearby.xyz[2] <= ground_z + 0.1].astype(int)
    ground_label = np.bincount(ground_labels + 1).argmax() - 1
    label = min(np.unique(points.label).astype(int), key=lambda index: class_counts[index])
    points.xyz[:] -= np.array([[x], [y], [min(ground_z, low[2] + 0.05)]], np.float32)
    points.xyz[:] = make_yaw_matrix(-np.arctan2(y, x)) @ points.xyz
    range_m = float(np.hypot(x, y))
    return ObjectInstance(points, range_m, radius, int(label), int(ground_label), identity)


def _compute_instance_weights(instances: Sequence[ObjectInstance]) -> Array:
    """Weight each object independently of its view count, and each class by its object count."""
    views: dict[int, dict[tuple[str, int], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, instance in enumerate(instances):
        views[instance.label][instance.identity].append(index)
    weights = np.sqrt([len(instance.scan) for instance in instances])
    for objects in views.values():
        for indices in objects.values():
            weights[indices] *= min(weights[indices].max(), 15) / weights[indices].sum()
        class_indices = np.concatenate(list(objects.values()))
        weights[class_indices] *= np.sqrt(min(len(objects), 20)) / weights[class_indices].sum()
    return np.asarray(weights)


def _select_anchor(
    instance: ObjectInstance, candidates: Array, ranges: Array, labels: Array, rng: Generator
) -> int | None:
    """Select a ground point near the instance's original range, preferring its ground class."""
    ratio = ranges[candidates] / max(instance.range_m, 1e-3)
    has_clearance = ranges[candidates] > 1.5 * instance.radius_m + 2
    candidates = candidates[(ratio > 0.55) & (ratio < 2) & has_clearance]
    matches = candidates[labels[candidates] == instance.ground_label]
    candidates = matches if len(matches) and rng.random() < 0.6 else candidates
    return int(candidates[0]) if len(candidates) else None


def _place_instance(
    instance: ObjectInstance, scene: Scan, range_m: float, height_m: float, rng: Generator
) -> Scan | None:
    """Return a perturbed copy at (`range_m`, 0, `height_m`), or None if it collides."""
    squared_distances = (scene.xyz[0] - range_m) ** 2 + scene.xyz[1] ** 2
    heights = scene.xyz[2, squared_distances < (0.7 * instance.radius_m + 0.1) ** 2] - height_m
    if np.mean((heights < -0.4) | ((heights > 0.4) & (heights < 2))) > 0.1:
        return None
    keep_probability = (instance.range_m / range_m) ** 1.5
    placed = instance.scan.select_points(rng.random(len(instance.scan)) < keep_probability)
    scales = rng.uniform(0.9, 1.1) * rng.uniform((0.85, 0.85, 0.93), (1.15, 1.15, 1.07))
    scales[1] *= rng.choice((-1, 1))
    # Large objects rotate less, because their far side is unobserved.
    rotation = make_yaw_matrix(rng.normal(0, 0.3 if instance.radius_m > 1.2 else 0.7))
    placed.xyz[:] = (rotation * scales) @ placed.xyz + [[range_m], [0], [height_m]]
    placed.intensity[:] = (placed.intensity * rng.lognormal(0, 0.25)).clip(0, 1)
    return placed


def _repeat_observations(placed: Scan, radius_m: float, sweep_count: int, rng: Generator) -> Scan:
    """Return noisy copies of an object, as in a map. One small object in three leaves a trail."""
    copy_count = int(rng.integers(1, min(sweep_count, 2 + 20_000 // len(placed)), endpoint=True))
    speed = rng.uniform(0.05, 0.17) if radius_m < 1.2 and rng.random() < 1 / 3 else 0
    step = make_yaw_matrix(rng.uniform(0, 2 * np.pi))[:, :1] * speed
    result = Scan(np.tile(placed.table, copy_count))
    result.xyz[:] += step * np.repeat(np.arange(copy_count) - (copy_count - 1) / 2, len(placed))
    result.xyz[:] += rng.standard_normal(result.xyz.shape, np.float32) * 0.015
    return result


def _resolve_occlusion(placed: Scan, scene: Scan) -> tuple[Scan, Array]:
    """Return the visible points of `placed`, and the mask of the `scene` points it occludes."""
    combined = placed.append_points([scene])
    columns = np.floor(combined.compute_azimuth() / PIXEL_SIZE_RAD[0])
    rows = np.floor(combined.compute_elevation() / PIXEL_SIZE_RAD[1])
    pixels = np.unique(columns * 1024 + rows, return_inverse=True)[1]
    ranges = combined.compute_range()
    is_scene = (np.arange(len(combined)) >= len(placed)).astype(int)
    depth_buffers = np.full((2, len(combined)), np.inf, np.float32)
    np.minimum.at(depth_buffers, (is_scene, pixels), ranges)
    occluded_mask = depth_buffers[1 - is_scene, pixels] < ranges - np.where(is_scene, 0.1, 0.7)
    return placed.select_points(~occluded_mask[: len(placed)]), occluded_mask[len(placed) :]


def _cluster_points(xyz: Array) -> Array:
    """Return the connected component of each of the (N, 3) points."""
    scaled = np.round(xyz / (CLUSTER_DISTANCE_M / 3))
    cells, point_to_cell = np.unique(scaled, axis=0, return_inverse=True)
    pairs = cKDTree(cells).query_pairs(3, output_type="ndarray")
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(cells), len(cells)))
    return np.asarray(connected_components(graph, directed=False)[1][point_to_cell.ravel()])


def _wrap_angle(angle: Array) -> Array:
    return np.asarray(angle - np.float32(2 * np.pi) * np.rint(angle / np.float32(2 * np.pi)))
