"""Label-preserving augmentations of a scan."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from models.array_types import Array
from models.datasets.scans import Scan
from models.training.recipe import Augmentation

_TYPICAL_INTENSITY = np.float32(0.3)  # The fixed point of the random gamma curve.


class Sector(NamedTuple):
    """An azimuth interval, in radians."""

    heading: float
    width: float


def make_yaw_matrix(angle: float) -> Array:
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]], np.float32)


def compute_sector_mask(scan: Scan, sector: Sector) -> Array:
    if sector.width >= 2 * np.pi:
        return np.ones(len(scan), bool)
    cos, sin = np.float32(np.cos(sector.heading)), np.float32(np.sin(sector.heading))
    projection = cos * scan.xyz[0] + sin * scan.xyz[1]
    return np.asarray(projection >= np.float32(np.cos(sector.width / 2)) * scan.compute_range())


def crop_to_sector(scan: Scan, sector: Sector) -> Scan:
    return scan.select_points(compute_sector_mask(scan, sector))


def mix_scans(scan: Scan, other: Scan, sector: Sector, rng: Generator) -> Scan:
    """Replace a subsector (PolarMix) or elevation bands (LaserMix) of `scan` with `other`'s."""
    if rng.random() < 0.5:
        width = sector.width * rng.uniform(0.3, 0.5)
        subsector = Sector(sector.heading + rng.choice((-1, 1)) * (sector.width - width) / 2, width)
        removed_mask, added_mask = (compute_sector_mask(s, subsector) for s in (scan, other))
    else:
        band_height, phase = np.radians(rng.uniform(4, 10)), rng.uniform(0, 2)
        removed_mask, added_mask = (
            np.floor(s.compute_elevation() / band_height + phase) % 2 == 0 for s in (scan, other)
        )
    return scan.select_points(~removed_mask).append_points([other.select_points(added_mask)])


def extend_upwards(scan: Scan, tall_classes: Array, rng: Generator) -> Scan:
    """Simulate upward beams by stacking copies of the upper points of `tall_classes`."""
    band = scan.select_points(np.isin(scan.label, tall_classes) & (scan.xyz[2] > -0.5))
    if not len(band):
        return scan
    top_elevation = np.quantile(band.compute_elevation(), 0.95).clip(0, 1)
    band_height = 0.5 + band.compute_range() * np.tan(top_elevation)
    max_height, max_elevation = rng.uniform(3, 12), np.radians(rng.uniform(8, 22))
    layers = []
    for layer_index in range(1, rng.integers(3, 7)):
        layer = band.copy()
        layer.xyz[:2] += rng.normal(0, 0.06, (2, 1))
        layer.xyz[2] += layer_index * band_height
        visible_mask = (layer.xyz[2] < max_height) & (layer.compute_elevation() < max_elevation)
        layers.append(layer.select_points(visible_mask))
    return scan.append_points(layers)


def drop_beams(scan: Scan, beam_stride: int, rng: Generator) -> Scan:
    """Keep one beam in `beam_stride`, with a random phase."""
    return scan.select_points(scan.beam.astype(np.int32) % beam_stride == rng.integers(beam_stride))


def subsample_points(scan: Scan, rng: Generator) -> Scan:
    """Simulate a halved azimuth resolution, or randomly lost returns."""
    if rng.random() < 0.5:
        return Scan(scan.table[:, rng.integers(2) :: 2].copy())
    return scan.select_points(rng.random(len(scan), np.float32) < rng.uniform(0.4, 0.9))


def distort_intensity(scan: Scan, deviation: float, rng: Generator) -> Array:
    """Return (N,) intensities with a random gamma, gains by class, beam and range, and noise."""
    if not deviation:
        return scan.intensity
    label, beam = scan.label.astype(np.int32) + 1, scan.beam.astype(np.int32)
    deviation *= rng.choice((0.4, 1.0, 2.0, 3.5), p=(0.45, 0.27, 0.16, 0.12))
    gamma = np.float32(rng.lognormal(0, deviation))
    values = _TYPICAL_INTENSITY * (scan.intensity / _TYPICAL_INTENSITY) ** gamma
    values *= rng.lognormal(rng.normal(0, deviation), deviation / 1.5, label.max() + 1).take(label)
    values *= rng.lognormal(0, rng.uniform(0, deviation / 3), beam.max() + 1).take(beam)
    values *= ((scan.compute_range() + 2) / 14) ** np.float32(rng.normal(0, deviation / 2))
    noise = rng.standard_normal(len(scan), np.float32)
    values += noise * np.float32(rng.uniform(0, deviation / 10))
    return np.asarray(values.clip(0, 1), np.float32)


def deform_geometry(scan: Scan, settings: Augmentation, rng: Generator) -> Array:
    """Return (3, N) coordinates with range noise, height waves and a random linear map."""
    xyz = scan.xyz.copy()
    if settings.jitter and rng.random() < 0.4:
        noise = rng.standard_normal(len(scan), np.float32) * rng.uniform(0, settings.jitter)
        xyz *= 1 + noise / (scan.compute_range() + 0.1)
    for _ in range(2 if settings.warp else 0):
        wave_vector = rng.normal(0, 0.12, 2).astype(np.float32)  # In radians per metre.
        xyz[2] += rng.uniform(0, settings.warp) * np.sin(wave_vector @ xyz[:2] + rng.uniform(0, 7))
    deviations = np.where(np.eye(3), settings.stretch, settings.skew)
    linear = (np.eye(3) + rng.normal(0, deviations)) * (1 + rng.uniform(-1, 1) * settings.scale)
    linear[0] *= rng.choice((-1, 1))
    if settings.tilt_deg and rng.random() < 0.25:
        angles = rng.normal(0, np.radians(settings.tilt_deg), 2)
        linear = Rotation.from_rotvec([*angles, 0]).as_matrix() @ linear
    linear = make_yaw_matrix(rng.uniform(0, 2 * np.pi)) @ linear
    return np.asarray(linear.astype(np.float32) @ xyz)
